"""For one sequence: how likely the drafter's blocks are to be accepted, and when to run it."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from shoal.core import DraftBlock
from shoal.speculation.acceptance import AcceptanceEstimator
from shoal.speculation.costs import CostModel, best_length

# Drafts are bucketed by the drafter's confidence. Those after a block's first have a second set of
# buckets, because the drafter rated them without knowing that the ones before would be right.
_BUCKET_EDGES = [math.log(edge) for edge in (0.04, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)]
_PRIORS = [0.03, 0.1, 0.22, 0.4, 0.6, 0.78, 0.9, 0.97]

# Each block length needs its own CUDA graph, so there is only this one besides the full block.
_SHORT_BLOCK = 7
# use the short block after this many rounds in which the full one was no faster
_SHORT_AFTER_ROUNDS = 40
# Once the full block has proved faster, skip the comparison this long, to save host time.
_UNCHECKED_ROUNDS = 8
_MIN_FULL_BLOCK_SPEED_UP = 1.02  # over the short block, to repay the longer draft pass
_TRIAL_BLOCKS = 4  # the drafter is never paused before it has drafted this many
_PAUSED_BLOCKS, _REMEMBERED_BLOCKS = 7, 31  # spans of the moving averages: paused, and not
_FIRST_PAUSE = 4  # rounds
_LONGEST_RETRY = 8  # rounds
# A draft pass that costs more than this fraction of a plain step, as on a CPU, lengthens pauses.
_CHEAP_PASS = 0.25
_LATEST_WEIGHT = 0.2  # of a block, in the forecast of the next one's drafts


class DraftRule(NamedTuple):
    """How the device chooses the drafts to verify from a block that the host has not seen.

    Without `chances` it takes `most`. With them it does what `best_length` would.
    """

    most: int = 0
    mean: float = 0.0  # a forecast of its choice, from which the round gets its rows
    variance: float = 0.0
    chances: Sequence[float] = ()  # for each bucket of confidence
    seconds: Sequence[float] = ()  # of a round with so many drafts
    edges: Sequence[float] = _BUCKET_EDGES


class BlockAcceptance:
    """Learns acceptance by comparing each block with the tokens that follow, verified or not."""

    def __init__(self) -> None:
        self.acceptance = AcceptanceEstimator(_PRIORS * 2)
        self.tokens: Sequence[int] = ()  # of the latest block
        self._buckets: list[int] = []

    def observe(self, new: Sequence[int]) -> bool | None:
        """Compare the latest block with the reply's `new` tokens.

        Returns whether its first draft was right, or None if there was no block.
        """
        for token, draft, bucket in zip(new, self.tokens, self._buckets, strict=False):
            self.acceptance.record(bucket, token == draft)
            if token != draft:
                break
        return new[0] == self.tokens[0] if self.tokens and new else None

    def take(self, block: DraftBlock) -> list[float]:
        """Make this the latest block, and return the survival of each of its drafts."""
        self.tokens = block.tokens
        if not block.tokens:
            return []
        later = len(_PRIORS)
        self._buckets = [later + bisect(_BUCKET_EDGES, logprob) for logprob in block.logprobs]
        self._buckets[0] -= later
        return self.acceptance.survival(self._buckets)


class DrafterSchedule:
    """Pauses the drafter while it loses to plain decoding, and retries at growing intervals."""

    def __init__(self, full_block: int, costs: CostModel) -> None:
        self._full_block, self._costs = full_block, costs
        # The blocks seen, and moving averages of a round's expected tokens and of its drafts.
        self._blocks, self._tokens, self._drafts = 0, 1.0, 0.0
        self._short_rounds = 0
        self._forecast = self._forecast_variance = 0.0  # of the next block's drafts
        self._pause, self._waited, self._retried = _FIRST_PAUSE, 0, 0
        self.paused = False

    def choose_length(self, survival: list[float]) -> tuple[int, float]:
        """How many of a block's drafts to verify, and the tokens to expect from that round."""
        drafts, tokens = best_length(survival, self._costs.drafting)
        self._blocks += 1
        # Later blocks weigh more, since the first were rated before anything was known.
        weight = 2 / (1 + min(self._blocks, _PAUSED_BLOCKS if self.paused else _REMEMBERED_BLOCKS))
        self._tokens += weight * (tokens - self._tokens)
        self._drafts += weight * (drafts - self._drafts)
        weight, error = _LATEST_WEIGHT if self._blocks > 1 else 1, drafts - self._forecast
        self._forecast += weight * error
        self._forecast_variance = (1 - weight) * (self._forecast_variance + weight * error**2)
        self._short_rounds += 1
        checked = drafts >= _SHORT_BLOCK and self._short_rounds > _UNCHECKED_ROUNDS
        if checked and self._full_block_pays(survival):
            self._short_rounds = 0
        return drafts, tokens

    def wanted(self, was_right: bool | None, longest_pause: int, had_block: bool) -> int:
        """How many drafts the next round should get from the drafter: 0 during a pause.

        `was_right` says whether the last block's first draft was right. A block that came with
        another sequence's, late in a pause, counts as the retry, so that a batch retries together.
        """
        as_plain = self._tokens * self._costs.verifying[0]
        self.paused = self._blocks >= _TRIAL_BLOCKS and self._usual_seconds() > as_plain
        if not self.paused:
            self._pause, self._waited = _FIRST_PAUSE, 0
        elif was_right and self._retried < _LONGEST_RETRY:  # a retry goes on while it is right
            self._retried += 1
        elif had_block and 2 * self._waited >= self._pause * self._pause_factor():
            self._lengthen_pause(longest_pause)
            return 0
        elif self._waited < self._pause * self._pause_factor():
            self._waited += 1
            return 0
        else:
            self._lengthen_pause(longest_pause)
        if self._short_rounds >= _SHORT_AFTER_ROUNDS:
            return min(_SHORT_BLOCK, self._full_block)
        return self._full_block

    def rule(self, acceptance: AcceptanceEstimator, seconds: Sequence[float]) -> DraftRule:
        """`choose_length`, for the device. A paused drafter's trials only need to be compared."""
        if self.paused:
            return DraftRule()
        mean, chances = max(self._forecast, 1), acceptance.chances()
        return DraftRule(self._full_block, mean, self._forecast_variance, chances, seconds)

    def _lengthen_pause(self, longest: int) -> None:
        self._pause, self._waited, self._retried = min(2 * self._pause, longest), 0, 0

    def _usual_seconds(self) -> float:
        """Of a round with the usual drafts. Where rows miss experts, part of a draft counts."""
        seconds, whole = self._costs.drafting, int(self._drafts)
        more = seconds[min(whole + 1, len(seconds) - 1)] - seconds[whole]
        return seconds[whole] + (self._drafts - whole) * more

    def _pause_factor(self) -> float:
        """How much longer pauses last because a draft pass is expensive."""
        draft_cost = self._costs.drafting[0] / self._costs.verifying[0] - 1
        return max(draft_cost / _CHEAP_PASS, 1.0)

    def _full_block_pays(self, survival: list[float]) -> bool:
        """Whether the full block would give more tokens a second than the short one.

        If `survival` is of a short block, later drafts are assumed to fall off at the same rate.
        """
        seconds, chances = self._costs.drafting, list(survival)
        chance = survival[-1] ** (1 / len(survival))
        while len(chances) < self._full_block:
            chances.append(chances[-1] * chance)
        drafts, tokens = best_length(chances, seconds)
        short_rate = (1 + sum(survival[:_SHORT_BLOCK])) / seconds[_SHORT_BLOCK]
        return tokens / seconds[drafts] > _MIN_FULL_BLOCK_SPEED_UP * short_rate
