import statistics
from dataclasses import replace

import pytest

from shoal.bench.acceptance import RealisticReplay, tokens_a_round
from shoal.bench.ahead import launching_ahead
from shoal.bench.timing import SAMPLED, random_prompt, timed_run
from shoal.core import NoDrafts, Request
from tests.engine.support import started
from tests.engine.test_ahead import counting
from tests.shared_data import TINY_PAIR


@pytest.fixture(scope="module")
def engine(device):
    with started(TINY_PAIR / "target", device, draft=TINY_PAIR / "draft") as engine:
        yield engine


def test_replayed_rounds_are_launched_ahead_with_the_replayed_drafts(engine):
    """The drafter's own are almost never right after a random prompt."""
    prompt, params = random_prompt(engine, 20, 0), replace(SAMPLED, max_tokens=200, temperature=9)
    plain = timed_run(engine, Request(prompt, params, proposer=NoDrafts(), reuse=False))
    spec, accepted = engine.runner.target.spec, []
    request = Request(
        prompt, params, proposer=RealisticReplay(prompt + plain.tokens, 7, spec), reuse=False
    )
    with counting(engine) as ahead, launching_ahead(engine, request):
        drafted = timed_run(engine, request, lambda u: u.tokens and accepted.append(len(u.tokens)))
    assert drafted.tokens == plain.tokens
    assert len(ahead) > 0.8 * request.stats.rounds and {shape.rows for shape in ahead} == {8}
    assert statistics.mean(accepted) == pytest.approx(tokens_a_round(spec, 8), abs=0.9)
