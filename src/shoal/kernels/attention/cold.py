"""Prefill attention in a full layer: over the hot pages and the chunk, and then the cold pages.

Nothing here reads the chunk's position on the host, so one CUDA graph serves any turn of its size.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.attention import decode, prefill, selection
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries
from shoal.kernels.kv_quant.layout import (
    ChunkPattern,
    ColdKV,
    PartialAttention,
    cold_splits,
    staged_heads,
    tile_queries,
)
from shoal.kernels.kv_quant.pages import record_at
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.kernels.runtime.primitives import PAGE_TOKENS
from shoal.quant.matrix import cdiv

_COPIERS = 8  # programs for each head, which is enough to fill the PCIe bus


def attend_prefill(
    queries: Queries, near: PagedKV, cold: ColdKV, pattern: ChunkPattern, batch: Batch
) -> Activations:
    if not pattern.pages:
        return prefill.attend_chunk(queries, near, None, True, batch, pattern.tail)
    hot = prefill.attend_near(queries, near, pattern.tail, batch)
    picks = None
    if pattern.selects:
        picks = selection.pick_for_tiles(queries.heads, hot.lse, cold, pattern, batch)
    far = attend_cold(queries, cold, pattern, picks, batch)
    return decode.merge(queries, hot, batch, far, quantised=cold.coding.bits < 16)


def attend_cold(
    queries: Queries, cold: ColdKV, pattern: ChunkPattern, picks: Tensor | None, batch: Batch
) -> PartialAttention:
    """`picks` are page numbers [tiles, kv_heads, pages]. Without them it reads the latest pages."""
    (rows, heads, _), (kv_heads, physical_pages) = queries.heads.shape, cold.places.shape
    kernel, tile, shared_bytes = _kernel(queries, cold)
    tiles, width = cdiv(rows * heads // kv_heads, tile), cold.table.shape[1]
    splits = cold_splits(rows, heads)
    far = decode.empty_partial(queries, splits, cold.coding.width)
    quantised = selection.quantise_queries(queries.heads, cold) if cold.coding.bits < 16 else None
    # Every tile reads a page anew, so those in host RAM first cross the bus once, still quantised.
    at_once = staged_heads(cold.coding, kv_heads, width) if cold.paging else kv_heads
    records = cold.pool.new_empty(at_once, width, cold.pool.shape[2]) if cold.paging else cold.pool
    for first in range(0, kv_heads, at_once):
        count = min(at_once, kv_heads - first)
        if cold.paging:
            launch(
                _stage_kernel, (_COPIERS * kv_heads // count, count), cold.home, cold.pool,
                cold.places, cold.table, batch.spans, records, width, physical_pages,
                cold.pool.shape[1], first, pattern.tail,
                width if pattern.selects else pattern.pages, RECORD=records.shape[2],
                BLOCK=triton.next_power_of_2(records.shape[2]), num_warps=8,
            )  # fmt: skip
        launch(
            kernel, (tiles, splits, count), queries.heads, *(quantised or (None, None)),
            batch.spans, cold.table, picks, cold.keys, records, *far, width, physical_pages,
            records.shape[1], int(cold.paging), first, pattern.tail, pattern.pages,
            shared_bytes=shared_bytes,
        )  # fmt: skip
    return far


def _kernel(queries: Queries, cold: ColdKV) -> tuple[nvrtc.Kernel, int, int]:
    """The kernel for this format, the queries in one of its blocks, and its shared bytes."""
    (_, heads, dim), kv_heads, width = queries.heads.shape, len(cold.places), cold.coding.width
    tile = tile_queries(heads // kv_heads, dim)
    constants: dict[str, nvrtc.Constant] = {
        "HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "WIDTH": width,
        "SCALE": math.log2(math.e) / dim**0.5,
    }  # fmt: skip
    if cold.coding.bits < 16:
        kernel = nvrtc.kernel(
            "attend_cold", 128, **constants, BITS=cold.coding.bits, BLOCKS=tile // 64, PICK_TILES=1
        )
        # `Shared` in the kernel: for each query its levels and 17 floats, and for each token of a
        # page its key, its value and 4 floats.
        return kernel, tile, tile * (width + 4 * 17) + 64 * (2 * width + 4 * 4)
    warps, eights, resident = prefill.block_shape(queries.heads.device, dim)
    warps = min(warps, tile // (8 * eights))
    block = 8 * eights * warps
    kernel = nvrtc.kernel(
        "attend_plain", 32 * warps, **constants, WARPS=warps, EIGHTS=eights, RESIDENT=resident,
        PICK_TILES=tile // block, RING=0, KEEPS_FIRST=False,
    )  # fmt: skip
    return kernel, block, prefill.softmax_bytes(block, dim)


@triton.jit(
    do_not_specialize=[
        "places", "width", "n_pages", "pool_places", "first_head", "tail", "count"
    ]
)  # fmt: skip
def _stage_kernel(
    home: tl.tensor, pool: tl.tensor, places: tl.tensor, table: tl.tensor, span: tl.tensor,
    out: tl.tensor, width: tl.tensor, n_pages: tl.tensor, pool_places: tl.tensor,
    first_head: tl.tensor, tail: tl.tensor, count: tl.tensor, RECORD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the records of a sequence's latest `count` cold pages to `out`, by page number."""
    head, byte = first_head + tl.program_id(1), tl.arange(0, BLOCK)
    end = tl.load(span + 2) // PAGE_TOKENS - tail + 1
    table += tl.load(span + 3) * width
    for number in range(tl.maximum(end - count, 1) + tl.program_id(0), end, tl.num_programs(0)):
        page = tl.load(table + number)
        place = tl.load(places + head * n_pages + page)
        record = record_at(home, pool, head, page, place, n_pages, pool_places, RECORD)
        to = out + (tl.program_id(1) * width + number).to(tl.int64) * RECORD
        tl.store(to + byte, tl.load(record + byte, byte < RECORD), byte < RECORD)
