"""Where the latest few tokens of a growing text were last seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

LENGTHS = (8, 3, 1)

_LEAST_SLOTS = 2**13
_MULTIPLIER = 0x9E3779B1


class NgramIndex:
    """A table for each length, from a rolling hash to the position after its last occurrence.

    A slot holds one position and no key, so the caller checks what it is given. An n-gram that has
    lost its slot costs a round: the next token makes another one.
    """

    _length: int
    _mask: int
    _multiplier: int

    def __init__(self, tokens: Sequence[int]) -> None:
        self._build(tokens)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for _, _, table in self._tables)

    def extend(self, tokens: Sequence[int]) -> list[int]:
        """Take in the text's new tokens. Where its end may have occurred before, or else 0."""
        end = len(tokens)
        if 3 * end > 2 * self._mask:
            self._build(tokens[:-1])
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

    def _build(self, tokens: Sequence[int]) -> None:
        self._length = count = len(tokens)
        slots = max(1 << (2 * count - 1).bit_length(), _LEAST_SLOTS)
        self._mask, self._multiplier = slots - 1, _MULTIPLIER % slots
        self._tables: list[tuple[int, int, memoryview]] = []
        self._hashes: list[int] = []
        text = np.fromiter(tokens, np.uint32, count)
        following = np.arange(1, count + 1, dtype=np.int32)
        for length in LENGTHS:
            hashes = text.copy()
            for back in range(1, length):
                hashes[back:] += text[:-back] * np.uint32(pow(self._multiplier, back, slots))
            hashes &= self._mask
            table = np.zeros(slots, np.int32)
            np.maximum.at(table, hashes, following)
            # A memoryview gives plain integers, several times faster than NumPy's indexing.
            self._tables.append((length, pow(self._multiplier, length, slots), table.data))
            self._hashes.append(int(hashes[-1]) if count else 0)
