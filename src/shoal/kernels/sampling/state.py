"""What the sampling kernels know about the sequence in each slot."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.core import MAX_ROUND_ROWS, MAX_SPAN_ROWS
from shoal.quant.matrix import cdiv

CONFIDENCE_LEVELS = 8  # into which the drafter's confidence in a draft is sorted


class Reals(NamedTuple):
    """A slot's float parameters, in the order that the kernels read them."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Integers(NamedTuple):
    """A slot's integer parameters, in the order that the kernels read them."""

    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # as a signed 64-bit number
    masked: int = 0  # whether the sequence's rows obey `masks`


class SamplerState(NamedTuple):
    reals: Tensor  # float32 [slots, Reals]
    integers: Tensor  # int64 [slots, Integers]
    counts: Tensor  # int32 [slots, vocab]: twice the times in the reply, plus 1 if in the prompt
    bias: Tensor  # float32 [slots, vocab]
    masks: Tensor  # int32 [rows of a round, vocab / 32]: a bit for each allowed token

    @staticmethod
    def greedy(slots: int, vocab: int, device: torch.device) -> SamplerState:
        """A state in which every slot takes the likeliest token."""
        return SamplerState(
            torch.tensor([Reals()] * slots, dtype=torch.float32, device=device),
            torch.tensor([Integers()] * slots, dtype=torch.int64, device=device),
            torch.zeros(slots, vocab, dtype=torch.int32, device=device),
            torch.zeros(slots, vocab, dtype=torch.float32, device=device),
            torch.zeros(MAX_ROUND_ROWS, cdiv(vocab, 32), dtype=torch.int32, device=device),
        )

    @staticmethod
    def bytes_for(slots: int, vocab: int) -> int:
        return sum(part.nbytes for part in SamplerState.greedy(slots, vocab, torch.device("meta")))


class SampledTokens(NamedTuple):
    """A row that cannot be sampled still gets a valid id, and its log-probability says why.

    It is NaN if any of the row's logits is NaN or infinite, and -inf if every token is forbidden.
    """

    tokens: Tensor  # int32 [rows]
    logprobs: Tensor  # float32 [rows]: under the logits as the model gave them


class FinishedRound(NamedTuple):
    """What a round leaves on the device for the next."""

    spans: Tensor  # as in its `Batch`
    accepted: Tensor  # int32 [sequences]
    choices: SampledTokens  # [rows]
    drafts: SampledTokens | None  # [sequences * block]: a block's first row drafts nothing


class NextSpans(NamedTuple):
    """Which spans of a finished round go on, and how many of its block's drafts each verifies.

    That is the number, up to `most`, that gives the most expected tokens a second. A draft's level
    is the highest whose floor its log-probability reaches. There are a power of two entries.
    """

    sources: Tensor  # int32 [entries]: the number of a span in the finished round, or -1
    most: Tensor  # int32 [entries]
    lengths: Tensor  # int32 [entries]: the device writes here the rows that each span got
    hopeless: Tensor  # float32 [entries, 1]: no draft less likely than this to be accepted is taken
    floors: Tensor  # float32 [entries, levels]; the first is not read
    chances: Tensor  # float32 [entries, 2 * levels]: of a first draft, then of a later one
    seconds: Tensor  # float32 [entries, MAX_SPAN_ROWS]: of a round with so many drafts

    @staticmethod
    def words(entries: int) -> int:
        """The length of the int32 buffer that `over` takes."""
        return entries * (4 + 3 * CONFIDENCE_LEVELS + MAX_SPAN_ROWS)

    @staticmethod
    def over(words: Tensor) -> NextSpans:
        entries = len(words) // NextSpans.words(1)
        widths = 1, 1, 1, 1, CONFIDENCE_LEVELS, 2 * CONFIDENCE_LEVELS, MAX_SPAN_ROWS
        parts = words.split([entries * width for width in widths])
        reals = (part.view(torch.float32).view(entries, -1) for part in parts[3:])
        return NextSpans(*parts[:3], *reals)
