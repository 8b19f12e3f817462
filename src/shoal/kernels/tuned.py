"""The GPU kernels as a back end."""

import torch

from shoal.kernels.accept import accept, open_blocks
from shoal.kernels.attention import attend
from shoal.kernels.chunk_attention import attend_onward
from shoal.kernels.codes import expand, seal
from shoal.kernels.matmul import (
    embed,
    expert_matmul,
    expert_swiglu,
    matmul,
    project,
    project_onto,
    route_swiglu,
    swiglu,
)
from shoal.kernels.norm import add_norm, join, norm, norms, total
from shoal.kernels.paged_attention import attend_paged
from shoal.kernels.residency import admit, fetch
from shoal.kernels.rope import rope, turns
from shoal.kernels.routing import route
from shoal.kernels.sampling import sample
from shoal.kernels.slabs import attend_slab
from shoal.kernels.twins import Twins


class Tuned(Twins):
    """A subclass, so that the type checker holds each kernel to its twin's signature."""

    kv_type = torch.bfloat16  # has float32's range, so no key or value can overflow

    matmul = staticmethod(matmul)
    swiglu = staticmethod(swiglu)
    expert_matmul = staticmethod(expert_matmul)
    expert_swiglu = staticmethod(expert_swiglu)
    route_swiglu = staticmethod(route_swiglu)
    project = staticmethod(project)
    project_onto = staticmethod(project_onto)
    embed = staticmethod(embed)
    add_norm = staticmethod(add_norm)
    total = staticmethod(total)
    norm = staticmethod(norm)
    norms = staticmethod(norms)
    join = staticmethod(join)
    route = staticmethod(route)
    turns = staticmethod(turns)
    rope = staticmethod(rope)
    attend = staticmethod(attend)
    attend_onward = staticmethod(attend_onward)
    attend_paged = staticmethod(attend_paged)
    attend_slab = staticmethod(attend_slab)
    seal = staticmethod(seal)
    expand = staticmethod(expand)
    admit = staticmethod(admit)
    fetch = staticmethod(fetch)
    sample = staticmethod(sample)
    accept = staticmethod(accept)
    open_blocks = staticmethod(open_blocks)
