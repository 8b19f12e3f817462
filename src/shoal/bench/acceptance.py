"""The acceptance that benchmarks assume, since a random drafter's own is nil.

The figures are those published for the real weights and drafters on RTX 3090s: Laguna XS Q4_K_M
under lucebox, and Laguna S INT4 on code under vLLM. Any other model is given Laguna XS's.
"""

from __future__ import annotations

import random
from collections.abc import Sequence

from shoal.checkpoint.spec import ModelSpec
from shoal.core import DraftBlock
from shoal.speculation.replay import ReplayProposer
from shoal.synthetic.laguna import XS, S

_SHORT_ROUND_ROWS = 8
_TOKENS_A_ROUND = {"Laguna XS": (3.88, 4.04), "Laguna S": (3.2, 3.32)}  # of 8 rows, and of 16
_BY_WIDTH = {XS.hidden_size: "Laguna XS", S.hidden_size: "Laguna S"}


def laguna_name(spec: ModelSpec) -> str | None:
    """Which published model this has the shape of, if any."""
    return _BY_WIDTH.get(spec.hidden_size) if spec.architecture == "laguna" else None


def tokens_a_round(spec: ModelSpec, rows: int) -> float:
    """The mean yield of a round of `rows` rows, the model's own token included."""
    chance = _chance(spec, rows)
    return round(_yield(chance, rows), 2)


def _chance(spec: ModelSpec, rows: int) -> float:
    """That a draft is right if those before it are: the one that gives the published yield."""
    short, long = _TOKENS_A_ROUND[laguna_name(spec) or "Laguna XS"]
    known_rows, tokens = (_SHORT_ROUND_ROWS, short) if rows <= _SHORT_ROUND_ROWS else (16, long)
    low, high = 0.0, 1.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if _yield(middle, known_rows) < tokens else (low, middle)
    return low


def _yield(chance: float, rows: int) -> float:
    return sum(chance**drafts for drafts in range(rows))


class RealisticReplay(ReplayProposer):
    """Replays a recorded reply at the published acceptance. Its error is to skip a token.

    So rejected drafts are still consecutive text, and choose experts as a real drafter's would.
    Random tokens in their place would read more.
    """

    def __init__(
        self, recorded: Sequence[int], drafts: int, spec: ModelSpec, seed: int = 0
    ) -> None:
        super().__init__(recorded, drafts, spec.vocab, seed)
        self._chance, self._draw = _chance(spec, 1 + drafts), random.Random(seed).random

    def propose(
        self, tokens: Sequence[int], block: DraftBlock, verified: int, accepted: int
    ) -> list[int]:
        drafts = list(self._recorded[len(tokens) : len(tokens) + self.wanted + 1])
        error = next((i for i in range(self.wanted) if self._draw() >= self._chance), self.wanted)
        if error + 1 < len(drafts):
            skipped = drafts.pop(error)
            if drafts[error] == skipped:  # a repeated token would be accepted after all
                drafts[error] = (skipped + 1) % self._vocab
        return drafts[: self.wanted]
