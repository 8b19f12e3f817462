"""Decode attention in a full layer: over the hot pages, and the cold ones that each row reads.

As in `decode.py`, a row's pages are divided into splits by a rule that ignores the other rows.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.attention import decode, selection
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV
from shoal.kernels.kv_quant.layout import (
    ColdAttentionModes,
    ColdKV,
    PartialAttention,
    QuantisedQueries,
    SparsePattern,
)
from shoal.kernels.kv_quant.pages import as_bf16, record_at
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.kernels.runtime.primitives import PAGE_TOKENS, dot_bf16
from shoal.quant.matrix import cdiv

_SPLITS = 64  # when rows sweep a run of pages. All the rows of a sequence read those together
# When a row reads the pages that it picked. If another row in the round sweeps, these splits are
# spread evenly among _SPLITS with the rest empty, so that merging gives the same bits either way.
_PICK_SPLITS = 16
_MAX_WARPS, _SM_WARPS = 4, 12  # in a block of decode_cold.cu, and on an SM, which limits registers
_STAGES = 2  # pages that such a block has in shared memory


@triton.jit
def _load_halves(
    at: tl.tensor, live: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, HALF)[None, :]
    low = tl.load(at[:, None] + d, live & (d < DIM), 0.0)
    return low, tl.load(at[:, None] + HALF + d, live & (HALF + d < DIM), 0.0)


@triton.jit(
    do_not_specialize=[
        "table", "places", "interest", "width", "n_pages", "pool_places", "tail", "dense", "count",
        "tiles",
    ]
)  # fmt: skip
def _cold_kernel(
    queries: tl.tensor, spans: tl.tensor, positions: tl.tensor, picks: tl.tensor, table: tl.tensor,
    home: tl.tensor, pool: tl.tensor, places: tl.tensor, interest: tl.tensor, out: tl.tensor,
    lse: tl.tensor, width: tl.tensor, n_pages: tl.tensor, pool_places: tl.tensor, tail: tl.tensor,
    dense: tl.tensor, count: tl.tensor, tiles: tl.tensor, SCALE: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, RECORD: tl.constexpr,
    SPLITS: tl.constexpr, STEP: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Attention over one split of one KV head's cold pages, at 16 bits.

    With `picks`, a program has one row, and reads the `count` pages that it picked. Without, it has
    a tile of one sequence's queries and sweeps. A row within `dense` pages then reads every cold
    page. A later one reads the latest `count`; if that is 0, it is left to the launch with `picks`.
    """
    HALF: tl.constexpr = WIDTH // 2
    split, kv_head, m = tl.program_id(1), tl.program_id(2), tl.arange(0, BLOCK_M)
    if picks is not None:
        row = tl.program_id(0)
        if tl.load(positions + row) // PAGE_TOKENS < dense:
            return
        live, index = m < GROUP, row * HEADS + kv_head * GROUP + m
        listed = picks + (row * (HEADS // GROUP) + kv_head) * count
        first, end = split * STEP // SPLITS, tl.where(split * STEP % SPLITS == 0, count, 0)
    else:
        span = spans + 4 * (tl.program_id(0) // tiles)
        first_row, rows = tl.load(span), tl.load(span + 1)
        start, slot = tl.load(span + 2), tl.load(span + 3)
        m += tl.program_id(0) % tiles * BLOCK_M
        own = (start + m // GROUP) // PAGE_TOKENS
        live = (m < rows * GROUP) & ((own < dense) | (count > 0))
        index = (first_row + m // GROUP) * HEADS + kv_head * GROUP + m % GROUP
        oldest, newest = tl.where(own < dense, 1, own - tail - count + 1), own - tail
        first = tl.min(tl.where(live, oldest, width))
        first += (split + SPLITS - first % SPLITS) % SPLITS
        listed, end = table + slot * width, tl.max(tl.where(live, newest + 1, 0))
    if first >= end:
        tl.store(lse + index * SPLITS + split, -float("inf"), live)
        return

    places += kv_head * n_pages
    next_page = tl.load(listed + first)
    next_place = tl.load(places + next_page)
    t = tl.arange(0, PAGE_TOKENS)
    q_low, q_high = _load_halves(queries + index * DIM, live[:, None], DIM, HALF)
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    low, high = tl.zeros((BLOCK_M, HALF), tl.float32), tl.zeros((BLOCK_M, HALF), tl.float32)
    for i in range(first, end, STEP):
        page = next_page
        record = record_at(home, pool, kv_head, page, next_place, n_pages, pool_places, RECORD)
        next_page = tl.load(listed + tl.minimum(i + STEP, end - 1))
        next_place = tl.load(places + next_page)
        k_low, k_high = _load_halves(as_bf16(record) + t * DIM, True, DIM, HALF)
        v_low, v_high = _load_halves(as_bf16(record) + (PAGE_TOKENS + t) * DIM, True, DIM, HALF)
        scores = tl.zeros((BLOCK_M, PAGE_TOKENS), tl.float32)
        scores = dot_bf16(q_low, k_low.permute(1, 0), scores)
        scores = dot_bf16(q_high, k_high.permute(1, 0), scores) * SCALE
        if picks is None:
            scores = tl.where(((oldest <= i) & (i <= newest))[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        low = dot_bf16(p.to(tl.bfloat16), v_low, low * decay[:, None])
        high = dot_bf16(p.to(tl.bfloat16), v_high, high * decay[:, None])

    weight, index = 1 / tl.maximum(total, 1e-30), index * SPLITS + split
    to = out + index[:, None] * WIDTH + tl.arange(0, HALF)
    tl.store(to, low * weight[:, None], live[:, None])
    tl.store(to + HALF, high * weight[:, None], live[:, None])
    tl.store(lse + index, tl.where(total > 0, peak - tl.log2(weight), -float("inf")), live)
    if picks is None:  # tell the pool which pages were read; pick.cu does so for picked ones
        for stretch in range(first, tl.where(pool_places < n_pages, end, 0), 32 * SPLITS):
            number = stretch + tl.arange(0, 32) * SPLITS
            read = tl.load(listed + number, number < end, 0)
            tl.store(interest + kv_head * n_pages + read, 1.0, number < end)


def attend_paged(
    queries: Queries | RawQKV, hot: PagedKV, cold: ColdKV, pattern: SparsePattern,
    modes: ColdAttentionModes, batch: Batch,
) -> Activations:  # fmt: skip
    view = decode.View(pattern.tail * PAGE_TOKENS.value, hot=True)
    if not any(modes):
        return decode.attend_decode(queries, hot, view, batch)
    is_quantised = cold.coding.bits < 16
    balance = cold.balance if modes.selecting or is_quantised else None
    queries, near, quantised = decode.attend_in_splits(queries, hot, view, batch, balance)
    splits = _SPLITS if modes.sweeping else _PICK_SPLITS
    far = decode.empty_partial(queries, splits, cold.coding.width)
    lists: list[Tensor | None] = [None] if modes.sweeping else []
    if quantised and modes.selecting:
        lists.append(selection.pick(queries.heads, quantised, near.lse, cold, pattern, batch))
    for picks in lists:
        if quantised and is_quantised:
            _attend_quantised(queries.heads, quantised, picks, cold, pattern, batch, far)
        else:
            _attend_plain(queries.heads, picks, cold, pattern, batch, far)
    return decode.merge(queries, near, batch, far, pattern.cold_from, quantised=is_quantised)


def _attend_quantised(
    queries: Tensor, quantised: QuantisedQueries, picks: Tensor | None, cold: ColdKV,
    pattern: SparsePattern, batch: Batch, out: PartialAttention,
) -> None:  # fmt: skip
    """Without `picks`, this sweeps."""
    (rows, heads, dim), (kv_heads, n_pages) = queries.shape, cold.places.shape
    coding, splits, group = cold.coding, out.lse.shape[2], heads // kv_heads
    together = group * (decode.rows_together(batch) if picks is None else 1)
    eights = 2 if together > 8 and coding.width <= 128 else 1
    warps = min(cdiv(together, 8 * eights), _MAX_WARPS)
    kernel = nvrtc.kernel(
        "decode_cold", 32 * warps, SCALE=math.log2(math.e) / dim**0.5, HEADS=heads,
        KV_HEADS=kv_heads, DIM=dim, WIDTH=coding.width, BITS=coding.bits, SPLITS=splits,
        STEP=splits if picks is None else _PICK_SPLITS, PICKED=picks is not None, EIGHTS=eights,
        ONE_ROW=picks is not None or rows == 1, WARPS=warps, STAGES=_STAGES,
        RESIDENT=_SM_WARPS // warps,
    )  # fmt: skip
    tiles = decode.query_tiles(batch, group, 8 * eights * warps) if picks is None else rows
    launch(
        kernel, (tiles, splits, kv_heads), queries, *quantised, batch.spans, batch.positions, picks,
        cold.table, cold.keys, cold.home, cold.pool, cold.places, cold.interest, *out,
        len(batch.spans), cold.table.shape[1], n_pages, cold.pool.shape[1], pattern.tail,
        pattern.dense, pattern.picks if pattern.recent or picks is not None else 0,
        shared_bytes=_STAGES * 2 * coding.value_bytes(coding.bits),
    )  # fmt: skip


def _attend_plain(
    queries: Tensor, picks: Tensor | None, cold: ColdKV, pattern: SparsePattern, batch: Batch,
    out: PartialAttention,
) -> None:  # fmt: skip
    """`_attend_quantised` for pages of 16 bits."""
    (rows, heads, dim), (kv_heads, n_pages) = queries.shape, cold.places.shape
    coding, splits, group = cold.coding, out.lse.shape[2], heads // kv_heads
    is_wide = picks is None and group * batch.span_rows > 16 and coding.width >= 128
    block_m = max(32 if is_wide else 16, triton.next_power_of_2(group))
    tiles = cdiv(batch.span_rows * group, block_m)
    launch(
        _cold_kernel, (tiles * len(batch.spans) if picks is None else rows, splits, kv_heads),
        queries, batch.spans, batch.positions, picks, cold.table, cold.home, cold.pool, cold.places,
        cold.interest, *out, cold.table.shape[1], n_pages, cold.pool.shape[1], pattern.tail,
        pattern.dense, pattern.picks if pattern.recent or picks is not None else 0, tiles,
        SCALE=math.log2(math.e) / dim**0.5, HEADS=heads, GROUP=group, DIM=dim, WIDTH=coding.width,
        RECORD=coding.record_bytes, SPLITS=splits, STEP=splits if picks is None else _PICK_SPLITS,
        BLOCK_M=block_m, num_warps=4, num_stages=2,
    )  # fmt: skip
