"""A prefill chunk's attention over plain keys and values: a window, or the chunk's own pages."""

import math

import torch

from shoal.kernels import nvrtc
from shoal.kernels.batch import PAGE_TOKENS, Batch, Operand, PagedKV, Queries
from shoal.kernels.cold import Partial, padded_width
from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv
from shoal.kernels.rope import kv_constants, kv_fields

NO_WINDOW = 1 << 30


def attend_chunk(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch, floor: int = 0,
    earlier: Partial | None = None,
) -> Operand:  # fmt: skip
    (rows, heads, dim), kv_heads = queries.heads.shape, kv.pool.shape[1]
    out = Operand.empty(rows, heads * dim, batch.counters, paired=True)
    warps, eights, resident = _shape(kv.pool.device) if dim <= 128 else (2, 2, 1)
    tile = 8 * eights * warps
    kernel = nvrtc.kernel(
        "attend_chunk", 32 * warps, **softmax_constants(queries, kv), CAUSAL=causal, WARPS=warps,
        EIGHTS=eights, RESIDENT=resident,
    )  # fmt: skip
    launch(
        kernel, (kv_heads, cdiv(rows * heads // kv_heads, tile)), *kv_fields(kv), *queries,
        batch.spans, *(earlier or (None, None)), *out, window or NO_WINDOW, floor,
        shared_bytes=softmax_bytes(tile, dim),
    )  # fmt: skip
    return out


def attend_onward(
    queries: Queries, kv: PagedKV, first_page: int, earlier: Partial | None, batch: Batch
) -> Operand:
    """Finish a chunk's attention, given that over the pages before `first_page`."""
    return attend_chunk(queries, kv, None, True, batch, first_page, earlier)


def _shape(device: torch.device) -> tuple[int, int, int]:
    """Warps, eights of queries in each, and blocks that a multiprocessor has room for."""
    room = (
        torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
        if device.type == "cuda"
        else 0
    )
    return (4, 4, 2) if room > 2 * softmax_bytes(128, 128) else (8, 2, 1)


def softmax_constants(queries: Queries, kv: PagedKV) -> dict[str, nvrtc.Constant]:
    """For softmax.cuh."""
    _, heads, dim = queries.heads.shape
    return {
        **kv_constants(kv), "HEADS": heads, "WIDTH": padded_width(dim),
        "SCALE": math.log2(math.e) / dim**0.5,
    }  # fmt: skip


def softmax_bytes(queries: int, dim: int) -> int:
    """Of shared memory, for a page and a block's queries."""
    return (2 * PAGE_TOKENS + queries) * 2 * (padded_width(dim) + 8)
