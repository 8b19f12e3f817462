import statistics
from itertools import takewhile
from types import SimpleNamespace

import pytest

from shoal.bench.acceptance import RealisticReplay, tokens_a_round
from shoal.core import DraftBlock


def laguna(width):
    return SimpleNamespace(architecture="laguna", hidden_size=width, vocab=100)


@pytest.mark.parametrize("reply", [list(range(40)), [7] * 40], ids=["distinct", "repeating"])
@pytest.mark.parametrize(
    ("width", "rows", "published"), [(2048, 8, 3.88), (2048, 16, 4.04), (3072, 8, 3.2)]
)
def test_replayed_drafts_are_accepted_as_often_as_the_real_drafters(reply, width, rows, published):
    replay, yields = RealisticReplay(reply, rows - 1, laguna(width)), []
    for _ in range(4000):
        drafts = replay.propose(reply[:1], DraftBlock(), 0, 0)
        right = takewhile(bool, (a == b for a, b in zip(drafts, reply[1:rows], strict=True)))
        yields.append(1 + sum(right))
    assert statistics.mean(yields) == pytest.approx(published, abs=0.15)
    assert tokens_a_round(laguna(width), rows) == published


def test_rejected_drafts_are_still_the_replys_next_tokens():
    replay = RealisticReplay(list(range(40)), 7, laguna(2048))
    for _ in range(50):
        drafts = replay.propose([0], DraftBlock(), 0, 0)
        assert drafts == sorted(set(drafts)) and set(drafts) < set(range(1, 9))
