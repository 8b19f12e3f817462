"""Decode attention over unquantised pages: a sliding window, or a full layer's hot pages.

The pages are divided into splits by their number in the sequence, and the splits are merged in
order. So any context runs on a fixed grid, and a row's bits do not depend on the rows beside it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.core import PAGE_TOKENS
from shoal.kernels.attention import rope
from shoal.kernels.attention.prefill import (
    NO_WINDOW,
    attend_chunk,
    softmax_bytes,
    softmax_constants,
)
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV, uses_decode_kernels
from shoal.kernels.kv_quant.layout import PartialAttention, QuantisedQueries, padded_width
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant.matrix import cdiv

_MAX_SPLITS, _THREADS = 24, 128


class View(NamedTuple):
    """Which keys a row sees."""

    window: int | None
    causal: bool = True
    hot: bool = False  # the window ends where the row's page does, and page 0 is visible too

    @property
    def splits(self) -> int:
        """One for each page in view, up to a limit."""
        return min(cdiv(self.window or NO_WINDOW, PAGE_TOKENS) + 1, _MAX_SPLITS)


class BlockShape(NamedTuple):
    """How attend.cu divides its work, which changes no bit of the result."""

    queries: int  # in a block
    eights: int  # groups of 8 queries in a warp
    sharers: int  # warps that have the same queries
    warps: int
    resident: int  # blocks on one SM, which limits their registers
    ropes: bool  # otherwise rope is a launch of its own
    merges: bool  # and so is the merge
    copy_first: bool = False


TRIAL: list[BlockShape] = []


def attend(
    queries: Queries | RawQKV, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Activations:
    if uses_decode_kernels(batch.rows):
        return attend_decode(queries, kv, View(window, causal), batch)
    assert isinstance(queries, Queries)
    return attend_chunk(queries, kv, window, causal, batch)


def attend_decode(given: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch) -> Activations:
    heads = given.heads if isinstance(given, RawQKV) else given.heads.shape[1]
    if not block_shape(batch, heads // kv.pool.shape[1], kv.pool.shape[4]).merges:
        queries, parts, _ = attend_in_splits(given, kv, view, batch)
        return merge(queries, parts, batch)
    out = Activations.empty(batch.rows, heads * kv.pool.shape[4], batch.counters, paired=True)
    attend_in_splits(given, kv, view, batch, out=out)
    return out


def attend_in_splits(
    given: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch, balance: Tensor | None = None,
    out: Activations | None = None,
) -> tuple[Queries, PartialAttention, QuantisedQueries | None]:  # fmt: skip
    """Each split's attention and, given the keys' `balance`, the queries in int8.

    With `out`, the kernel merges the splits into that, and the results here are only its scratch.
    """
    heads = given.heads if isinstance(given, RawQKV) else given.heads.shape[1]
    _, kv_heads, _, _, dim = kv.pool.shape
    shape = block_shape(batch, heads // kv_heads, dim)
    if isinstance(given, RawQKV) and not shape.ropes:
        given = rope.rope(given, batch, kv)
    queries = rope.empty_queries(given, kv) if isinstance(given, RawQKV) else given
    parts = empty_partial(queries, view.splits, dim)
    quantised = None if balance is None else QuantisedQueries.empty(queries.heads)
    constants, rope_fields = softmax_constants(queries, kv), []
    if isinstance(given, RawQKV):
        constants, rope_fields = constants | rope.rope_constants(given, kv), rope.rope_fields(given)
    kernel = nvrtc.kernel(
        "attend", 32 * shape.warps, **constants, CAUSAL=view.causal, HOT=view.hot,
        SPLITS=view.splits, QUERIES=shape.queries, EIGHTS=shape.eights, SHARERS=shape.sharers,
        WARPS=shape.warps, RESIDENT=shape.resident, ROPES=bool(rope_fields), MERGES=bool(out),
        ONE_ROW=batch.rows == 1, COPY_FIRST=shape.copy_first,
    )  # fmt: skip
    tiles = query_tiles(batch, heads // kv_heads, shape.queries)
    publishes = not out and bool(rope_fields or quantised)
    launch(
        kernel, (view.splits + publishes, kv_heads, tiles), *rope.kv_fields(kv), *queries,
        batch.spans, batch.positions, *parts, *(out or (None,) * 4),
        batch.counters.take(kv_heads * tiles) if out else None, balance,
        *(quantised or (None, None)), view.window or NO_WINDOW, len(batch.spans), batch.rows,
        *rope_fields, shared_bytes=softmax_bytes(shape.queries, dim),
    )  # fmt: skip
    return queries, parts, quantised


def block_shape(batch: Batch, group: int, dim: int) -> BlockShape:
    if TRIAL:
        return TRIAL[0]
    resident = 2 if dim <= 128 else 1
    if batch.rows == 1 and group <= 8:
        return BlockShape(8, 1, 4, 4, resident, True, True)
    if batch.rows <= 16:
        return BlockShape(32, 2, 4, 8, resident, True, True)
    return BlockShape(32, 2, 1, 4, resident, False, False)


def query_tiles(batch: Batch, group: int, queries: int) -> int:
    """The most tiles of so many queries that a KV head can have: see query_tile.cuh."""
    return (batch.rows * group + len(batch.spans) * (queries - math.gcd(group, queries))) // queries


def empty_partial(queries: Queries, splits: int, channels: int) -> PartialAttention:
    rows, heads, _ = queries.heads.shape
    lse = queries.heads.new_empty(rows, heads, splits, dtype=torch.float32)
    return PartialAttention(queries.heads.new_empty(rows, heads, splits, channels), lse)


def merge(
    queries: Queries, plain: PartialAttention, batch: Batch, cold: PartialAttention | None = None,
    cold_from: int | None = None, quantised: bool = False,
) -> Activations:  # fmt: skip
    """Merge the splits, and apply the gates.

    A round gives `cold_from`, the position before which its rows have nothing in `cold`.
    """
    whole_block = cold_from is not None
    rows, heads, splits, dim = plain.values.shape
    out, width = (
        Activations.empty(rows, heads * dim, batch.counters, paired=True),
        padded_width(dim),
    )
    kernel = nvrtc.kernel(
        "merge", _THREADS, HEADS=heads, DIM=dim, WIDTH=width, SPLITS=splits,
        COLD_SPLITS=cold.lse.shape[2] if cold else 0, QUANTISED=quantised, WHOLE_BLOCK=whole_block,
    )  # fmt: skip
    launch(
        kernel, (cdiv(rows * heads, 1 if whole_block else 8 * _THREADS // width),), *plain,
        *(cold or (None, None)), queries.gates, batch.positions, *out, rows * heads, cold_from or 0,
    )  # fmt: skip
    return out
