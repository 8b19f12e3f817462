"""Gives each sequence a proposer, which chooses its drafts round by round."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.core import MAX_DRAFTS, DraftBlock, NoDrafts, Proposer
from shoal.speculation.blocks import BlockAcceptance, DrafterSchedule, DraftRule
from shoal.speculation.costs import CostModel, RoundCost, best_length
from shoal.speculation.lookup import NgramLookup
from shoal.speculation.pairing import PairingCheck

__all__ = ["RoundCost", "Speculator"]


_LONGEST_PAUSE = 64  # rounds without the drafter
# Pauses are shorter while the check of the drafter is undecided, since it needs drafts.
_LONGEST_PAUSE_IN_DOUBT = 16
# Lookup must promise this many times the speed, since less is within the timings' error.
_COPY_MARGIN = 1.07


class Speculator:
    """Makes proposers, and holds what they share: the cost model and the check of the drafter."""

    def __init__(
        self, block_drafts: int, lookup: bool, fixed_drafts: int | None, drafter: str = "",
        own_drafter: str | None = None,
    ) -> None:  # fmt: skip
        """`block_drafts` is the most drafts that the drafter gives a round, or 0 without one.

        `drafter` and `own_drafter` name the one in use and the model's own, for a warning.
        """
        self._block_drafts, self._lookup = min(block_drafts, MAX_DRAFTS), lookup
        self._fixed, self._costs = fixed_drafts, CostModel()
        self._pairing = PairingCheck(drafter, own_drafter, kept=fixed_drafts is not None)

    def proposer(self, prompt: Sequence[int]) -> Proposer:
        block_drafts = 0 if self._pairing.wrong and self._fixed is None else self._block_drafts
        if self._fixed == 0 or not (block_drafts or self._lookup):
            return NoDrafts()
        return AdaptiveProposer(
            prompt, self._costs, self._pairing, block_drafts=block_drafts, lookup=self._lookup,
            fixed=self._fixed,
        )  # fmt: skip

    def rule(self, proposer: Proposer) -> DraftRule | None:
        """How the device can choose its next drafts. None if the host must see the tokens first."""
        if isinstance(proposer, AdaptiveProposer):
            return proposer.rule()
        return DraftRule() if type(proposer) is NoDrafts else None

    def observe(self, cost: RoundCost) -> None:
        """Learn from a round's time. Leave out rounds whose time included other work."""
        self._costs.observe(cost)

    def check_pairing(self, proposer: Proposer, token: int, logprob: float, greedy: bool) -> None:
        """Report a round's first token and the model's log-probability of it, before `propose`.

        `greedy` says that the token was the argmax of the unmodified logits.
        """
        if not self._pairing.settled and isinstance(proposer, AdaptiveProposer):
            guess = proposer.first_guess
            if guess is not None:
                self._pairing.record(token == guess, logprob, greedy)


class AdaptiveProposer:
    """Proposes the drafter's block or a passage of the context, whichever should be faster."""

    def __init__(
        self, prompt: Sequence[int], costs: CostModel, pairing: PairingCheck, *, block_drafts: int,
        lookup: bool, fixed: int | None,
    ) -> None:  # fmt: skip
        self.uses_drafter = block_drafts > 0
        self.wanted = block_drafts if fixed is None else min(fixed, block_drafts)
        self._costs, self._pairing, self._fixed = costs, pairing, fixed
        self._blocks, self._schedule = BlockAcceptance(), DrafterSchedule(block_drafts, costs)
        self._lookup = NgramLookup(prompt) if lookup else None
        self._length = len(prompt)
        self._copying = False  # whether the latest drafts came from lookup

    @property
    def first_guess(self) -> int | None:
        """The drafter's guess at the next token, or None if it did not run."""
        return self._blocks.tokens[0] if self._blocks.tokens else None

    def propose(
        self, tokens: Sequence[int], block: DraftBlock, verified: int, accepted: int
    ) -> list[int]:
        was_right = self._blocks.observe(tokens[self._length :])
        self._length = len(tokens)
        if self._pairing.wrong and self._fixed is None:
            self.uses_drafter, self.wanted = False, 0
        # The drafter runs for all of a round's sequences or none, so ignore an unwanted block.
        block_survival = self._blocks.take(block if self.uses_drafter else DraftBlock())
        copy_survival = self._lookup.advance(tokens) if self._lookup else []
        if self._fixed is None:
            count, copies = self._choose(block_survival, copy_survival, was_right)
        else:
            count = self._fixed
            copies = not self._blocks.tokens or sum(copy_survival[:count]) > sum(
                block_survival[:count]
            )
        copied = self._lookup.copy(tokens, count) if copies and self._lookup else []
        self._copying = bool(copied)
        return copied or list(self._blocks.tokens[:count])

    def rule(self) -> DraftRule | None:
        """None while lookup pays. Under a rule, lookup starts a round later than it could."""
        if self._copying:
            return None
        if not self.uses_drafter:
            return DraftRule()
        if self._fixed is not None:
            return DraftRule(self.wanted)
        seconds = self._costs.drafting if self.wanted else self._costs.verifying
        return self._schedule.rule(self._blocks.acceptance, seconds)

    def _choose(
        self, block_survival: list[float], copy_survival: list[float], was_right: bool | None
    ) -> tuple[int, bool]:
        """How many drafts to verify, and whether from lookup. Also sets `wanted`."""
        schedule, seconds = self._schedule, self._costs.verifying
        count, tokens = 0, 1.0
        if self.uses_drafter:
            if self._blocks.tokens:
                count, tokens = schedule.choose_length(block_survival)
                if schedule.paused and was_right is None:  # the first block after a gap
                    self._blocks.acceptance.discount_history()
            longest = _LONGEST_PAUSE_IN_DOUBT if self._pairing.wants_trials else _LONGEST_PAUSE
            self.wanted = schedule.wanted(was_right, longest, bool(self._blocks.tokens))
            if self.wanted:
                seconds = self._costs.drafting
            else:
                count, tokens = best_length(block_survival, seconds)
        if copy_survival:
            copies, copied_tokens = best_length(copy_survival, seconds)
            if copied_tokens / seconds[copies] > _COPY_MARGIN * tokens / seconds[count]:
                return copies, True
        return count, False
