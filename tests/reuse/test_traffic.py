"""Thousands of requests under tight caps: no wrong token, no leak, and no growth."""

import gc
import random

import pytest

from shoal.engine.scheduler import SequenceState
from shoal.kv.prefix.index import MAX_PREFIXES, Prefix
from shoal.kv.prefix.pages import Page
from tests.engine.support import generate, random_tokens, request_for
from tests.reuse.fake_runner import fake_engine, reply_to
from tests.reuse.traffic import assert_nothing_leaked, run_traffic


def alive():
    gc.collect()
    kinds = list(map(type, gc.get_objects()))
    return {kind: kinds.count(kind) for kind in (SequenceState, Page, Prefix)}


def test_2000_requests_with_cancellations_get_the_right_tokens_and_leave_only_the_cache():
    before, engine = alive(), fake_engine(physical_pages=16, host_blocks=40)
    stats = run_traffic(engine, reply_to, 2000, longest_reply=200)
    assert sum(each.cached_tokens > 0 for each in stats) > 500
    assert engine.runner.storage.pages_loaded > 1000
    after = alive()
    assert after[SequenceState] <= before[SequenceState]
    assert after[Page] - before[Page] <= 16 + 40 and after[Prefix] - before[Prefix] <= 40
    assert_nothing_leaked(engine)


def test_a_short_prompt_passes_one_that_waits_for_the_pool_and_is_sought_once():
    engine = fake_engine(physical_pages=16, host_blocks=200)
    first, second = (request_for(random_tokens(600, i), max_tokens=300) for i in range(2))
    engine.submit(first)
    engine.submit(second)
    scheduler, scans = engine._scheduler, []
    while first.stats.rounds < 3:
        engine.step()
    may_pass = scheduler._may_pass
    scheduler._may_pass = lambda: scans.append(1) or may_pass()
    for _ in range(5):
        engine.step()
    assert scheduler._pool_is_short and not scans
    engine.submit(short := request_for([1, 2, 3], max_tokens=2))
    for _ in range(4):
        engine.step()
    assert short.stats.rounds and not second.stats.prefilled_tokens


def test_a_prompt_passes_once_the_cache_has_most_of_it():
    engine, prompts = fake_engine(physical_pages=64, host_blocks=200), [1, 2, 3, 1]
    requests = [request_for(random_tokens(600, i), max_tokens=50, reuse=True) for i in prompts]
    for request in requests:
        engine.submit(request)
    while not requests[-1].stats.rounds:
        engine.step()
    assert not requests[1].stats.rounds


def test_prompts_that_pass_paused_and_parked_ones_all_end_with_the_right_tokens():
    engine, choose, passed = fake_engine(physical_pages=16, host_blocks=60), random.Random(0), []
    engine._loop._pacer.layers = lambda _, left: choose.randint(1, left)
    scheduler, next_to_pass = engine._scheduler, engine._scheduler._next_to_pass

    def noted(prefilling):
        """Notes the place in the queue from which a prompt passes, or None."""
        chosen = next_to_pass(prefilling)
        assert not (chosen and engine._loop._paused)
        passed.append(chosen and scheduler.waiting.index(chosen[0]))
        return chosen

    scheduler._next_to_pass = noted
    run_traffic(engine, reply_to, 500, longest_reply=300)
    assert passed.count(0) > 10 and passed.count(None) > 10 and sum(map(bool, passed)) > 10
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("sliding", [True, False])
@pytest.mark.parametrize("host_blocks", [0, 1, 2, 9, 200])
def test_any_size_of_host_store_will_do(host_blocks, sliding):
    engine = fake_engine(physical_pages=8, host_blocks=host_blocks, context=512, sliding=sliding)
    stats = run_traffic(engine, reply_to, 100, longest_reply=200, seed=host_blocks)
    assert any(each.cached_tokens for each in stats) == (host_blocks > 0)
    assert_nothing_leaked(engine)


def test_the_index_stops_growing_though_there_is_room():
    engine = fake_engine(physical_pages=16, host_blocks=10_000)
    for seed in range(MAX_PREFIXES + 20):
        generate(engine, random_tokens(80, seed), reuse=True, max_tokens=1)
    assert len(engine._scheduler.prefixes) == MAX_PREFIXES
