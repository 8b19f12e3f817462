"""A prefill chunk's attention over plain keys and values: a window, or hot pages and its own."""

import math

import torch

from shoal.core import PAGE_TOKENS
from shoal.kernels.attention.rope import kv_constants, kv_fields
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries
from shoal.kernels.kv_quant.layout import PartialAttention, padded_width
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant.matrix import cdiv

NO_WINDOW = 1 << 30


def attend_chunk(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch, tail: int = 0
) -> Activations:
    """With a `tail`, it skips the pages that are cold for the chunk's first row."""
    rows, heads, dim = queries.heads.shape
    out = Activations.empty(rows, heads * dim, batch.counters, paired=True)
    _launch(queries, kv, window, causal, batch, tail, None, out)
    return out


def attend_near(queries: Queries, kv: PagedKV, tail: int, batch: Batch) -> PartialAttention:
    """`attend_chunk` in a full layer, to be merged with attention over the cold pages."""
    rows, heads, dim = queries.heads.shape
    lse = queries.heads.new_empty(rows, heads, 1, dtype=torch.float32)
    partial = PartialAttention(queries.heads.new_empty(rows, heads, 1, dim), lse)
    _launch(queries, kv, None, True, batch, tail, partial, None)
    return partial


def _launch(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch, tail: int,
    partial: PartialAttention | None, out: Activations | None,
) -> None:  # fmt: skip
    (rows, heads, dim), kv_heads = queries.heads.shape, kv.pool.shape[1]
    warps, eights, resident = block_shape(kv.pool.device, dim)
    tile = 8 * eights * warps
    kernel = nvrtc.kernel(
        "attend_chunk", 32 * warps, **softmax_constants(queries, kv), CAUSAL=causal, WARPS=warps,
        EIGHTS=eights, RESIDENT=resident,
    )  # fmt: skip
    launch(
        kernel, (kv_heads, cdiv(rows * heads // kv_heads, tile)), *kv_fields(kv), *queries,
        batch.spans, *(partial or (None, None)), *(out or (None,) * 4), window or NO_WINDOW, tail,
        rows, shared_bytes=softmax_bytes(tile, dim),
    )  # fmt: skip


def block_shape(device: torch.device, dim: int) -> tuple[int, int, int]:
    """Warps in a block, groups of eight queries in a warp, and blocks resident on one SM."""
    if dim > 128:
        return 2, 2, 1
    room = (
        torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
        if device.type == "cuda"
        else 0
    )
    return (4, 4, 2) if room > 2 * softmax_bytes(128, 128) else (8, 2, 1)


def softmax_constants(queries: Queries, kv: PagedKV) -> dict[str, nvrtc.Constant]:
    """The macros that softmax.cuh expects."""
    _, heads, dim = queries.heads.shape
    return {
        **kv_constants(kv), "HEADS": heads, "WIDTH": padded_width(dim),
        "SCALE": math.log2(math.e) / dim**0.5,
    }  # fmt: skip


def softmax_bytes(queries: int, dim: int) -> int:
    """Of shared memory, for a page and a block's queries."""
    return (2 * PAGE_TOKENS + queries) * 2 * (padded_width(dim) + 8)
