"""Estimates the probability that a draft is accepted, given that those before it are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_PRIOR_WEIGHT = 3.0  # a prior counts as this many observations
_BUCKET_DECAY = 1 - 1 / 128  # multiplies a bucket's counts at each observation in that bucket
_DECAY_OVER_GAP = 0.8
_OVERALL_DECAY = 1 - 1 / 32
_MAX_PRIOR = 0.98
MIN_SURVIVAL = 0.02  # a draft that is accepted less often is never worth verifying


class AcceptanceEstimator:
    """One sequence's acceptance rates for one source of drafts.

    The source sorts drafts into buckets by how good they look, and gives a prior for each bucket. A
    bucket with few observations uses its prior, scaled by how all buckets have lately done against
    their priors. So a source that is confident but wrong is noticed within a few rounds.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._seen = [0.0] * len(priors), [0.0] * len(priors)
        self._all_right = self._all_expected = 0.0

    def record(self, bucket: int, right: bool) -> None:
        self._right[bucket] = self._right[bucket] * _BUCKET_DECAY + right
        self._seen[bucket] = self._seen[bucket] * _BUCKET_DECAY + 1
        self._all_right = self._all_right * _OVERALL_DECAY + right
        self._all_expected = self._all_expected * _OVERALL_DECAY + self._priors[bucket]

    def discount_history(self) -> None:
        """Give older observations less weight, after rounds in which none were made."""
        self._right = [right * _DECAY_OVER_GAP for right in self._right]
        self._seen = [seen * _DECAY_OVER_GAP for seen in self._seen]

    def chances(self) -> list[float]:
        """For each bucket, the probability that a draft is accepted if those before it are."""
        return [self._chance(bucket) for bucket in range(len(self._priors))]

    def survival(self, buckets: Iterable[int]) -> list[float]:
        """The survival of each draft, given their buckets. It stops at the first hopeless one."""
        chances, alive, last, chance = [], 1.0, -1, 0.0
        for bucket in buckets:
            if bucket != last:
                last, chance = bucket, self._chance(bucket)
            alive *= chance
            if alive < MIN_SURVIVAL:
                break
            chances.append(alive)
        return chances

    def _chance(self, bucket: int) -> float:
        correction = (self._all_right + 2) / (self._all_expected + 2)
        prior = min(self._priors[bucket] * correction, _MAX_PRIOR)
        return (self._right[bucket] + _PRIOR_WEIGHT * prior) / (self._seen[bucket] + _PRIOR_WEIGHT)
