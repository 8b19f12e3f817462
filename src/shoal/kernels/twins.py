"""The PyTorch twins as a back end."""

import torch

from shoal.kernels import (
    accept_twin,
    attention_twin,
    codes_twin,
    matmul_twin,
    norm_twin,
    paged_attention_twin,
    residency_twin,
    rope_twin,
    routing_twin,
    sampling_twin,
    slabs_twin,
)


class Twins:
    """Every operation a model or a round needs. `Tuned` has the same ones as kernels."""

    kv_type = torch.float32

    matmul = staticmethod(matmul_twin.matmul)
    swiglu = staticmethod(matmul_twin.swiglu)
    expert_matmul = staticmethod(matmul_twin.expert_matmul)
    expert_swiglu = staticmethod(matmul_twin.expert_swiglu)
    route_swiglu = staticmethod(matmul_twin.route_swiglu)
    project = staticmethod(matmul_twin.project)
    project_onto = staticmethod(matmul_twin.project_onto)
    embed = staticmethod(matmul_twin.embed)
    add_norm = staticmethod(norm_twin.add_norm)
    total = staticmethod(norm_twin.total)
    norm = staticmethod(norm_twin.norm)
    norms = staticmethod(norm_twin.norms)
    join = staticmethod(norm_twin.join)
    route = staticmethod(routing_twin.route)
    turns = staticmethod(rope_twin.turns)
    rope = staticmethod(rope_twin.rope)
    attend = staticmethod(attention_twin.attend)
    attend_onward = staticmethod(attention_twin.attend_onward)
    attend_paged = staticmethod(paged_attention_twin.attend_paged)
    attend_slab = staticmethod(slabs_twin.attend_slab)
    seal = staticmethod(codes_twin.seal)
    expand = staticmethod(codes_twin.expand)
    admit = staticmethod(residency_twin.admit)
    fetch = staticmethod(residency_twin.fetch)
    sample = staticmethod(sampling_twin.sample)
    accept = staticmethod(accept_twin.accept)
    open_blocks = staticmethod(accept_twin.open_blocks)
