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
# By `rows_together`: a block's queries, and how many of its 4 warps share each 16 of them.
_TILES = {1: (16, 4), 4: (32, 2), 8: (64, 1)}


class View(NamedTuple):
    """Which keys a row sees."""

    window: int | None
    causal: bool = True
    hot: bool = False  # the window ends where the row's page does, and page 0 is visible too

    @property
    def splits(self) -> int:
        """One for each page in view, up to a limit."""
        return min(cdiv(self.window or NO_WINDOW, PAGE_TOKENS) + 1, _MAX_SPLITS)


def attend(
    queries: Queries | RawQKV, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Activations:
    if uses_decode_kernels(batch.rows):
        return attend_decode(queries, kv, View(window, causal), batch)
    assert isinstance(queries, Queries)
    return attend_chunk(queries, kv, window, causal, batch)


def attend_decode(queries: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch) -> Activations:
    if isinstance(queries, Queries):
        _, parts, _ = attend_in_splits(queries, kv, view, batch)
        return merge(queries, parts, batch)
    out = Activations.empty(1, queries.heads * kv.pool.shape[4], batch.counters)
    attend_in_splits(queries, kv, view, batch, out=out)
    return out


def attend_in_splits(
    given: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch, balance: Tensor | None = None,
    out: Activations | None = None,
) -> tuple[Queries, PartialAttention, QuantisedQueries | None]:  # fmt: skip
    """Each split's attention and, given the cold keys' `balance`, the queries in int8.

    For a single row, the kernel can instead merge the splits into `out`.
    """
    assert balance is None or (view.hot and not out)
    ropes = isinstance(given, RawQKV)
    assert batch.rows == 1 or not ropes
    queries = rope.empty_queries(given, kv) if isinstance(given, RawQKV) else given
    (_, heads, dim), kv_heads = queries.heads.shape, kv.pool.shape[1]
    parts = empty_partial(queries, view.splits, dim)
    group, constants, rope_fields = heads // kv_heads, softmax_constants(queries, kv), []
    quantised = None if balance is None else QuantisedQueries.empty(queries.heads)
    whole_group = 8 if group <= 8 else 16 * cdiv(group, 16)
    tile, sharers = (whole_group, 4) if ropes else _TILES[rows_together(batch)]
    tiles, warps = 1 if ropes else query_tiles(batch, group, tile), sharers * cdiv(tile, 16)
    if isinstance(given, RawQKV):
        constants |= rope.rope_constants(given, kv)
        warps, rope_fields = max(warps, rope.decode_warps(group)), rope.rope_fields(given, batch)
    kernel = nvrtc.kernel(
        "attend", 32 * warps, **constants, CAUSAL=view.causal, HOT=view.hot, SPLITS=view.splits,
        QUERIES=tile, EIGHTS=min(tile // 8, 2), SHARERS=sharers, WARPS=warps, ROPES=ropes,
        MERGES=bool(out),
    )  # fmt: skip
    launch(
        kernel, (view.splits + bool(quantised), kv_heads, tiles), *rope.kv_fields(kv), *queries,
        batch.spans, *parts, *(out or (None,) * 4), batch.counters.take(kv_heads) if out else None,
        balance, *(quantised or (None, None)), view.window or NO_WINDOW, len(batch.spans),
        *rope_fields, shared_bytes=softmax_bytes(tile, dim),
    )  # fmt: skip
    return queries, parts, quantised


def rows_together(batch: Batch) -> int:
    """How many of a sequence's rows a block is sized for: 1, 4 or 8. This changes no bit."""
    each = cdiv(batch.rows, len(batch.spans))
    return 1 if each == 1 else 4 if each <= 4 else 8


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
