"""Short prefill chunks are padded to a few sizes, and on a GPU they replay CUDA graphs."""

from unittest import mock

import numpy as np
import pytest

from shoal.engine import runner as runner_module
from shoal.engine import warmup
from shoal.engine.graphs import Direct
from tests.builders.folders import write_drafter, write_laguna
from tests.engine.support import generate, random_tokens, started

TEXT = random_tokens(1500)
TURNS = (3, 70, 64, 129, 500, 17, 200, 31, 380)  # new tokens, each on the conversation so far


def converse(model, drafter, device, change, **settings):
    """Each turn's first log-probabilities, and how many chunks came from graphs."""
    with started(model, device, draft=drafter, context=1536, **settings) as engine:
        runner, found = engine.runner, []
        change(runner)
        start = runner.turns.start if runner.turns else None
        with mock.patch.object(
            runner.turns or runner, "start", wraps=start, create=True
        ) as replays:
            for end in np.cumsum(TURNS):
                reply = generate(engine, TEXT[:end], max_tokens=2, logprobs=5, reuse=True)
                found.append([p for row in reply.logprobs for _, p in row.top])
        return np.array(found), replays.call_count


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The drafter's window is wide enough for it to encode any turn whole."""
    model = write_laguna(tmp_path_factory.mktemp("model"), layers=2, window=512)
    return model, write_drafter(tmp_path_factory.mktemp("drafter"), model, layers=1, window=512)


def test_a_turn_that_only_the_device_can_place_gives_what_an_unpadded_chunk_does(pair, monkeypatch):
    monkeypatch.setattr(runner_module, "Graphs", Direct)

    def as_a_gpu_does(runner):
        runner.pads_turns, runner.turns = True, Direct(runner.turn, runner.device)

    expected, _ = converse(*pair, "cpu", lambda _: None)
    found, replays = converse(*pair, "cpu", as_a_gpu_does)
    assert replays >= len(TURNS)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"kv_bits": 4, "attend": 512, "kv_pool": 256}, {"expert_cache": 0}]
)
def test_a_turns_graph_changes_no_bit(pair, device, settings):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    expected, _ = converse(*pair, device, lambda runner: setattr(runner, "turns", None), **settings)
    found, replays = converse(*pair, device, lambda _: None, **settings)
    assert replays >= len(TURNS) and np.array_equal(found, expected)


def test_warm_up_stays_inside_a_context_that_is_no_multiple_of_the_chunk(model, monkeypatch):
    with started(model, "cpu", context=600, prefill="fast") as engine:
        ends = []
        monkeypatch.setattr(engine.runner, "round_without_graph", lambda *_: None)
        monkeypatch.setattr(
            engine.runner, "prefill", lambda span, **_: ends.append(span.start + len(span.tokens))
        )
        warmup.launches(engine.runner)
    assert max(ends) == 600
