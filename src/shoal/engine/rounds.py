"""A round's inputs and results, each packed into one int32 buffer so that it takes one copy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.config import MAX_LOGPROBS
from shoal.core import MAX_ROUND_ROWS, MAX_SPAN_ROWS, DraftBlock, ExpertTraffic, TokenLogprobs
from shoal.kernels.batch import Batch
from shoal.kernels.kv_quant.layout import ColdAttentionModes, SparsePattern
from shoal.kernels.sampling.state import FinishedRound, SampledTokens

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TRAFFIC_INTS = 2 * len(ExpertTraffic._fields)  # each is an int64
MAX_RESULT_INTS = MAX_ROUND_ROWS * (5 + 2 * MAX_LOGPROBS) + _TRAFFIC_INTS


class Span(NamedTuple):
    """One sequence's rows in a forward pass: a row for each token."""

    slot: int
    start: int  # the position of the first token
    tokens: Sequence[int]


class RoundShape(NamedTuple):
    """The key of a round's CUDA graph. `rows` and `sequences` include padding."""

    rows: int
    sequences: int = 1
    encodes: bool = False  # whether accepted rows enter the drafter's context
    block: int = 0  # rows of each sequence in the draft pass; 0 for none
    alternatives: int = 0  # likeliest tokens to report for each row
    kinds: ColdAttentionModes = ColdAttentionModes()  # which cold-page attention kernels run

    @property
    def words(self) -> int:
        """The length of its inputs."""
        return Batch.words(self.rows, self.sequences)

    def batch(self, packed: Tensor) -> Batch:
        return Batch.over(packed, self.rows, min(self.rows, MAX_SPAN_ROWS))


class Outcome(NamedTuple):
    """What a round did for one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own token; none if it had no rows
    logprobs: list[float]
    block: DraftBlock  # the drafter's guesses for the next round
    alternatives: Sequence[tuple[tuple[int, float], ...]] = ()  # each token's, if asked for
    finite: bool = True  # False if any of its rows, even a rejected one, could not be sampled
    verified: int = 0  # drafts that it had in the round

    def token_logprobs(self, alternatives: int) -> list[TokenLogprobs]:
        tops = self.alternatives or [()] * len(self.tokens)
        return [
            TokenLogprobs(p, top[:alternatives]) for p, top in zip(self.logprobs, tops, strict=True)
        ]


def kinds_of(spans: Sequence[Span], pattern: SparsePattern) -> ColdAttentionModes:
    """Whether any row attends to all of its cold pages, and whether any selects among them."""
    sweeping = selecting = False
    for _, first, tokens in spans:
        last = first + len(tokens) - 1
        sweeping |= last >= pattern.cold_from and not pattern.selects(first)
        selecting |= pattern.selects(last)
    return ColdAttentionModes(sweeping, selecting)


def describe(spans: Sequence[Span], rows: int, sequences: int) -> list[int]:
    """The metadata that `Batch.over` reads, padded with dead rows (position -1) and empty spans."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    depths: list[int] = []
    table: list[int] = []
    for slot, start, new in spans:
        table += (len(tokens), len(new), start, slot)
        tokens += new
        positions += range(start, start + len(new))
        slots += [slot] * len(new)
        depths += range(len(new))
    dead = [0] * (Batch.words(rows, 0) // 4 - len(tokens))
    table += [0] * (4 * sequences - len(table))
    return [*tokens, *dead, *positions, *[-1] * len(dead), *slots, *dead, *depths, *dead, *table]


def describe_chunk(span: Span, rows: int) -> NDArray[np.int32]:
    """`describe` for a prefill chunk, in NumPy, since lists that long would take milliseconds."""
    live, packed = len(span.tokens), np.zeros(Batch.words(rows, 1), np.int32)
    columns = packed[:-4].reshape(4, -1)
    columns[1] = -1
    tokens, positions, slots, depths = columns[:, :live]
    tokens[:], slots[:], depths[:] = span.tokens, span.slot, np.arange(live)
    positions[:], packed[-4:] = span.start + depths, (0, live, span.start, span.slot)
    return packed


def pack(
    accepted: Tensor,
    choices: SampledTokens,
    drafts: SampledTokens | None,
    alternatives: SampledTokens | None,
    expert_traffic: Tensor | None = None,
) -> Tensor:
    """A round's results end to end, with floats as their bits."""
    tensors = [accepted, *choices, *(drafts or ()), *(alternatives or ())]
    tensors += [] if expert_traffic is None else [expert_traffic]
    return torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors])


def finished(shape: RoundShape, described: Tensor, packed: Tensor) -> FinishedRound:
    """Views of a round's inputs, and of what `pack` made of its results."""
    rows, blocks = shape.rows, shape.sequences * shape.block
    sizes = [shape.sequences, rows, rows, blocks, blocks]
    accepted, tokens, logprobs, guesses, confidences = packed[: sum(sizes)].split(sizes)
    return FinishedRound(
        described[Batch.words(rows, 0) : shape.words].view(-1, 4), accepted,
        SampledTokens(tokens, logprobs.view(torch.float32)),
        SampledTokens(guesses, confidences.view(torch.float32)) if blocks else None,
    )  # fmt: skip


def unpack_traffic(packed: NDArray[np.int32]) -> ExpertTraffic:
    return ExpertTraffic(*np.frombuffer(packed[-_TRAFFIC_INTS:].tobytes(), np.int64).tolist())


def unpack(packed: NDArray[np.int32], shape: RoundShape, lengths: Iterable[int]) -> list[Outcome]:
    """Split what `pack` made into the outcomes of spans with so many rows."""
    rows, block, top = shape.rows, shape.block, shape.alternatives
    blocks = shape.sequences * block
    integers, reals = packed.tolist(), packed.view(np.float32).tolist()
    # Where the current span's entries begin: its tokens, its draft block and its alternatives.
    # In each part the log-probabilities follow all of the ids.
    row, draft = shape.sequences, shape.sequences + 2 * rows
    other, outcomes = draft + 2 * blocks, []
    for length, accepted in zip(lengths, integers, strict=False):
        end, alternatives = row + min(accepted + 1, length), []
        for ids in range(other, other + (end - row) * top, top) if top else ():
            values = reals[ids + rows * top : ids + (rows + 1) * top]
            alternatives.append(tuple(zip(integers[ids : ids + top], values, strict=True)))
        guesses = DraftBlock(  # a block's first row holds the newest token, and drafts nothing
            integers[draft + 1 : draft + block], reals[draft + blocks + 1 : draft + blocks + block]
        )
        logprobs = reals[row + rows : end + rows]
        finite = math.isfinite(sum(reals[row + rows : row + rows + length]))
        new, verified = integers[row:end], max(length - 1, 0)
        outcomes.append(Outcome(new, logprobs, guesses, alternatives, finite, verified))
        row, draft, other = row + length, draft + block, other + length * top
    return outcomes
