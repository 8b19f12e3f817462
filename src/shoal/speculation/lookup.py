"""Prompt lookup: drafts copied from the context, since agents mostly rewrite what they read."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from shoal.core import MAX_DRAFTS
from shoal.speculation.acceptance import AcceptanceEstimator
from shoal.token_ids import token_array

LENGTHS = (8, 3, 1)  # of the n-grams that are indexed

_MIN_SLOTS = 2**13
_MULTIPLIER = 0x9E3779B1
_LONG_PROMPT = 2**14  # tokens, from which indexing takes longer than starting a thread


class NgramIndex:
    """For each n-gram length, a hash table of the position after an n-gram's last occurrence.

    A slot holds a position but no key, so the caller must check the match. A collision only delays
    a match by a round, because the next token forms another n-gram.
    """

    _length: int
    _mask: int
    _multiplier: int

    def __init__(self, tokens: Sequence[int]) -> None:
        """A long text is indexed on a thread, while the device reads the prompt."""
        text = token_array(tokens)
        self._building: Future[None] | None = None
        if len(text) < _LONG_PROMPT:
            self._build(text)
        else:
            thread = ThreadPoolExecutor(1, "lookup index")
            self._building = thread.submit(self._build, text)
            thread.shutdown(wait=False)

    @property
    def nbytes(self) -> int:
        self._wait()
        return sum(table.nbytes for _, _, table in self._tables)

    def extend(self, tokens: Sequence[int]) -> list[int]:
        """Index the text's new tokens.

        Returns, for each length, the position after an earlier occurrence of the last n-gram, or 0.
        """
        self._wait()
        end = len(tokens)
        if 3 * end > 2 * self._mask:
            self._build(token_array(tokens)[:-1])
        mask, multiplier, hashes, found = self._mask, self._multiplier, self._hashes, []
        new = range(self._length, end)
        for i, (length, leaving, table) in enumerate(self._tables):
            slot, earlier = hashes[i], 0
            for at in new:
                old = tokens[at - length] if at >= length else 0
                slot = (slot * multiplier + tokens[at] - old * leaving) & mask
                earlier, table[slot] = table[slot], at + 1
            hashes[i] = slot
            found.append(earlier)
        self._length = end
        return found

    def _wait(self) -> None:
        if self._building:
            self._building.result()
            self._building = None

    def _build(self, tokens: NDArray[np.int32]) -> None:
        self._length = count = len(tokens)
        slots = max(1 << (2 * count - 1).bit_length(), _MIN_SLOTS)
        self._mask, self._multiplier = slots - 1, _MULTIPLIER % slots
        self._tables: list[tuple[int, int, memoryview]] = []
        self._hashes: list[int] = []
        text = tokens.view(np.uint32)
        following = np.arange(1, count + 1, dtype=np.int32)
        for length in LENGTHS:
            hashes = text.copy()
            for back in range(1, length):
                hashes[back:] += text[:-back] * np.uint32(pow(self._multiplier, back, slots))
            hashes &= self._mask
            table = np.zeros(slots, np.int32)
            table[hashes] = following  # where a slot repeats, the last position stays
            # A memoryview gives plain integers, several times faster than NumPy's indexing.
            self._tables.append((length, pow(self._multiplier, length, slots), table.data))
            self._hashes.append(int(hashes[-1]) if count else 0)


# Drafts are bucketed by how many tokens the passage has matched so far. These are their priors.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.5, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.87, 16: 0.92, 32: 0.96, 64: 0.98}
_LAST_BUCKET_FROM = max(_PRIORS)
_BUCKETS = [bisect_right(list(_PRIORS), n) - 1 for n in range(_LAST_BUCKET_FROM + MAX_DRAFTS)]

_SETTLED = 16  # a passage that has matched this many tokens is followed without seeking others
# After such a passage stops matching, look this many tokens further on in it for a new match.
_RESUME_WITHIN = 48
# A match found there counts as this much longer, since a text usually goes on after an edit.
_RESUME_CREDIT = 2


class NgramLookup:
    """Follows the earlier passage that best matches the end of one sequence.

    Every new token shows whether the passage was right, so acceptance is learnt even in rounds that
    verify none of its drafts.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._index, self._acceptance = (
            NgramIndex(prompt),
            AcceptanceEstimator(list(_PRIORS.values())),
        )
        self._length = len(prompt)
        # The position of the next token to copy, and how many tokens before it match the text's
        # end.
        self._source = self._matched = 0
        # Where the last long match ended: in the passage, and in the text.
        self._broke_at = self._broke_when = 0

    def advance(self, tokens: Sequence[int]) -> list[float]:
        """Take in the text's new tokens, and return the survival of the drafts of `copy`."""
        self._follow(tokens)
        candidates = self._index.extend(tokens)
        if self._matched < _SETTLED:
            self._choose(tokens, candidates)
        if not self._matched:
            return []
        first = min(self._matched, _LAST_BUCKET_FROM)
        return self._acceptance.survival(_BUCKETS[first : first + MAX_DRAFTS])

    def copy(self, tokens: Sequence[int], count: int) -> list[int]:
        """The passage's next `count` tokens. One that reaches the end of the text repeats."""
        if not self._matched:
            return []
        passage = list(tokens[self._source : self._source + count])
        return passage if len(passage) == count else list(islice(cycle(passage), count))

    def _follow(self, tokens: Sequence[int]) -> None:
        source, matched, record = self._source, self._matched, self._acceptance.record
        for at in range(self._length, len(tokens)) if matched else ():
            right = tokens[at] == tokens[source]
            record(_BUCKETS[matched if matched < _LAST_BUCKET_FROM else -1], right)
            if not right:
                if matched >= _SETTLED:
                    self._broke_at, self._broke_when = source, at
                matched = 0
                break
            source, matched = source + 1, matched + 1
        self._source, self._matched, self._length = source, matched, len(tokens)

    def _choose(self, tokens: Sequence[int], candidates: list[int]) -> None:
        for source in candidates:
            if source and not (self._matched and source == self._source):
                self._consider(source, _agreement(tokens, source))
        if self._broke_at and len(tokens) - self._broke_when < _RESUME_WITHIN:
            nearby = tokens[self._broke_at : min(self._broke_at + _RESUME_WITHIN, len(tokens) - 1)]
            offset = 0
            for _ in range(min(nearby.count(tokens[-1]), 3)):
                offset = nearby.index(tokens[-1], offset) + 1
                source = self._broke_at + offset
                self._consider(source, _agreement(tokens, source) + _RESUME_CREDIT)

    def _consider(self, source: int, matched: int) -> None:
        if matched > self._matched:
            self._source, self._matched = source, matched


def _agreement(tokens: Sequence[int], source: int) -> int:
    """How many tokens before `source` equal those that end the text, up to `_SETTLED`."""
    count, limit = 0, min(source, _SETTLED)
    while count < limit and tokens[source - 1 - count] == tokens[-1 - count]:
        count += 1
    return count
