"""Which lists of ids skip the check of each item."""

import numpy as np
import pytest

from shoal.token_ids import TokenIds


def test_plain_ids_are_copied_and_converted():
    given = [0, 1, 70_000, 5]
    ids = TokenIds.if_plain(given)
    given.clear()
    assert ids == ids.converted.tolist() == [0, 1, 70_000, 5]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "odd", [True, False, 2.0, "3", None, [4], -1, 2**32, np.int32(2**31 - 1), np.uint8(7)]
)
def test_a_list_with_anything_else_is_not_plain(odd):
    assert TokenIds.if_plain([70_000, odd, 5]) is None
