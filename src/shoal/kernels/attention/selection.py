"""Each row's choice of cold pages, for each KV head, from a scan of the 4-bit keys.

A page's score is that of its best key. Each query head's scores go through a softmax, those of the
heads that share a KV head are added, and the highest sums are picked. A row's picks depend only on
its own query and on earlier tokens, so they are the same with drafts as without.

A fast prefill picks in the same way for a tile of queries, with a sample of them as the heads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.core import PAGE_TOKENS
from shoal.kernels.attention.reference import sampled_queries
from shoal.kernels.batch import Batch
from shoal.kernels.kv_quant.layout import (
    NEAR_MISS,
    SCAN_BYTES,
    ChunkPattern,
    ColdKV,
    QuantisedQueries,
    SparsePattern,
)
from shoal.kernels.kv_quant.pages import index_keys, rotate
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.kernels.runtime.sms import multiprocessors
from shoal.quant.matrix import cdiv

_MAX_SCANNED_QUERIES = 128  # by one block
_TURN_PAGES = 32  # that a block scans at a time: 8 for each of its warps
_PREFILL_TURNS = 4  # for each block
_RESIDENT = 2  # blocks on an SM: with 3 they have too few registers
_PAGES_A_THREAD = 8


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


def quantise_queries(queries: Tensor, cold: ColdKV) -> QuantisedQueries:
    """For prefill. In a round, attend.cu does this."""
    rows, heads, dim = queries.shape
    quantised = QuantisedQueries.empty(queries)
    launch(
        _code_queries_kernel, (rows * heads,), queries, cold.balance, *quantised, HEADS=heads,
        GROUP=heads // len(cold.balance), DIM=dim, WIDTH=cold.coding.width, num_warps=1,
    )  # fmt: skip
    return quantised


def pick(
    queries: Tensor, quantised: QuantisedQueries, hot_lse: Tensor, cold: ColdKV,
    pattern: SparsePattern, batch: Batch,
) -> Tensor:  # fmt: skip
    """Physical pages [rows, kv_heads, picks], in sequence order, for the rows that select."""
    shares = max(_RESIDENT * multiprocessors() // len(cold.places), 1)  # one sequence fills the GPU
    scores = _scan(queries, quantised, cold, pattern, batch.spans, batch.span_rows, shares)
    picks = queries.new_empty(len(queries), len(cold.places), pattern.picks, dtype=torch.int32)
    interest = cold.interest if cold.paging else None
    _choose(scores, hot_lse, batch.positions, batch.slots, cold.table, interest, pattern, picks)
    return picks


def pick_for_tiles(
    queries: Tensor, near_lse: Tensor, cold: ColdKV, pattern: ChunkPattern, batch: Batch
) -> Tensor:
    """Page numbers [tiles, kv_heads, pages] for a prefill chunk that has more cold pages."""
    kv_heads, (slots, width) = len(cold.places), cold.table.shape
    sample = sampled_queries(queries.shape, kv_heads, batch.spans)  # [tiles, kv_heads * samples]
    queries, near_lse = queries.flatten(0, 1)[sample], near_lse.flatten(0, 1)[sample]
    numbers = torch.arange(width, dtype=torch.int32, device=queries.device).repeat(slots, 1)
    if cold.keys is None:
        cold = cold._replace(keys=index_keys(cold, pattern.tail, batch), table=numbers)
    picks = queries.new_empty(len(sample), kv_heads, pattern.pages, dtype=torch.int32)
    # Each tile stands as a row of a round, in the page where the chunk starts.
    as_round = SparsePattern(pattern.tail, 0, pattern.pages)
    at_once = min(max(SCAN_BYTES // (4 * sample.shape[1] * _stride(width)), 1), PAGE_TOKENS)
    position = (batch.positions[:1] // PAGE_TOKENS * PAGE_TOKENS).repeat(at_once)
    slot, span = batch.slots[:1].repeat(at_once), batch.spans.clone()
    span[:, 2] = position[:1]
    shares = cdiv(width, _TURN_PAGES * _PREFILL_TURNS)
    for some, lse, out in zip(*(t.split(at_once) for t in (queries, near_lse, picks)), strict=True):
        span[:, 1] = len(some)
        scores = _scan(some, quantise_queries(some, cold), cold, as_round, span, len(some), shares)
        _choose(scores, lse, position, slot, numbers, None, as_round, out)
        del scores
    return picks


def _stride(pages: int) -> int:
    return int(max(triton.next_power_of_2(pages), 128))


def _scan(
    queries: Tensor, quantised: QuantisedQueries, cold: ColdKV, pattern: SparsePattern,
    spans: Tensor, span_rows: int, shares: int,
) -> Tensor:  # fmt: skip
    """Each query's best score in each cold page: [rows, heads, pages and padding].

    A KV head's pages are divided among up to `shares` blocks, which changes no bit.
    """
    assert cold.keys is not None
    (rows, heads, dim), (kv_heads, n_pages, _) = queries.shape, cold.keys.shape
    group, width, channels = heads // kv_heads, cold.table.shape[1], cold.coding.width
    blocks = 2 * cdiv(_MAX_SCANNED_QUERIES * 128, 32 * max(channels, 128))
    tiles = cdiv(span_rows * group, 16 * blocks)
    shares = min(shares, cdiv(width, _TURN_PAGES))
    scores = queries.new_empty(rows, heads, _stride(width), dtype=torch.float32)
    scan = nvrtc.kernel(
        "scan", 128, SCALE=math.log2(math.e) / dim**0.5, HEADS=heads, GROUP=group, DIM=dim,
        WIDTH=channels, BLOCKS=blocks, RESIDENT=_RESIDENT,
    )  # fmt: skip
    launch(
        scan, (tiles * shares, kv_heads, len(spans)), queries, *quantised, spans,
        cold.table, cold.keys, scores, width, n_pages, pattern.tail, pattern.dense, tiles,
        _stride(width),
    )  # fmt: skip
    return scores


def _choose(
    scores: Tensor, hot_lse: Tensor, positions: Tensor, slots: Tensor, table: Tensor,
    interest: Tensor | None, pattern: SparsePattern, picks: Tensor,
) -> None:  # fmt: skip
    """Fill `picks` with the table's entries for each row's best pages."""
    (rows, heads, stride), kv_heads = scores.shape, picks.shape[1]
    threads = min(max(stride // _PAGES_A_THREAD, 32), 1024)
    picking = nvrtc.kernel(
        "pick", threads, THREADS=threads, GROUP=heads // kv_heads, SPLITS=hot_lse.shape[2],
        STRIDE=stride, PAGING=interest is not None, NEAR_MISS=NEAR_MISS,
    )  # fmt: skip
    launch(
        picking, (rows, kv_heads), scores, hot_lse, positions, slots, table, interest, picks,
        table.shape[1], 0 if interest is None else interest.shape[1], pattern.tail, pattern.dense,
        pattern.picks,
    )  # fmt: skip
