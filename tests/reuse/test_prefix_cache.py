"""What is reused, what is forgotten and who waits, on a fake runner."""

from types import SimpleNamespace

import pytest

from shoal.core import NoDrafts
from shoal.engine import loop
from shoal.server.metrics import Metrics
from shoal.speculation.replay import ReplayProposer
from shoal.token_ids import TokenIds
from tests.engine.scripts import Drafts
from tests.engine.support import Reply, drain, random_tokens, request_for, run_together
from tests.reuse.fake_runner import VOCAB, fake_engine, reply_to

TEXT = random_tokens(4000, vocab=VOCAB)


@pytest.fixture
def engine():
    return fake_engine(physical_pages=64, host_blocks=200, context=4096)


def ask(engine, prompt, max_tokens=1, drafter=False, reuse=True):
    """The request's stats, once its reply has proved right."""
    expected = reply_to(prompt, max_tokens)
    proposer = ReplayProposer(prompt + expected, 15, VOCAB) if drafter else NoDrafts()
    request = request_for(prompt, proposer, reuse=reuse, max_tokens=max_tokens)
    assert run_together(engine, [request])[0].tokens == expected
    return request.stats


def test_a_prompt_sent_again_after_a_reply_longer_than_the_window_is_nearly_all_reused(engine):
    first, second = (ask(engine, TEXT[:3000], 200) for _ in range(2))
    assert (first.cached_tokens, first.cache_note) == (0, "nothing cached starts like it")
    assert (second.cached_tokens, second.cache_note) == (2944, "the whole prompt matches")


def test_the_note_says_when_a_prompt_or_its_earlier_turn_was_too_short_to_cache(engine):
    ask(engine, TEXT[:300])
    short = [*TEXT[:24], *TEXT[-16:]]  # it shares a system prompt with the cached one
    too_short = "the prompt is too short to cache, at under 65 tokens"
    assert [ask(engine, short, 5).cache_note for _ in range(2)] == [too_short] * 2
    turn = ask(engine, short + reply_to(short, 5) + TEXT[:50])
    assert turn.cache_note == "it continues a prompt that was too short to cache"
    assert ask(engine, short + reply_to(short, 5) + TEXT[:90]).cached_tokens == 64
    assert ask(engine, TEXT[:64]).cache_note == too_short
    assert ask(engine, TEXT[:65]).cache_note.startswith("the whole prompt matches")
    assert ask(engine, [*TEXT[:24], *TEXT[-90:]]).cache_note == "the prompt differs at 24"


def test_the_next_turn_reuses_the_reply_and_goes_on_along_the_grid(engine):
    ask(engine, TEXT[:300], 160)
    engine.runner.prefilled.clear()
    stats = ask(engine, TEXT[:300] + reply_to(TEXT[:300], 160) + TEXT[:200])
    assert (stats.cached_tokens, stats.cache_note) == (448, "the cached text ends at 448")
    assert engine.runner.prefilled == [(448, 512), (512, 640), (640, 659)]


@pytest.mark.parametrize("changed", [0, 255, 256, 700, 1279, 1500, 1999])
def test_an_edit_in_the_prompt_or_the_reply_recomputes_at_most_one_interval(engine, changed):
    ask(engine, TEXT[:1000], 1000)
    edited = TEXT[:1000] + reply_to(TEXT[:1000], 1000) + [5]
    edited[changed] += 1
    stats = ask(engine, edited)
    assert changed - 256 < stats.cached_tokens <= changed
    assert changed in (0, 1999) or f"the prompt differs at {changed:,}" in stats.cache_note


@pytest.mark.parametrize("length", [193, 194, 200, 201, 250])
def test_a_turn_replayed_with_another_ending_to_its_prompt_keeps_the_prefix(engine, length):
    ask(engine, TEXT[:length], 5)
    assert ask(engine, [*TEXT[: length - 3], 7, *TEXT[:50]]).cached_tokens >= 128


@pytest.mark.parametrize(
    ("length", "reply", "reused"),
    [(192, 1, 128), (192, 30, 128), (193, 1, 192), (191, 2, 192), (320, 1, 320)],
)
def test_a_short_request_takes_no_last_snapshot_for_the_page_that_ends_its_prompt(
    engine, length, reply, reused
):
    ask(engine, TEXT[:length], reply)
    turn = TEXT[:length] + reply_to(TEXT[:length], reply) + TEXT[:20]
    assert ask(engine, turn).cached_tokens == reused


@pytest.mark.parametrize("length", [1, 200], ids=["no prefill", "prefill"])
def test_a_reply_leaves_the_prompt_that_it_shares_as_it_was(engine, length):
    request = request_for(TEXT[:length], NoDrafts(), max_tokens=5)
    request.prompt = TokenIds(request.prompt)
    assert run_together(engine, [request])[0].tokens == reply_to(TEXT[:length], 5)
    assert request.prompt == TEXT[:length]


def test_a_model_without_rings_resumes_at_any_page_and_keeps_one_prefix_a_conversation():
    engine = fake_engine(physical_pages=16, host_blocks=2, sliding=False)
    ask(engine, TEXT[:600], 300)
    assert len(engine._scheduler.prefixes) == 1
    assert ask(engine, [*TEXT[:400], 7]).cached_tokens == 384


def test_a_snapshot_without_the_drafters_context_serves_only_requests_that_need_none(engine):
    drafters = (False, True, True, False)
    stats = [ask(engine, TEXT[:500], drafter=drafter) for drafter in drafters]
    assert [each.cached_tokens for each in stats] == [0, 0, 448, 448]
    assert stats[1].cache_note.endswith("but no later snapshot fits")


def test_a_request_that_declines_reuse_takes_nothing_and_leaves_nothing(engine):
    cached = [ask(engine, TEXT[:500], reuse=r).cached_tokens for r in (False, True, False, True)]
    assert cached == [0, 0, 0, 448]


def test_requests_that_arrive_together_read_their_prompt_once_and_share_its_pages():
    engine = fake_engine(physical_pages=16, host_blocks=64)
    requests = [request_for(TEXT[:660], reuse=True, max_tokens=20) for _ in range(4)]
    for request in requests:
        engine.submit(request)
    for _ in range(12):
        engine.step()
    assert [request.stats.cached_tokens for request in requests] == [0, 640, 640, 640]
    assert engine.pages_in_use == 10 + 4


@pytest.mark.parametrize(("steps", "kept"), [(1, 128), (3, 384), (5 + 70, 640)])
def test_a_cancelled_request_leaves_what_it_had_finished(engine, steps, kept):
    request = request_for(TEXT[:600], reuse=True)
    engine.submit(request)
    for _ in range(steps):
        engine.step()
    engine.cancel(request)
    assert not engine.busy
    assert ask(engine, TEXT[:600] + reply_to(TEXT[:600], 100)).cached_tokens == kept


def test_side_requests_that_overflow_both_tiers_leave_the_conversation_cached():
    engine, conversation = fake_engine(physical_pages=64, host_blocks=30, context=4096), TEXT[:3000]
    ask(engine, conversation, 70)
    for turn in range(5):
        conversation = conversation + reply_to(conversation, 70)
        for side in range(15):  # 60 pages and 30 snapshots, beside the conversation's 47 or more
            ask(engine, random_tokens(200, seed=100 * turn + side + 1), 70)
        known, conversation = len(conversation), conversation + TEXT[:30]
        assert ask(engine, conversation, 70).cached_tokens == (known - 1) // 64 * 64
    assert engine.runner.storage.pages_loaded


def test_an_abandoned_conversation_gives_way_in_the_end():
    engine = fake_engine(physical_pages=16, host_blocks=8)
    ask(engine, TEXT[:1000])
    for seed in range(1, 30):
        ask(engine, random_tokens(600, seed))
    assert ask(engine, random_tokens(600, 29)).cached_tokens == 576
    assert ask(engine, TEXT[:1000]).cached_tokens == 0


def unlimited(engine, count):
    requests = [request_for(random_tokens(10, seed), reuse=True) for seed in range(count)]
    for request in requests:
        engine.submit(request)
    return requests


def test_requests_without_a_limit_run_together_and_the_youngest_are_parked_until_there_is_room():
    engine = fake_engine(physical_pages=16, host_blocks=49)
    requests, finished, together = unlimited(engine, 4), [], []
    replies = {request: Reply() for request in requests}
    while engine.busy:
        updates = engine.step()
        together.append(sum(bool(update.tokens) for update in updates))
        for update in updates:
            replies[update.request].take(update)
            finished += [update.request] if update.finish_reason else []
    assert together.count(4) > 200 and finished == requests
    assert engine.runner.storage.pages_loaded
    for request, reply in replies.items():
        assert reply.tokens == reply_to(request.prompt, 1014)


@pytest.mark.parametrize(("host_blocks", "running"), [(0, 1), (16, 1), (17, 2)])
def test_a_request_waits_unless_the_host_could_park_it(host_blocks, running):
    engine = fake_engine(physical_pages=16, host_blocks=host_blocks)
    requests = unlimited(engine, 3)
    for _ in range(10):
        engine.step()
    assert sum(request.stats.rounds > 0 for request in requests) == running
    assert [reply.finish_reason for reply in drain(engine, requests)] == ["length"] * 3


def chunks_in_order(engine, *prompts):
    """Of prompts that arrive together, once their replies have proved right."""
    engine.runner.prefilled.clear()
    requests = [request_for(prompt, reuse=True, max_tokens=3) for prompt in prompts]
    replies = run_together(engine, requests)
    assert [reply.tokens for reply in replies] == [reply_to(prompt, 3) for prompt in prompts]
    return engine.runner.prefilled


def test_a_side_request_and_a_warm_turn_go_before_a_cold_prompt(engine):
    ask(engine, TEXT[2000:2700])
    chunks = chunks_in_order(engine, TEXT[:500], TEXT[-9:], TEXT[2000:2760])
    assert chunks == [(0, 8), (640, 759), (0, 128), (128, 256), (256, 384), (384, 499)]


def test_the_end_of_the_last_reply_does_not_wait_for_a_whole_chunk(engine):
    engine._loop._pacer.layers = lambda _, left: left
    stream = request_for(TEXT[-9:], NoDrafts(), max_tokens=3)
    for request in (stream, request_for(TEXT[:900])):
        engine.submit(request)
    for _ in range(6):
        chunks = len(engine.runner.prefilled)
        if any(update.finish_reason for update in engine.step()):
            break
    assert stream.stats.completion_tokens == 3 and len(engine.runner.prefilled) == chunks > 1


@pytest.mark.parametrize(
    ("physical_pages", "length", "passes"), [(12, 129, 1), (12, 130, 0), (11, 129, 0)]
)
def test_a_prompt_goes_first_only_if_it_takes_one_chunk_and_the_pool_holds_both(
    physical_pages, length, passes
):
    engine = fake_engine(physical_pages=physical_pages, host_blocks=64, context=64 * physical_pages)
    chunks = chunks_in_order(engine, TEXT[:550], TEXT[-length:])
    assert chunks[:2] == [(0, 128), (0, 128) if passes else (128, 256)]


def test_a_long_prefix_comes_back_to_a_full_pool_through_few_fresh_blocks(monkeypatch):
    monkeypatch.setattr("shoal.kv.prefix.pages._SWAP_PAGES", 2)
    engine = fake_engine(physical_pages=16, host_blocks=200)
    for start in (0, 1000):
        ask(engine, TEXT[start : start + 1000])
    storage, blocks = engine.runner.storage, engine._scheduler.pages.blocks
    touched = blocks._unused
    assert ask(engine, TEXT[:1000]).cached_tokens == 960
    assert storage.pages_loaded >= 14 and blocks._unused - touched <= 3


def test_no_prompt_goes_first_between_the_layers_of_a_chunk(engine):
    engine._loop._pacer.layers = lambda _, left: min(2, left)
    prompts = TEXT[-9:], TEXT[:900], TEXT[-20:]
    stream, long, short = requests = [request_for(p, NoDrafts(), max_tokens=40) for p in prompts]
    for request, steps in ((stream, 1), (long, 5), (short, 3)):  # a chunk takes four turns
        engine.submit(request)
        for _ in range(steps):
            engine.step()
    assert engine.runner.prefilled == [(0, 8), (0, 128), (128, 256)]
    assert drain(engine, requests)[2].tokens == reply_to(short.prompt, 40)
    assert engine.runner.prefilled[3:5] == [(0, 19), (256, 384)]


def test_a_prompt_parked_in_mid_chunk_and_the_one_it_passed_both_go_on():
    engine = fake_engine(physical_pages=38, host_blocks=200, context=2048)
    engine._loop._pacer.layers = lambda *_: 1  # so the streams gain a page for every layer
    prompts, lengths = (TEXT[-9:], TEXT[-20:], TEXT[:450], TEXT[-30:]), (2000, 2000, 3, 3)
    texts = [p + reply_to(p, length) for p, length in zip(prompts, lengths, strict=True)]
    replies, both_parked = {}, False
    for prompt, text in zip(prompts, texts, strict=True):
        right = Drafts(lambda tokens, text=text: text[len(tokens) :][:63])
        request = request_for(prompt, right, max_tokens=len(text) - len(prompt))
        replies[request] = Reply()
    *early, late = replies
    for request in early:
        engine.submit(request)
    for _ in range(200):
        if late and engine._loop._paused and engine._loop._paused.request is early[-1]:
            engine.submit(late)
            late = None
        for update in engine.step():
            replies[update.request].take(update)
        waiting = [s for s in engine._scheduler.running if s.parked and not s.decoding]
        both_parked |= len(waiting) == 2 and engine._loop._paused is waiting[0]
    assert both_parked and not engine.busy
    assert [request.prompt + reply.tokens for request, reply in replies.items()] == texts


def test_the_log_line_says_how_much_was_cached_and_why_no_more(engine, caplog):
    ask(engine, TEXT[:1000])
    stats = ask(engine, [*TEXT[:600], 7, 7], 5)
    with caplog.at_level("INFO", "shoal"):
        Metrics(engine, lambda: 0).record(stats, "length")
    [line] = caplog.messages
    assert "602 tokens in (512 cached: the prompt differs at 600, but no later snapshot" in line
    assert "5 out, first after" in line and line.endswith("a second, 1.0 a round")


def test_the_log_line_counts_the_wait_behind_another_prompt(engine, caplog, monkeypatch):
    """Each chunk takes a second."""
    clock = SimpleNamespace(perf_counter=lambda: len(engine.runner.prefilled))
    monkeypatch.setattr(loop, "time", clock)
    long, short = (request_for(prompt, max_tokens=1) for prompt in (TEXT[:1000], TEXT[-200:]))
    long.made_at, short.made_at = 0, -1  # before the engine had it, as in a server
    run_together(engine, [long, short])
    with caplog.at_level("INFO", "shoal"):
        for request in (long, short):
            Metrics(engine, lambda: 0).record(request.stats, "length")
    assert "first after 8.00 s" in caplog.messages[0] and "queued" not in caplog.messages[0]
    assert "first after 11.00 s (9.00 s queued)" in caplog.messages[1]


def test_a_prompt_cancelled_between_layers_ends_its_chunk_in_turns_and_keeps_it(engine):
    engine._loop._pacer.layers = lambda _, left: min(2, left)
    stream, prompt = request_for(TEXT[-9:], NoDrafts()), request_for(TEXT[:900], reuse=True)
    engine.submit(stream)
    engine.step()
    engine.submit(prompt)
    for _ in range(5):  # a chunk takes four turns
        engine.step()
    engine.cancel(prompt)
    assert engine.runner.prefilled == [(0, 8), (0, 128)]
    assert [update.request for _ in range(3) for update in engine.step()] == [stream] * 3
    engine.cancel(stream)
    assert not engine.busy and engine.pages_in_use == 0
    assert ask(engine, TEXT[:900]).cached_tokens == 256


def test_prefixes_are_saved_while_the_device_still_works_on_their_chunk(engine, monkeypatch):
    calls, storage = [], engine.runner.storage
    save = storage.save_rings
    monkeypatch.setattr(storage, "save_rings", lambda *args: (calls.append("save"), save(*args)))
    monkeypatch.setattr(engine.executor, "finish_prefill", lambda: not calls.append("wait"))
    run = engine.runner.prefill
    monkeypatch.setattr(engine.runner, "prefill", lambda *a: (calls.append("launch"), run(*a))[1])
    start = engine.runner.start_round
    monkeypatch.setattr(engine.runner, "start_round", lambda *a: (calls.append("round"), start(*a)))
    ask(engine, TEXT[:360])
    assert " ".join(calls) == "launch wait launch save wait launch round save wait"


@pytest.mark.parametrize("sliding", [True, False])
def test_a_turn_with_a_nan_leaves_the_turns_before_it_cached(sliding):
    engine = fake_engine(physical_pages=64, host_blocks=200, context=4096, sliding=sliding)
    ask(engine, TEXT[:140])
    free_blocks = len(engine._scheduler.pages.blocks)
    engine.runner.chunk_was_finite = False
    [broken] = run_together(engine, [request_for(TEXT[:250], reuse=True)])
    assert broken.finish_reason == "error" and len(engine._scheduler.pages.blocks) == free_blocks
    engine.runner.chunk_was_finite = True
    assert ask(engine, TEXT[:250]).cached_tokens == 128
