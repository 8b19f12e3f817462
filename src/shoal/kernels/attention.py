"""Attention over paged keys and values, for decoding and prefill.

In a round, page n of a sequence belongs to split n mod SPLITS, and the splits are merged in order.
That spreads any context evenly over a fixed grid, and leaves a row's sums the same whichever rows
share its program: a page that a row cannot see changes none of its bits.
"""

import math

import torch
import triton
import triton.language as tl

from shoal.kernels.batch import MAX_ROUND_ROWS, Batch, Operand, PagedKV, Queries
from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv
from shoal.kernels.primitives import PAGE_TOKENS, dot_bf16, store_operand

_NO_WINDOW = 1 << 30


@triton.jit(do_not_specialize=["table", "pages", "table_width", "window", "tiles"])
def _attend_kernel(
    queries: tl.tensor, gates: tl.tensor, pool: tl.tensor, table: tl.tensor, spans: tl.tensor,
    out: tl.tensor, outliers: tl.tensor, masses: tl.tensor, pages: tl.tensor,
    table_width: tl.tensor, window: tl.tensor, tiles: tl.tensor, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a span's rows, with all the query heads of one KV head, over one split."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILE_ROWS: tl.constexpr = BLOCK_M // GROUP
    split, kv_head = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    span = spans + 4 * (tl.program_id(1) // tiles)
    first_row, rows = tl.load(span), tl.load(span + 1)
    start, slot = tl.load(span + 2), tl.load(span + 3)
    begin = (tiles - 1 - tl.program_id(1) % tiles) * TILE_ROWS  # the longest tiles start first
    end = tl.minimum(begin + TILE_ROWS, rows)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    depth = begin + m // GROUP
    row, head, live = first_row + depth, kv_head * GROUP + m % GROUP, depth < end
    index = row * HEADS + head

    first_page = tl.maximum(start + begin - window + 1, 0) // PAGE_TOKENS
    first_page += (split + SPLITS - first_page % SPLITS) % SPLITS
    end_page = tl.cdiv(start + (end if CAUSAL else rows), PAGE_TOKENS)
    if begin >= rows or first_page >= end_page:
        if SPLITS > 1:
            tl.store(masses + index * SPLITS + split, -float("inf"), live)
        return

    table += slot * table_width
    next_page = tl.load(table + first_page % table_width)
    q = tl.load(queries + index[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0)
    oldest = (start + depth - window + 1)[:, None]
    newest = (start + depth)[:, None] if CAUSAL else start + rows - 1
    t = tl.arange(0, PAGE_TOKENS)
    plane = pages.to(tl.int64) * (PAGE_TOKENS * DIM)
    keys_at = pool + kv_head * plane + t[:, None] * DIM + d
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for number in range(first_page, end_page, SPLITS):
        at = keys_at + next_page.to(tl.int64) * (PAGE_TOKENS * DIM)
        next_page = tl.load(table + (number + SPLITS) % table_width)
        keys, values = tl.load(at, d < DIM, 0.0), tl.load(at + KV_HEADS * plane, d < DIM, 0.0)
        scores = (
            dot_bf16(q, keys.permute(1, 0), tl.zeros((BLOCK_M, PAGE_TOKENS), tl.float32)) * SCALE
        )
        position = t[None, :] + number * PAGE_TOKENS
        scores = tl.where((position >= oldest) & (position <= newest), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        acc = dot_bf16(p.to(tl.bfloat16), values, acc * decay[:, None])

    weight, mask = 1 / tl.maximum(total, 1e-30), live[:, None] & (d < DIM)
    if SPLITS > 1:
        index = index * SPLITS + split
        tl.store(out + index[:, None] * DIM + d, acc * weight[:, None], mask)
        tl.store(masses + index, tl.where(total > 0, peak - tl.log2(weight), -float("inf")), live)
    else:
        if gates is not None:
            weight *= tl.load(gates + index, live, 0.0)
        to = out + ((row * 2 * HEADS + head) * DIM)[:, None] + d
        store_operand(to, HEADS * DIM, outliers, acc * weight[:, None], mask)


@triton.jit
def _merge_kernel(
    partials: tl.tensor, masses: tl.tensor, gates: tl.tensor, positions: tl.tensor, out: tl.tensor,
    outliers: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row, head, d = tl.program_id(1), tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    split = (row * HEADS + head) * SPLITS + tl.arange(0, SPLITS)[:, None]
    alive = tl.load(positions + row) >= 0
    gate = 1.0 if gates is None else tl.load(gates + row * HEADS + head)
    mass = tl.where(alive, tl.load(masses + split), -float("inf"))
    parts = tl.load(partials + split * DIM + d, d < DIM, 0.0).to(tl.float32)
    weight = tl.exp2(mass - tl.maximum(tl.max(mass), -1e30))
    merged = tl.sum(tl.where(weight > 0, parts * weight, 0.0), 0, keep_dims=True)
    merged *= gate / tl.maximum(tl.sum(weight), 1e-30)
    store_operand(out + (row * 2 * HEADS + head) * DIM + d, HEADS * DIM, outliers, merged, d < DIM)


def _shape(batch: Batch, window: int | None, dim: int) -> tuple[int, int, int]:
    """Splits, rows x heads in a tile, and pipeline stages."""
    if batch.rows > MAX_ROUND_ROWS:
        return 1, 128 if dim <= 128 else 32, 2
    wanted = 16 if batch.span_rows <= 4 else 32 if window or batch.span_rows <= 8 else 64
    # While a tile is shorter than a head is wide, Triton shares the keys out among the warps in
    # one way, so the tile's height does not change a row's bits.
    return 8 if window else 32, max(16, min(wanted, triton.next_power_of_2(dim) // 2)), 2


def attend(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Operand:
    """Each row's gated attention output [rows, heads * head_dim], its own key included."""
    rows, heads, dim = queries.heads.shape
    _, kv_heads, pages, _, _ = kv.pool.shape
    splits, block_m, stages = _shape(batch, window, dim)
    block_m = max(block_m, triton.next_power_of_2(heads // kv_heads))
    tiles = cdiv(batch.span_rows, block_m // (heads // kv_heads))
    out = Operand.empty(rows, heads * dim, batch.counters)
    sizes = {"HEADS": heads, "DIM": dim, "SPLITS": splits}
    sizes["BLOCK_D"] = max(16, triton.next_power_of_2(dim))
    if splits > 1:
        partials = kv.pool.new_empty(rows, heads, splits, dim)
        masses = kv.pool.new_empty(rows, heads, splits, dtype=torch.float32)
    launch(
        _attend_kernel, (splits * kv_heads, tiles * len(batch.spans)), *queries, *kv, batch.spans,
        *((partials, None, masses) if splits > 1 else (*out, None)),
        pages, kv.table.shape[1], window or _NO_WINDOW, tiles, SCALE=math.log2(math.e) / dim**0.5,
        KV_HEADS=kv_heads, CAUSAL=causal, BLOCK_M=block_m, **sizes,
        num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            _merge_kernel, (heads, rows), partials, masses, queries.gates, batch.positions, *out,
            **sizes, num_warps=1 if splits <= 16 else 2,
        )  # fmt: skip
    return out
