"""What the engine asks of a source of drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

MOST_DRAFTS = 63  # of one sequence in one round


class Block(NamedTuple):
    """The drafter's guesses at the tokens that come next. Empty if it was not run."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()  # its confidence in each


class Proposer(Protocol):
    """Chooses one sequence's drafts."""

    uses_drafter: bool  # whether the drafter's context is kept up: once false, always false
    wanted: int  # how many drafts the next round should get from the drafter

    def propose(
        self, tokens: Sequence[int], block: Block, verified: int, accepted: int
    ) -> list[int]:
        """Drafts to follow `tokens`, after a round that accepted some of the drafts it verified."""


class NoDrafts:
    """Plain decoding."""

    uses_drafter = False
    wanted = 0

    def propose(
        self, tokens: Sequence[int], block: Block, verified: int, accepted: int
    ) -> list[int]:
        return []
