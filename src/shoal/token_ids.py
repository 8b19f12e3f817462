"""Long prompts as arrays. Each pass of Python's over 200,000 ids takes milliseconds."""

from __future__ import annotations

import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shoal.core import check_tokens

if TYPE_CHECKING:
    from numpy.typing import NDArray


class TokenIds(list[int]):
    """A prompt of Python's own ints that nothing changes any more, so it is converted only once."""

    @classmethod
    def of(cls, tokens: Sequence[int]) -> TokenIds:
        """A copy, unless `tokens` is one already."""
        return tokens if isinstance(tokens, cls) else cls(tokens)

    @classmethod
    def if_plain(cls, value: object) -> TokenIds | None:
        """A copy of a list of Python's own ints from 0 to 2³² - 1, and None for anything else.

        Asking each item for its type would take longer than copying and converting them all.
        """
        if not isinstance(value, list):
            return None
        ids = cls(value)
        with suppress(TypeError, OverflowError), np.errstate(over="ignore"):
            # True and False convert too. So do NumPy's integers, which give the sum their type.
            small = np.flatnonzero(ids.converted.view(np.uint32) <= 1).tolist()
            if all(type(ids[i]) is int for i in small) and type(sum(ids)) is int:
                return ids
        return None

    @cached_property
    def converted(self) -> NDArray[np.int32]:
        return _convert(self)


def token_array(tokens: Sequence[int]) -> NDArray[np.int32]:
    """The array may be shared, so it is read-only."""
    return tokens.converted if isinstance(tokens, TokenIds) else _convert(tokens)


def check_prompt(what: str, tokens: Sequence[int], vocab: int) -> None:
    """`check_tokens` for a long list."""
    with suppress(TypeError, OverflowError):  # an id is no whole number from 0 to 2³² - 1
        if token_array(tokens).view(np.uint32).max(initial=0) < vocab:
            return
    check_tokens(what, tokens, vocab)


def _convert(tokens: Sequence[int]) -> NDArray[np.int32]:
    words = array.array("I")  # fills five times as fast as a signed array, or one of NumPy's
    words.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    return np.frombuffer(memoryview(words).toreadonly(), np.int32)
