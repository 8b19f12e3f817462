"""Describing a round from the results of the one before, which the host has not read yet."""

import triton
import triton.language as tl

from shoal.core import MAX_ROUND_ROWS, MAX_SPAN_ROWS
from shoal.kernels.batch import Batch
from shoal.kernels.runtime.launch import launch
from shoal.kernels.sampling.state import CONFIDENCE_LEVELS, FinishedRound, NextSpans


# The pointers are views at any offset, and no alignment of theirs may cause a compilation.
@triton.jit(
    do_not_specialize=[
        "old_spans", "accepted", "chosen", "logprobs", "guesses", "confidences", "sources", "most",
        "lengths", "hopeless", "floors", "chances", "seconds", "tokens", "positions", "slots",
        "depths", "spans", "block", "rows", "sequences",
    ]
)  # fmt: skip
def _next_round_kernel(
    old_spans: tl.tensor, accepted: tl.tensor, chosen: tl.tensor, logprobs: tl.tensor,
    guesses: tl.tensor, confidences: tl.tensor, sources: tl.tensor, most: tl.tensor,
    lengths: tl.tensor, hopeless: tl.tensor, floors: tl.tensor, chances: tl.tensor,
    seconds: tl.tensor, tokens: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    depths: tl.tensor, spans: tl.tensor, block: tl.tensor, rows: tl.tensor, sequences: tl.tensor,
    SPANS: tl.constexpr, DEPTHS: tl.constexpr, ROWS: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    i, depth = tl.arange(0, SPANS), tl.arange(0, DEPTHS)[None, :]
    source, allowed = tl.load(sources + i), tl.load(most + i)
    used, old = source >= 0, old_spans + 4 * source
    old_first, old_rows = tl.load(old, used, 0), tl.load(old + 1, used, 0)
    run, slot = tl.load(accepted + source, used, 0), tl.load(old + 3, used, 0)
    start, newest = tl.load(old + 2, used, 0) + run + 1, tl.load(chosen + old_first + run, used, 0)
    logprob = tl.load(logprobs + old_first[:, None] + depth, depth < old_rows[:, None], 0.0)
    alive = used & (tl.min((tl.abs(logprob) < float("inf")).to(tl.int32), 1) > 0)

    offered = alive[:, None] & (depth > 0) & (depth <= allowed[:, None])
    guess = tl.load(guesses + source[:, None] * block + depth, offered, 0)
    confidence = tl.load(confidences + source[:, None] * block + depth, offered, 0.0)
    level = tl.where(depth > 1, 2 * LEVELS - 1, LEVELS - 1) + 0 * guess
    for higher in tl.static_range(1, LEVELS):
        floor = tl.load(floors + i * LEVELS + higher, allowed > 0, 0.0)
        level -= (confidence < floor[:, None]).to(tl.int32)
    survival = tl.cumprod(tl.load(chances + i[:, None] * 2 * LEVELS + level, offered, 1.0), 1)
    took = tl.load(seconds + i[:, None] * DEPTHS + depth, offered | (depth == 0), float("inf"))
    rate = tl.where(survival < tl.load(hopeless + i)[:, None], 0.0, tl.cumsum(survival, 1) / took)
    drafts = tl.where(alive, tl.argmax(rate, 1), 0)
    spare = rows - tl.sum(alive.to(tl.int32))
    drafts = tl.minimum(drafts, tl.maximum(spare - (tl.cumsum(drafts, 0) - drafts), 0))
    length = tl.where(alive, 1 + drafts, 0)
    first = tl.cumsum(length, 0) - length

    tl.debug_barrier()  # the new batch may lie where the old spans do
    row, live = first[:, None] + depth, depth < length[:, None]
    tl.store(tokens + row, tl.where(depth == 0, newest[:, None], guess), live)
    tl.store(positions + row, start[:, None] + depth, live)
    tl.store(slots + row, slot[:, None], live)
    tl.store(depths + row, depth, live)
    padding = tl.arange(0, ROWS)
    dead = (padding >= tl.sum(length)) & (padding < rows)
    tl.store(tokens + padding, 0, dead)
    tl.store(positions + padding, -1, dead)
    tl.store(slots + padding, 0, dead)
    tl.store(depths + padding, 0, dead)
    tl.store(spans + 4 * i, tl.where(alive, first, 0), i < sequences)
    tl.store(spans + 4 * i + 1, length, i < sequences)
    tl.store(spans + 4 * i + 2, tl.where(alive, start, 0), i < sequences)
    tl.store(spans + 4 * i + 3, tl.where(alive, slot, 0), i < sequences)
    tl.store(lengths + i, length)


def next_round(last: FinishedRound, wanted: NextSpans, batch: Batch) -> None:
    """One program, since a span's first row depends on the lengths of all before it."""
    guesses = last.drafts or last.choices  # none is read without a block
    launch(
        _next_round_kernel, (1,), last.spans, last.accepted, *last.choices, *guesses, *wanted,
        batch.tokens, batch.positions, batch.slots, batch.depths, batch.spans,
        len(guesses.tokens) // len(last.spans), batch.rows, len(batch.spans),
        SPANS=len(wanted.sources), DEPTHS=MAX_SPAN_ROWS, ROWS=MAX_ROUND_ROWS,
        LEVELS=CONFIDENCE_LEVELS, num_warps=4,
    )  # fmt: skip
