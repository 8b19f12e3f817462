"""Each row's choice of cold pages, for each KV head, from a scan of the 4-bit keys.

A page scores its best key. The query heads of a group add their softmaxed scores, and the highest
sums are picked. A row's picks depend on its own query and on earlier tokens, and on nothing else.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels import cold as layout
from shoal.kernels.batch import Batch
from shoal.kernels.codes import load_levels, rotate, scales_of
from shoal.kernels.cold import ColdKV, Reach
from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv
from shoal.kernels.primitives import PAGE_TOKENS, dot_bf16

NEAR_MISS = tl.constexpr(layout.NEAR_MISS)
_SCANNED_PAGES = 16  # by one program
# Added to an int32 under 2**22, these bits make it the float32 _BIAS more, with no conversion.
_BIAS_BITS, _BIAS = tl.constexpr(0x4B400000), tl.constexpr(12582912.0)


class CodedQueries(NamedTuple):
    levels: Tensor  # int8 [rows, heads, width]: balanced and rotated, as the keys are
    scales: Tensor  # float32 [rows, heads]


@triton.jit
def _code_queries_kernel(
    queries: tl.tensor, balance: tl.tensor, levels: tl.tensor, scales: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    index, d = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    q = tl.load(queries + index * DIM + d, d < DIM, 0.0).to(tl.float32)
    q = rotate(q * tl.load(balance + index % HEADS // GROUP * DIM + d, d < DIM, 0.0))
    scale = tl.maximum(tl.max(tl.abs(q)), 1e-30) / 127
    tl.store(levels + index * WIDTH + d, tl.floor(q / scale + 0.5).to(tl.int8))
    tl.store(scales + index, scale)


@triton.jit
def load_queries(
    levels: tl.tensor, index: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    at = levels + index[:, None] * WIDTH + tl.arange(0, WIDTH // 2)
    return tl.load(at, live[:, None], 0), tl.load(at + WIDTH // 2, live[:, None], 0)


@triton.jit
def key_products(
    q_low: tl.tensor, q_high: tl.tensor, block: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """[queries, 64], without the queries' scales or the keys' mean."""
    WIDTH: tl.constexpr = 2 * q_low.shape[1]
    low, high = load_levels(block, BITS, WIDTH)
    scales = tl.load(scales_of(block, BITS, WIDTH) + tl.arange(0, PAGE_TOKENS)).to(tl.float32)
    sums = tl.full((q_low.shape[0], PAGE_TOKENS), _BIAS_BITS, tl.int32)
    sums = tl.dot(q_low, low.permute(1, 0), sums, out_dtype=tl.int32)
    sums = tl.dot(q_high, high.permute(1, 0), sums, out_dtype=tl.int32)
    return (sums.to(tl.float32, bitcast=True) - _BIAS) * scales[None, :]


@triton.jit(do_not_specialize=["table", "width", "frames", "tail", "dense", "tiles"])
def _scan_kernel(
    queries: tl.tensor, levels: tl.tensor, scales: tl.tensor, spans: tl.tensor, table: tl.tensor,
    keys: tl.tensor, scores: tl.tensor, width: tl.tensor, frames: tl.tensor, tail: tl.tensor,
    dense: tl.tensor, tiles: tl.tensor, SCALE: tl.constexpr, HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ENTRY: tl.constexpr,
    BLOCK_M: tl.constexpr, PAGES: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of a span's queries for one KV head, over PAGES pages."""
    span, kv_head = spans + 4 * tl.program_id(2), tl.program_id(1)
    first_row, rows = tl.load(span), tl.load(span + 1)
    start, slot = tl.load(span + 2), tl.load(span + 3)
    begin, first = tl.program_id(0) % tiles * BLOCK_M, tl.program_id(0) // tiles * PAGES
    own = (start + rows - 1) // PAGE_TOKENS
    if begin >= rows * GROUP or own < dense or first > own - tail:
        return

    m, n, d = begin + tl.arange(0, BLOCK_M), tl.arange(0, PAGES), tl.arange(0, WIDTH)[None, :]
    live, index = m < rows * GROUP, (first_row + m // GROUP) * HEADS + kv_head * GROUP + m % GROUP
    table += slot * width
    keys += (kv_head * frames).to(tl.int64) * ENTRY
    next_frame = tl.load(table + first)
    q_low, q_high = load_queries(levels, index, live, WIDTH)
    best = tl.zeros((BLOCK_M, PAGES), tl.float32)
    for i in range(PAGES):  # past the last cold page it reads that one again, to no effect
        block = keys + next_frame.to(tl.int64) * ENTRY
        next_frame = tl.load(table + tl.minimum(first + i + 1, own - tail))
        peak = tl.max(key_products(q_low, q_high, block, 4), 1)
        best = tl.where(n[None, :] == i, peak[:, None], best)

    blocks = keys + tl.load(table + tl.minimum(first + n, own - tail)).to(tl.int64) * ENTRY
    means = tl.load((scales_of(blocks, 4, WIDTH) + PAGE_TOKENS)[:, None] + d)
    q = tl.load(queries + index[:, None] * DIM + d, live[:, None] & (d < DIM), 0.0)
    best = dot_bf16(q, means.permute(1, 0), best * tl.load(scales + index, live, 0.0)[:, None])
    tl.store(scores + index[:, None] * STRIDE + first + n, best * SCALE, live[:, None])


@triton.jit
def highest(keys: tl.tensor, count: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Marks the `count` highest keys, the earlier of equals, and gives the least of them."""
    least = tl.zeros((), tl.int32)
    for bit in range(BITS):
        trial = least | 1 << BITS - 1 - bit
        least = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= count, trial, least)
    room = count - tl.sum((keys > least).to(tl.int32))
    return (keys > least) | (keys == least) & (
        tl.cumsum((keys == least).to(tl.int32)) <= room
    ), least


@triton.jit(
    do_not_specialize=["table", "interest", "width", "frames", "tail", "dense", "count", "paging"]
)
def _pick_kernel(
    scores: tl.tensor, hot_masses: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    table: tl.tensor, interest: tl.tensor, picks: tl.tensor, width: tl.tensor, frames: tl.tensor,
    tail: tl.tensor, dense: tl.tensor, count: tl.tensor, paging: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SPLITS: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head = tl.program_id(0), tl.program_id(1)
    own = tl.load(positions + row) // PAGE_TOKENS
    if own < dense:
        return
    number, group = tl.arange(0, STRIDE), row * KV_HEADS + kv_head
    cold = (number > 0) & (number <= own - tail)
    frame = tl.load(table + tl.load(slots + row) * width + number, cold, 0)
    weight = tl.zeros((STRIDE,), tl.float32)
    for member in tl.static_range(GROUP):
        index = group * GROUP + member
        score = tl.where(cold, tl.load(scores + index * STRIDE + number), -float("inf"))
        hot = tl.load(hot_masses + index * SPLITS + tl.arange(0, SPLITS))
        peak = tl.maximum(tl.max(score), tl.max(hot))
        share = tl.exp2(score - peak)
        weight += share * (1 / (tl.sum(share) + tl.sum(tl.exp2(hot - peak))))

    # A float's bits sort as it does. Its leading 16 are finer than the scan, and quick to search.
    keys = tl.where(cold, weight.to(tl.int32, bitcast=True) >> 15 & 0xFFFF, -1)
    picked, least = highest(keys, count, 16)
    tl.store(picks + group * count + tl.cumsum(picked.to(tl.int32)) - 1, frame, picked)
    if paging:
        nearness = weight / (least + 1 << 15).to(tl.float32, bitcast=True)
        wanted = picked | cold & (nearness >= NEAR_MISS)
        marks = tl.where(picked, 1.0, tl.minimum(nearness, 0.99)).to(tl.int32, bitcast=True)
        at = interest.to(tl.pointer_type(tl.int32)) + kv_head * frames + frame
        tl.atomic_max(at, marks, wanted, sem="relaxed")


def code_queries(queries: Tensor, cold: ColdKV) -> CodedQueries:
    rows, heads, dim = queries.shape
    levels = queries.new_empty(rows, heads, cold.coding.width, dtype=torch.int8)
    scales = queries.new_empty(rows, heads, dtype=torch.float32)
    launch(
        _code_queries_kernel, (rows * heads,), queries, cold.balance, levels, scales, HEADS=heads,
        GROUP=heads // len(cold.balance), DIM=dim, WIDTH=cold.coding.width, num_warps=1,
    )  # fmt: skip
    return CodedQueries(levels, scales)


def _scan_shape(queries: int) -> tuple[int, int, int]:
    """Queries in a tile, warps, and pipeline stages."""
    return 16 if queries <= 48 else 32, 1, 3


def pick(
    queries: Tensor, coded: CodedQueries, hot_masses: Tensor, cold: ColdKV, reach: Reach,
    batch: Batch,
) -> Tensor:  # fmt: skip
    """Frames [rows, kv_heads, picks] in the order of their pages, for the rows that select."""
    rows, heads, dim = queries.shape
    (kv_heads, frames), width = cold.places.shape, cold.table.shape[1]
    group, stride = heads // kv_heads, max(triton.next_power_of_2(width), _SCANNED_PAGES)
    block_m, warps, stages = _scan_shape(batch.span_rows * group)
    tiles = cdiv(batch.span_rows * group, block_m)
    scores = queries.new_empty(rows, heads, stride, dtype=torch.float32)
    launch(
        _scan_kernel, (tiles * cdiv(width, _SCANNED_PAGES), kv_heads, len(batch.spans)), queries,
        *coded, batch.spans, cold.table, cold.keys, scores, width, frames, reach.tail,
        reach.dense, tiles, SCALE=math.log2(math.e) / dim**0.5, HEADS=heads, GROUP=group, DIM=dim,
        WIDTH=cold.coding.width, ENTRY=cold.coding.key_bytes(4), BLOCK_M=block_m,
        PAGES=_SCANNED_PAGES, STRIDE=stride, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    picks = queries.new_empty(rows, kv_heads, reach.picks, dtype=torch.int32)
    launch(
        _pick_kernel, (rows, kv_heads), scores, hot_masses, batch.positions, batch.slots,
        cold.table, cold.interest, picks, width, frames, reach.tail, reach.dense, reach.picks,
        int(cold.paging), KV_HEADS=kv_heads, GROUP=group, SPLITS=hot_masses.shape[2],
        STRIDE=stride, num_warps=warps_for(stride),
    )  # fmt: skip
    return picks


def warps_for(entries: int) -> int:
    """For one program that ranks this many."""
    return min(max(entries // 512, 1), 16)
