"""Where a reply ends: at a stop token, at its limit, or when it is cancelled."""

import gc
import weakref

import numpy as np
import pytest

from shoal.errors import ShoalError
from tests.engine.scripts import right_for
from tests.engine.support import (
    drain,
    generate,
    random_tokens,
    request_for,
    run_together,
    started,
)

PROMPT, STOP = random_tokens(10), 24


class Dictation:
    """A constraint that allows one reply only."""

    def __init__(self, reply):
        self.left = reply

    def fill_masks(self, drafts, masks):
        masks[:] = 0
        for row, token in enumerate(self.left[: len(masks)]):
            masks.view(np.uint32)[row, token // 32] = 1 << token % 32
        return len(drafts)

    def advance(self, tokens):
        self.left = self.left[len(tokens) :]


@pytest.mark.parametrize(
    ("said", "ignore_eos", "kept", "finish_reason"),
    [
        ([STOP, 50, 51, 52, 53, 54, 55], False, 0, "stop"),
        ([50, 51, STOP, 52, 53, 54, 55], False, 2, "stop"),
        ([50, 51, 52, 53, STOP, 54, 55], False, 4, "stop"),
        ([50, 51, 52, 53, 54, STOP, 55], False, 5, "length"),
        ([50, 51, STOP, 52, 53, 54, 55], True, 5, "length"),
    ],
)
def test_a_block_ends_at_its_stop_token_or_the_limit_whichever_is_first(
    engine, said, ignore_eos, kept, finish_reason
):
    proposer, params = right_for([6], PROMPT + said, 6), {"max_tokens": 5, "logprobs": 0}
    request = request_for(PROMPT, proposer, Dictation(said), ignore_eos=ignore_eos, **params)
    [reply] = run_together(engine, [request])
    assert (reply.tokens, reply.finish_reason) == (said[:kept], finish_reason)
    assert len(reply.logprobs) == request.stats.completion_tokens == kept
    assert request.stats.rounds == (2 if kept else 1)


@pytest.mark.parametrize("room", [1, 9])
def test_a_reply_ends_where_the_context_is_full(engine, room):
    prompt = random_tokens(engine.context - room)
    plain = generate(engine, prompt)
    drafted = generate(engine, prompt, right_for([63], prompt + plain.tokens * 9, 63))
    assert (len(plain.tokens), plain.finish_reason) == (room, "length")
    assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, "length")


def test_stats_count_rounds_drafts_and_acceptances(cpu_engine):
    recorded = PROMPT + generate(cpu_engine, PROMPT, max_tokens=20).tokens
    request = request_for(PROMPT, right_for([2], recorded, 4), max_tokens=12)
    run_together(cpu_engine, [request])
    stats = request.stats
    assert (stats.prompt_tokens, stats.prefilled_tokens, stats.completion_tokens) == (10, 10, 12)
    assert (stats.rounds, stats.drafted, stats.accepted) == (5, 4 + 4 + 4 + 1, 2 + 2 + 2 + 1)


@pytest.mark.parametrize("steps", [0, 1, 2, 4], ids=["waiting", "prefill", "first round", "later"])
def test_a_cancelled_request_leaves_no_trace_on_the_next(cpu_engine, steps):
    expected = generate(cpu_engine, PROMPT, max_tokens=6)
    cancelled, following = request_for(random_tokens(600)), request_for(PROMPT, max_tokens=6)
    cpu_engine.submit(cancelled)
    for _ in range(steps):
        cpu_engine.step()
    cpu_engine.cancel(cancelled)
    assert not cpu_engine.busy and cpu_engine.pages_in_use == 0
    assert run_together(cpu_engine, [following]) == [expected]


def test_scoring_beside_a_running_request_loses_none_of_its_tokens(cpu_engine):
    text, request = random_tokens(520), request_for(PROMPT, max_tokens=8)
    expected = generate(cpu_engine, PROMPT, max_tokens=8), cpu_engine.score(text)
    cpu_engine.submit(request)
    cpu_engine.step()
    scores = cpu_engine.score(text)
    assert (*drain(cpu_engine, [request]), scores) == expected


def test_a_request_cannot_run_twice_at_once(cpu_engine):
    request = request_for(PROMPT, max_tokens=2)
    cpu_engine.submit(request)
    with pytest.raises(ShoalError, match="already running"):
        cpu_engine.submit(request)
    assert len(drain(cpu_engine, [request])[0].tokens) == 2


def test_closing_frees_weights_and_caches_at_once_even_with_a_round_in_flight(
    model, drafter, device
):
    with started(model, device, draft=drafter) as engine:
        engine.submit(request_for(PROMPT))
        engine.step()
        runner = engine.runner
        held = [runner.target.head.bands, runner.drafter.fuse[0].bands, runner.sampler.state.bias]
        held += [layer.kv.pool for layer in runner.cache.layers + runner.draft_cache.layers]
        references = list(map(weakref.ref, held))
        del runner, held
        gc.disable()
        try:
            engine.close()
            assert [reference() is None for reference in references] == [True] * len(references)
        finally:
            gc.enable()
