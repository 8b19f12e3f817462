"""Decode attention over unquantised pages: a sliding window, or a full layer's hot pages.

The pages are divided into splits by their number in the sequence, and the splits are merged in
order. So any context runs on a fixed grid, and a row's bits do not depend on the rows beside it.
"""

from typing import NamedTuple

import torch

from shoal.core import PAGE_TOKENS
from shoal.kernels.attention import rope
from shoal.kernels.attention.prefill import (
    NO_WINDOW,
    attend_chunk,
    softmax_bytes,
    softmax_constants,
)
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV, uses_decode_kernels
from shoal.kernels.kv_quant.layout import PartialAttention, padded_width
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


def attend(
    queries: Queries | RawQKV, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Activations:
    if uses_decode_kernels(batch.rows):
        return attend_decode(queries, kv, View(window, causal), batch)
    assert isinstance(queries, Queries)
    return attend_chunk(queries, kv, window, causal, batch)


def attend_decode(queries: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch) -> Activations:
    if isinstance(queries, Queries):
        return merge(*attend_in_splits(queries, kv, view, batch), batch)
    out = Activations.empty(1, queries.heads * kv.pool.shape[4], batch.counters)
    attend_in_splits(queries, kv, view, batch, out)
    return out


def attend_in_splits(
    given: Queries | RawQKV, kv: PagedKV, view: View, batch: Batch, out: Activations | None = None
) -> tuple[Queries, PartialAttention]:
    """Each split's attention. For a single row, the kernel can also merge them into `out`."""
    ropes = isinstance(given, RawQKV)
    assert batch.rows == 1 or not ropes
    queries = rope.empty_queries(given, kv) if isinstance(given, RawQKV) else given
    (_, heads, dim), kv_heads = queries.heads.shape, kv.pool.shape[1]
    parts = empty_partial(queries, view.splits, dim)
    group, constants, rope_fields = heads // kv_heads, softmax_constants(queries, kv), []
    tile, sharers = (8 if group <= 8 else 16 * cdiv(group, 16), 4) if ropes else (64, 1)
    tiles, warps = cdiv(batch.span_rows * group, tile), sharers * cdiv(tile, 16)
    if isinstance(given, RawQKV):
        constants |= rope.rope_constants(given, kv)
        warps, rope_fields = max(warps, rope.decode_warps(group)), rope.rope_fields(given, batch)
    kernel = nvrtc.kernel(
        "attend", 32 * warps, **constants, CAUSAL=view.causal, HOT=view.hot, SPLITS=view.splits,
        QUERIES=tile, EIGHTS=min(tile // 8, 2), SHARERS=sharers, WARPS=warps, ROPES=ropes,
        MERGES=bool(out),
    )  # fmt: skip
    launch(
        kernel, (view.splits, kv_heads, 1 if ropes else tiles * len(batch.spans)),
        *rope.kv_fields(kv), *queries, batch.spans, *parts, *(out or (None,) * 4),
        batch.counters.take(kv_heads) if out else None, view.window or NO_WINDOW, tiles,
        *rope_fields, shared_bytes=softmax_bytes(tile, dim),
    )  # fmt: skip
    return queries, parts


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
