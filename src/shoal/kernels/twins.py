"""The PyTorch twins as a back end."""

import torch

from shoal.kernels import (
    accept_twin,
    attention_twin,
    matmul_twin,
    norm_twin,
    rope_twin,
    routing_twin,
    sampling_twin,
)


class Twins:
    """Every operation a model or a round needs. `Tuned` has the same ones in Triton."""

    kv_type = torch.float32

    matmul = staticmethod(matmul_twin.matmul)
    swiglu = staticmethod(matmul_twin.swiglu)
    expert_matmul = staticmethod(matmul_twin.expert_matmul)
    expert_swiglu = staticmethod(matmul_twin.expert_swiglu)
    embed = staticmethod(matmul_twin.embed)
    add_norm = staticmethod(norm_twin.add_norm)
    norm = staticmethod(norm_twin.norm)
    join = staticmethod(norm_twin.join)
    route = staticmethod(routing_twin.route)
    turns = staticmethod(rope_twin.turns)
    rope = staticmethod(rope_twin.rope)
    attend = staticmethod(attention_twin.attend)
    sample = staticmethod(sampling_twin.sample)
    accept = staticmethod(accept_twin.accept)
    open_blocks = staticmethod(accept_twin.open_blocks)
