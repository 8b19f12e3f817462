"""Gives each sequence the proposer that the settings call for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from shoal.speculation.proposer import Block, NoDrafts, Proposer

_LEAST_SURVIVAL = math.log(0.2)


class RoundCost(NamedTuple):
    """What one round did, and how long it took, host time included."""

    sequences: int
    rows: int  # verified: one for each sequence and one for each draft
    block_drafts: int  # asked of the drafter for each sequence
    context: int  # of the longest sequence
    seconds: float


class BlockDrafts:
    """Proposes the drafter's block: all of it, or as much as is likely to survive."""

    uses_drafter = True

    def __init__(self, wanted: int, fixed: bool) -> None:
        self.wanted, self._fixed = wanted, fixed

    def propose(
        self, tokens: Sequence[int], block: Block, verified: int, accepted: int
    ) -> list[int]:
        likely = takewhile(lambda survival: survival > _LEAST_SURVIVAL, accumulate(block.logprobs))
        return list(block.tokens[: self.wanted if self._fixed else len(list(likely))])


class Speculator:
    def __init__(self, block_drafts: int, lookup: bool, fixed_drafts: int | None) -> None:
        """`block_drafts` is the most that the drafter gives in a round: 0 where there is none."""
        self._block_drafts, self._fixed = block_drafts, fixed_drafts

    def proposer(self, prompt: Sequence[int]) -> Proposer:
        wanted = self._block_drafts if self._fixed is None else min(self._fixed, self._block_drafts)
        return BlockDrafts(wanted, self._fixed is not None) if wanted else NoDrafts()

    def observe(self, cost: RoundCost) -> None:
        """Told of each round whose time was its own."""
