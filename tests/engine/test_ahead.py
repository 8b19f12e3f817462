"""Rounds that are launched before the host has read the last give the same replies."""

import json
import math
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from shoal.core import NoDrafts
from shoal.engine import graphs
from shoal.engine.rounds import Span
from shoal.speculation.speculator import Speculator
from tests.engine.scripts import Drafts, SumInThrees
from tests.engine.support import (
    VOCAB,
    Reply,
    drain,
    generate,
    random_tokens,
    request_for,
    run_together,
    started,
)
from tests.reuse.fake_runner import fake_engine, reply_to
from tests.reuse.traffic import assert_nothing_leaked
from tests.shared_data import TINY_PAIR

RECITAL = json.loads((TINY_PAIR / "expected.json").read_text())


@contextmanager
def counting(engine):
    """Lists the shapes of the rounds that are launched ahead."""
    shapes, launch = [], engine.executor.start_next_round

    def noted(spans, shape):
        shapes.append(shape)
        launch(spans, shape)

    with mock.patch.object(engine.executor, "start_next_round", noted):
        yield shapes


def in_turn(engine):
    return mock.patch.object(engine.executor, "queues_rounds", False)


def drafting(engine, lookup, fixed):
    """Other settings for the drafts, with the cost model's guesses in place of this machine's."""
    speculator = Speculator(15, lookup, fixed)
    speculator.observe = lambda _: None
    engine._speculator = engine._loop._speculator = speculator


@pytest.fixture(scope="module")
def trained(device):
    """Its drafter is right for as long as the model recites, and mostly wrong elsewhere."""
    settings = {"draft": TINY_PAIR / "draft", "cache_ram": "64MiB", "kv_bits": 4, "attend": 256}
    with started(TINY_PAIR / "target", device, **settings) as engine:
        engine.runner.padding_is_cheap = True
        yield engine


def random_requests(rng, count, longest):
    text, requests = RECITAL["prompt"] + RECITAL["reply"], []
    for seed in range(count):
        params = rng.choice([{}, {"frequency_penalty": 0.05}, {"temperature": 1.6, "seed": seed}])
        params |= {"max_tokens": rng.randint(longest // 2, longest), "logprobs": rng.choice([0, 3])}
        prompt = text[: len(RECITAL["prompt"]) + rng.randrange(60)]
        prompt = prompt if rng.random() < 0.7 else random_tokens(180, seed, 384)
        requests.append(request_for(prompt, ignore_eos=rng.random() < 0.5, **params))
    return requests


@pytest.mark.parametrize(("lookup", "fixed"), [(True, None), (False, None), (False, 5)])
def test_seeded_requests_get_what_they_get_a_round_at_a_time(trained, device, lookup, fixed):
    count, longest = (24, 200) if device == "cuda" else (7, 130)
    drafting(trained, lookup, fixed)
    stops = frozenset(range(60))  # none is recited, but sampling strays
    with mock.patch.object(trained._loop, "_stop_ids", stops):
        requests = random_requests(random.Random(1), count, longest)
        with counting(trained) as shapes:
            groups = requests[:1], requests[1:2], requests[2:4], requests[4:]
            found = [reply for group in groups for reply in run_together(trained, group)]
        with in_turn(trained):
            drafting(trained, False, 0)
            expected = run_together(trained, random_requests(random.Random(1), count, longest))
    assert len(shapes) > 5 and any(shape.sequences > 1 for shape in shapes)
    assert any(reply.finish_reason == "stop" and len(reply.accepted) > 2 for reply in found)
    assert 0 < sum(r.stats.accepted for r in requests) < sum(r.stats.drafted for r in requests)
    for reply, plain in zip(found, expected, strict=True):
        assert (reply.tokens, reply.finish_reason) == (plain.tokens, plain.finish_reason)
        if device == "cuda":
            assert reply.logprobs == plain.logprobs
        ours, theirs = ([row.logprob for row in each.logprobs] for each in (reply, plain))
        np.testing.assert_allclose(ours, theirs, atol=0.02)  # rounding may move a 4-bit level


def test_graphs_may_be_evicted_while_rounds_run_ahead(trained, device, monkeypatch):
    if device != "cuda":
        pytest.skip("Only a GPU has graphs.")
    launcher = trained.runner.launcher
    drafting(trained, True, None)
    with in_turn(trained):
        expected = run_together(trained, random_requests(random.Random(2), 12, 100))
    trained._loop.drain()
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    for shape in list(launcher._graphs)[:-1]:
        del launcher._graphs[shape]
    requests = random_requests(random.Random(2), 12, 100)
    with (
        mock.patch.object(launcher, "_capture", wraps=launcher._capture) as captures,
        counting(trained) as shapes,
    ):
        groups = requests[:1], requests[1:3], requests[3:4], requests[4:]
        found = [reply for group in groups for reply in run_together(trained, group)]
    assert captures.call_count > 5 and shapes and len(launcher._graphs) == 2
    assert [r.logprobs for r in found] == [r.logprobs for r in expected]


def test_auto_runs_ahead_and_its_drafts_are_accepted(trained):
    drafting(trained, True, None)
    request = request_for(RECITAL["prompt"], max_tokens=128)
    with counting(trained) as shapes:
        [reply] = run_together(trained, [request])
    assert reply.tokens == RECITAL["reply"][:128]
    assert request.stats.rounds <= 11 and len(shapes) >= request.stats.rounds - 4


def test_a_prefix_that_is_saved_behind_a_surplus_round_drafts_and_answers_as_well(trained):
    drafting(trained, False, 15)
    prompt, reply = RECITAL["prompt"], RECITAL["reply"]
    request, end = request_for(prompt, reuse=True, ignore_eos=False, max_tokens=128), 84
    trained.submit(request)
    while request.stats.completion_tokens < end - 15:
        trained.step()
    with mock.patch.object(trained._loop, "_stop_ids", {reply[end]}):
        drain(trained, [request])
    assert request.stats.completion_tokens == end
    assert trained._loop._in_flight
    again = request_for(prompt + reply[:end], reuse=True, max_tokens=33)
    [continued] = run_together(trained, [again])
    assert again.stats.cached_tokens > len(prompt)
    assert (continued.tokens, continued.accepted) == (reply[end : end + 33], [0, 15, 15])


def test_lookup_takes_over_from_rounds_that_run_ahead(cpu_engine):
    speculator, params = Speculator(0, True, None), {"max_tokens": 60, "logit_bias": {7: 50}}
    params["frequency_penalty"] = -1
    request = request_for(random_tokens(9), speculator.proposer(random_tokens(9)), **params)
    [reply] = run_together(cpu_engine, [request])
    assert reply.tokens == [7] * 60 and request.stats.rounds < 15


def test_a_grammar_or_a_callers_proposer_sees_every_token_first(cpu_engine):
    with counting(cpu_engine) as shapes:
        generate(cpu_engine, [5, 6], NoDrafts(), SumInThrees(), max_tokens=6)
        generate(cpu_engine, [5, 6], Drafts(lambda _: []), max_tokens=6)
        assert not shapes
        generate(cpu_engine, [5, 6], max_tokens=6)
        assert len(shapes) == 4  # all but the first two


def test_a_sequence_with_a_nan_in_a_rejected_draft_sits_out_the_next_round(cpu_engine, monkeypatch):
    """That round was launched before the host could clear the NaN from the rings."""
    runner, prompts, lengths = cpu_engine.runner, [random_tokens(5), random_tokens(9)], []
    expected = [generate(cpu_engine, prompt, max_tokens=12).tokens for prompt in prompts]
    start, finish, sample = runner.start_round, runner.finish_round, runner.ops.sample

    def with_a_broken_draft(spans, shape):
        (slot, first, tokens), *others = spans
        if first != len(prompts[0]) + 1:
            return start(spans, shape)
        wrong = (expected[0][2] + 1) % VOCAB
        with mock.patch.object(runner.ops, "sample", broken):
            return start([Span(slot, first, [*tokens, wrong]), *others], shape._replace(rows=3))

    def broken(*args):
        choices = sample(*args)
        choices.logprobs[1] = math.nan
        return choices

    def noted():
        outcomes = finish()
        lengths.append([len(outcome.tokens) for outcome in outcomes])
        return outcomes

    monkeypatch.setattr(runner, "start_round", with_a_broken_draft)
    monkeypatch.setattr(runner, "finish_round", noted)
    replies = run_together(cpu_engine, [request_for(prompt, max_tokens=12) for prompt in prompts])
    assert [reply.tokens for reply in replies] == expected
    assert lengths.count([0, 1]) == 1


@pytest.mark.parametrize("physical_pages", [12, 64])
def test_stops_cancels_and_parking_spoil_no_page_or_snapshot(physical_pages):
    """The fake runner checks every key that a round reads."""
    engine, rng = fake_engine(physical_pages=physical_pages, host_blocks=60), random.Random(0)
    engine._loop._stop_ids = stops = frozenset(range(500))
    texts, live, stats, endings = [[1]], {}, [], set()
    with counting(engine) as shapes:
        while len(stats) < 80 or engine.busy:
            if len(stats) < 80 and (not live or rng.random() < 0.05):
                prompt = rng.choice(texts[-3:] * 2 + [[]])[:400] + random_tokens(30, len(stats))
                count = rng.randint(1, 200)
                whole = reply_to(prompt, count)
                expected = whole[: next((i for i, t in enumerate(whole) if t in stops), count)]
                request = request_for(prompt, reuse=True, ignore_eos=False, max_tokens=count)
                engine.submit(request)
                live[request] = Reply(), expected
                texts.append(prompt + expected)
                stats.append(request.stats)
            if live and rng.random() < 0.01:
                engine.cancel(cancelled := rng.choice(list(live)))
                reply, expected = live.pop(cancelled)
                assert reply.tokens == expected[: len(reply.tokens)]
            for update in engine.step():
                live[update.request][0].take(update)
                if update.finish_reason:
                    reply, expected = live.pop(update.request)
                    assert reply.tokens == expected
                    endings.add(reply.finish_reason)
    assert endings == {"stop", "length"} and sum(s.cached_tokens > 0 for s in stats) > 20
    assert len(shapes) > 500
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("when", ["prepared", "launched", "waiting", "read", "half applied"])
def test_ctrl_c_in_one_request_leaves_the_reply_of_another_as_it_was(cpu_engine, when):
    def penalised(seed):  # the bias makes it alternate, by exact counts of the two tokens
        return request_for(
            random_tokens(5, seed), max_tokens=12, frequency_penalty=2, logit_bias={7: 90, 8: 90}
        )

    [expected], loop = run_together(cpu_engine, [penalised(1)]), cpu_engine._loop
    interrupted, other, reply = penalised(0), penalised(1), Reply()
    cpu_engine.submit(interrupted)
    cpu_engine.submit(other)
    while other.stats.rounds < 3:
        reply.tokens += [t for u in cpu_engine.step() if u.request is other for t in u.tokens]
    owner, name = {
        "prepared": (cpu_engine.runner.launcher, "prepare_next"),
        "launched": (cpu_engine.runner.launcher, "start"),
        "waiting": (cpu_engine.executor, "finish_round"),
        "read": (cpu_engine.executor, "finish_round"),
        "half applied": (loop, "_extend"),
    }[when]
    call = getattr(owner, name)

    def interrupt(*args):
        if when != "waiting":
            call(*args)
        raise KeyboardInterrupt

    with mock.patch.object(owner, name, interrupt), pytest.raises(KeyboardInterrupt):
        cpu_engine.step()
    cpu_engine.cancel(interrupted)
    [rest] = drain(cpu_engine, [other])
    loop.mid_step = False  # other tests share the engine
    assert reply.tokens + rest.tokens == expected.tokens


def test_a_round_can_be_read_again_if_ctrl_c_came_while_other_cards_were_read(cpu_engine):
    runner = cpu_engine.runner
    cpu_engine._loop.drain()
    runner.start_round([Span(0, 0, [5])], runner.shape(1, 1, None, alternatives=False))
    assert runner.finish_round() == runner.finish_round()


def test_a_request_is_told_if_saving_its_reply_fails():
    engine, fault = fake_engine(physical_pages=8, host_blocks=64), RuntimeError("no copy")
    with mock.patch.object(engine.runner.storage, "save_rings", side_effect=fault):
        [reply] = run_together(engine, [request_for([1, 2], max_tokens=70, reuse=True)])
    assert reply.error is fault


def test_the_idle_time_after_a_reply_is_not_taken_for_its_surplus_rounds_cost():
    engine, prompt = fake_engine(physical_pages=8, host_blocks=0), [1, 2]
    engine._loop._stop_ids = {reply_to(prompt, 6)[-1]}
    run_together(engine, [request_for(prompt, ignore_eos=False, max_tokens=50)])
    assert engine._loop._in_flight
    with mock.patch.object(engine._speculator, "observe") as observe:
        engine.step()
    observe.assert_not_called()
