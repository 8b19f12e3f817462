"""Attention over plain keys and values: a window, a full layer's hot pages, or a prefill chunk.

In a round, page n of a sequence belongs to split n mod SPLITS, and the splits are merged in order.
That spreads any context evenly over a fixed grid, and leaves a row's sums the same whichever rows
share its program: a page that a row cannot see changes none of its bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import MAX_ROUND_ROWS, Batch, Operand, PagedKV, Queries
from shoal.kernels.codes import rotate
from shoal.kernels.cold import Partial
from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv
from shoal.kernels.primitives import PAGE_TOKENS, dot_bf16, store_operand

_NO_WINDOW = 1 << 30
_HOT_SPLITS = 16


@triton.jit(do_not_specialize=["table", "pages", "table_width", "window", "floor", "tiles"])
def _attend_kernel(
    queries: tl.tensor, gates: tl.tensor, pool: tl.tensor, table: tl.tensor, spans: tl.tensor,
    earlier: tl.tensor, earlier_masses: tl.tensor, out: tl.tensor, outliers: tl.tensor,
    masses: tl.tensor, pages: tl.tensor, table_width: tl.tensor, window: tl.tensor,
    floor: tl.tensor, tiles: tl.tensor, SCALE: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, HOT: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a span's rows, with all the query heads of one KV head, over one split.

    With HOT, the window ends where a row's page does, and the last split is the first page's.
    """
    STRIDE: tl.constexpr = SPLITS - 1 if HOT else SPLITS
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

    rounding: tl.constexpr = PAGE_TOKENS - 1 if HOT else 0
    oldest = (start + depth | rounding) - window + 1
    first_page = tl.maximum(
        tl.maximum((start + begin | rounding) - window + 1, 0) // PAGE_TOKENS, floor
    )
    first_page += (split + STRIDE - first_page % STRIDE) % STRIDE
    end_page = tl.cdiv(start + (end if CAUSAL else rows), PAGE_TOKENS)
    if HOT:
        first_page = tl.where(split < STRIDE, first_page, 0)
        end_page, oldest = (
            tl.where(split < STRIDE, end_page, 1),
            tl.where(split < STRIDE, oldest, 0),
        )
    if begin >= rows or first_page >= end_page:
        if SPLITS > 1:
            tl.store(masses + index * SPLITS + split, -float("inf"), live)
        return

    table += slot * table_width
    next_page = tl.load(table + first_page % table_width)
    q = tl.load(queries + index[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0)
    newest = (start + depth)[:, None] if CAUSAL else start + rows - 1
    t = tl.arange(0, PAGE_TOKENS)
    plane = pages.to(tl.int64) * (PAGE_TOKENS * DIM)
    keys_at = pool + kv_head * plane + t[:, None] * DIM + d
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    if earlier is not None:
        resumed = live & (floor > 0)
        peak, total = tl.load(earlier_masses + index, resumed, -1e30), resumed.to(tl.float32)
        acc = tl.load(earlier + index[:, None] * DIM + d, resumed[:, None] & (d < DIM), 0.0)
    for number in range(first_page, end_page, STRIDE):
        at = keys_at + next_page.to(tl.int64) * (PAGE_TOKENS * DIM)
        next_page = tl.load(table + (number + STRIDE) % table_width)
        keys, values = tl.load(at, d < DIM, 0.0), tl.load(at + KV_HEADS * plane, d < DIM, 0.0)
        scores = (
            dot_bf16(q, keys.permute(1, 0), tl.zeros((BLOCK_M, PAGE_TOKENS), tl.float32)) * SCALE
        )
        position = t[None, :] + number * PAGE_TOKENS
        visible = (position >= oldest[:, None]) & (position <= newest)
        scores = tl.where(visible, scores, -float("inf"))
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
def _load_splits(
    values: tl.tensor, masses: tl.tensor, index: tl.tensor, alive: tl.tensor, d: tl.tensor,
    CHANNELS: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    split = index * SPLITS + tl.arange(0, SPLITS)[:, None]
    mass = tl.where(alive, tl.load(masses + split), -float("inf"))
    return tl.load(values + split * CHANNELS + d, d < CHANNELS, 0.0).to(tl.float32), mass


@triton.jit
def _weigh(parts: tl.tensor, mass: tl.tensor, peak: tl.tensor) -> tl.tensor:
    weight = tl.exp2(mass - peak)
    return tl.sum(tl.where(weight > 0, parts * weight, 0.0), 0, keep_dims=True), tl.sum(weight)


@triton.jit(do_not_specialize=["cold_from"])
def _merge_kernel(
    values: tl.tensor, masses: tl.tensor, cold_values: tl.tensor, cold_masses: tl.tensor,
    gates: tl.tensor, positions: tl.tensor, out: tl.tensor, outliers: tl.tensor,
    cold_from: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr,
    COLD_SPLITS: tl.constexpr, ROTATED: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row, head, d = tl.program_id(1), tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    index, position = row * HEADS + head, tl.load(positions + row)
    gate = 1.0 if gates is None else tl.load(gates + index)
    parts, mass = _load_splits(values, masses, index, position >= 0, d, DIM, SPLITS)
    peak = tl.maximum(tl.max(mass), -1e30)
    if cold_values is not None:
        cold, cold_mass = _load_splits(
            cold_values, cold_masses, index, position >= cold_from, d, BLOCK_D, COLD_SPLITS
        )
        peak = tl.maximum(tl.max(cold_mass), peak)
    merged, total = _weigh(parts, mass, peak)
    if cold_values is not None:
        cold, cold_total = _weigh(cold, cold_mass, peak)
        merged, total = merged + (rotate(cold) if ROTATED else cold), total + cold_total
    merged *= gate / tl.maximum(total, 1e-30)
    store_operand(out + (row * 2 * HEADS + head) * DIM + d, HEADS * DIM, outliers, merged, d < DIM)


def _launch_attend(
    queries: Queries, kv: PagedKV, batch: Batch, out: Operand | Partial, *, window: int | None,
    causal: bool = True, hot: bool = False, floor: int = 0, earlier: Partial | None = None,
) -> None:  # fmt: skip
    _, heads, dim = queries.heads.shape
    _, kv_heads, pages, _, _ = kv.pool.shape
    outputs: tuple[Tensor | None, ...]
    if isinstance(out, Partial):
        wanted = 16 if batch.span_rows <= 4 else 32 if window or batch.span_rows <= 8 else 64
        # While a tile is shorter than a head is wide, Triton shares the keys out among the warps
        # in one way, so the tile's height does not change a row's bits.
        block_m = max(16, min(wanted, triton.next_power_of_2(dim) // 2))
        splits, outputs = out.masses.shape[2], (out.values, None, out.masses)
    else:
        splits, outputs, block_m = 1, (*out, None), 128 if dim <= 128 else 32
    block_m = max(block_m, triton.next_power_of_2(heads // kv_heads))
    tiles = cdiv(batch.span_rows, block_m // (heads // kv_heads))
    launch(
        _attend_kernel, (splits * kv_heads, tiles * len(batch.spans)), *queries, *kv, batch.spans,
        *(earlier or (None, None)), *outputs, pages, kv.table.shape[1], window or _NO_WINDOW, floor,
        tiles, SCALE=math.log2(math.e) / dim**0.5, HEADS=heads, KV_HEADS=kv_heads, DIM=dim,
        CAUSAL=causal, HOT=hot, SPLITS=splits, BLOCK_M=block_m,
        BLOCK_D=max(16, triton.next_power_of_2(dim)), num_stages=2,
    )  # fmt: skip


def empty_partial(queries: Queries, splits: int, channels: int) -> Partial:
    rows, heads, _ = queries.heads.shape
    masses = queries.heads.new_empty(rows, heads, splits, dtype=torch.float32)
    return Partial(queries.heads.new_empty(rows, heads, splits, channels), masses)


def merge(
    queries: Queries, plain: Partial, batch: Batch, cold: Partial | None = None,
    cold_from: int = 0, rotated: bool = False,
) -> Operand:  # fmt: skip
    """Combine the splits in order, and gate. Rows before position `cold_from` have no cold ones."""
    rows, heads, splits, dim = plain.values.shape
    _, _, cold_splits, width = cold.values.shape if cold else (0, 0, 0, dim)
    out = Operand.empty(rows, heads * dim, batch.counters)
    launch(
        _merge_kernel, (heads, rows), *plain, *(cold or (None, None)), queries.gates,
        batch.positions, *out, cold_from, HEADS=heads, DIM=dim, SPLITS=splits,
        COLD_SPLITS=cold_splits, ROTATED=rotated, BLOCK_D=max(16, triton.next_power_of_2(width)),
        num_warps=4 if cold else 1 if splits <= 16 else 2,
    )  # fmt: skip
    return out


def attend(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Operand:
    """Each row's gated attention output [rows, heads * head_dim], its own key included."""
    rows, heads, dim = queries.heads.shape
    if rows > MAX_ROUND_ROWS:
        out = Operand.empty(rows, heads * dim, batch.counters)
        _launch_attend(queries, kv, batch, out, window=window, causal=causal)
        return out
    parts = empty_partial(queries, 8 if window else 32, dim)
    _launch_attend(queries, kv, batch, parts, window=window, causal=causal)
    return merge(queries, parts, batch)


def attend_hot(queries: Queries, kv: PagedKV, tail: int, batch: Batch) -> Partial:
    """Over the first page, and the `tail` pages that end with a row's own."""
    parts = empty_partial(queries, _HOT_SPLITS, queries.heads.shape[2])
    _launch_attend(queries, kv, batch, parts, window=tail * PAGE_TOKENS.value, hot=True, floor=1)
    return parts


def attend_onward(
    queries: Queries, kv: PagedKV, first_page: int, earlier: Partial | None, batch: Batch
) -> Operand:
    """Finish a prefill chunk's attention, given that over the pages before `first_page`."""
    rows, heads, dim = queries.heads.shape
    out = Operand.empty(rows, heads * dim, batch.counters)
    unread = out.planes.new_empty(1, dtype=torch.float32)  # spares a second, slow compilation
    earlier = earlier or Partial(unread, unread)
    _launch_attend(queries, kv, batch, out, window=None, floor=first_page, earlier=earlier)
    return out
