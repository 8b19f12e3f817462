"""The GPU kernels as a back end."""

import torch

from shoal.kernels.attention.cold import attend_prefill
from shoal.kernels.attention.decode import attend
from shoal.kernels.attention.paged import attend_paged
from shoal.kernels.attention.rope import rope, rope_cos_sin, write_kv
from shoal.kernels.backend import TorchBackend
from shoal.kernels.exchange.shares import add_shares
from shoal.kernels.gemm.matmul import (
    embed,
    expert_matmul,
    expert_swiglu,
    matmul,
    project,
    project_onto,
    route_swiglu,
    swiglu,
)
from shoal.kernels.kv_quant.pages import quantise_chunk, quantise_pages
from shoal.kernels.kv_quant.residency import admit, fetch
from shoal.kernels.moe.expert_cache import (
    count_experts,
    fetch_experts,
    prefetch_experts,
    route_and_fetch,
    stream_experts,
)
from shoal.kernels.moe.routing import route
from shoal.kernels.norm.rms_norm import add_norm, join, norm, norms, total
from shoal.kernels.persistent.layer_tail import layer_tail, takes_layer_tail
from shoal.kernels.sampling.accept import accept, open_blocks
from shoal.kernels.sampling.next_round import next_round
from shoal.kernels.sampling.sample import sample


class CudaBackend(TorchBackend):
    """A subclass, so that the type checker holds each kernel to its reference's signature."""

    kv_type = torch.bfloat16  # has float32's range, so no key or value can overflow
    share_type = torch.bfloat16  # half the bytes on the bus; float16 would overflow

    matmul = staticmethod(matmul)
    swiglu = staticmethod(swiglu)
    expert_matmul = staticmethod(expert_matmul)
    expert_swiglu = staticmethod(expert_swiglu)
    route_swiglu = staticmethod(route_swiglu)
    project = staticmethod(project)
    project_onto = staticmethod(project_onto)
    takes_layer_tail = staticmethod(takes_layer_tail)
    layer_tail = staticmethod(layer_tail)
    embed = staticmethod(embed)
    add_norm = staticmethod(add_norm)
    total = staticmethod(total)
    norm = staticmethod(norm)
    norms = staticmethod(norms)
    join = staticmethod(join)
    add_shares = staticmethod(add_shares)
    route = staticmethod(route)
    fetch_experts = staticmethod(fetch_experts)
    route_and_fetch = staticmethod(route_and_fetch)
    prefetch_experts = staticmethod(prefetch_experts)
    stream_experts = staticmethod(stream_experts)
    count_experts = staticmethod(count_experts)
    rope_cos_sin = staticmethod(rope_cos_sin)
    rope = staticmethod(rope)
    write_kv = staticmethod(write_kv)
    attend = staticmethod(attend)
    attend_paged = staticmethod(attend_paged)
    attend_prefill = staticmethod(attend_prefill)
    quantise_pages = staticmethod(quantise_pages)
    quantise_chunk = staticmethod(quantise_chunk)
    admit = staticmethod(admit)
    fetch = staticmethod(fetch)
    sample = staticmethod(sample)
    accept = staticmethod(accept)
    open_blocks = staticmethod(open_blocks)
    next_round = staticmethod(next_round)
