"""Admission, chunks and rows, without a tensor."""

from bisect import bisect_left
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.core import NoDrafts, Request
from shoal.engine.scheduler import Limits, Scheduler, SequenceState
from shoal.token_ids import TokenIds

LIMITS = Limits(slots=3, pages=10, page_tokens=4, chunk_tokens=8, span_rows=6, round_rows=10)
NO_HOST = SimpleNamespace(host_blocks=0, map_pages=lambda *_: None)


def sequence_of(prompt_tokens, limit, drafts=0):
    tokens = [0] * prompt_tokens
    prompt = TokenIds(tokens)
    return SequenceState(
        Request(prompt, None), None, NoDrafts(), prompt, tokens, limit, drafts=[1] * drafts
    )


def scheduler_with(*sequences):
    scheduler = Scheduler(LIMITS, NO_HOST)
    scheduler.waiting += sequences
    while scheduler.admit():
        pass
    return scheduler


def test_a_sequence_waits_for_a_slot():
    sequences = [sequence_of(1, 2) for _ in range(4)]
    scheduler = scheduler_with(*sequences)
    assert scheduler.running == sequences[:3]
    scheduler.remove(sequences[1])
    assert scheduler.admit() is sequences[3]


def test_a_sequence_that_waits_for_pages_is_overtaken_only_by_short_prompts():
    first, large, small = sequence_of(1, 5), sequence_of(1, 33), sequence_of(3, 4)
    scheduler = scheduler_with(first, large, small)
    assert scheduler.running == [first]
    scheduler.remove(first)
    assert [scheduler.admit(), read_a_chunk(scheduler), scheduler.admit()] == [large, small, None]


def test_endless_short_prompts_do_not_starve_a_sequence_that_waits_for_pages():
    first, large = sequence_of(1, 5), sequence_of(1, 33)
    scheduler, passed = scheduler_with(first, large), []
    for _ in range(20):
        scheduler.waiting.append(sequence_of(1, 2))
        if sequence := scheduler.admit():
            passed.append(sequence)
            scheduler.remove(sequence)
    assert len(passed) == 8 and large not in passed
    scheduler.remove(first)
    assert scheduler.admit() is large


def test_chunks_end_on_the_grid_and_leave_the_last_token_to_the_first_round():
    sequence, ends = sequence_of(20, 24), []
    scheduler, sequence.cached = scheduler_with(sequence), 3
    while chunk := scheduler.next_chunk():
        assert scheduler.next_round() == []
        sequence.cached = chunk[1]
        ends.append(chunk[1])
    assert ends == [8, 16, 19]
    assert scheduler.next_round() == [sequence]


def read_a_chunk(scheduler):
    """One step's admissions and prefill. Gives the sequence that was read, if any."""
    list(iter(scheduler.admit, None))
    if chunk := scheduler.next_chunk():
        scheduler.prefilled(*chunk)
    return chunk and chunk[0]


def roomy_scheduler(*sequences, slots=20):
    """A short prompt has up to 8 tokens to read, and a chunk 64."""
    scheduler = Scheduler(LIMITS._replace(slots=slots, pages=10_000, chunk_tokens=64), NO_HOST)
    scheduler.waiting += sequences
    return scheduler


def prompts_with(*unread_tokens):
    return [sequence_of(count + 1, count + 2) for count in unread_tokens]


def test_short_prompts_pass_long_ones_that_wait_and_keep_their_own_order():
    long, longer, turn, short, shorter = sequences = prompts_with(65, 70, 64, 8, 1)
    scheduler = roomy_scheduler(*sequences)
    order = [read_a_chunk(scheduler) for _ in range(7)]
    assert order == [short, shorter, turn, long, long, longer, longer]


@pytest.mark.parametrize(
    ("left", "arriving", "passes"),
    [(65, 64, True), (65, 65, False), (64, 9, False), (9, 8, True), (8, 1, False)],
)
def test_a_long_prompt_yields_to_shorter_ones_up_to_its_end(left, arriving, passes):
    long, other = prompts_with(64 + left, arriving)
    scheduler = roomy_scheduler(long)
    read_a_chunk(scheduler)
    scheduler.waiting.append(other)
    assert read_a_chunk(scheduler) is (other if passes else long)


@pytest.mark.parametrize(("unread", "passing"), [(1, 8), (40, 2), (64, 1)])
def test_endless_short_prompts_starve_neither_the_prompt_being_read_nor_the_next(unread, passing):
    first, second = prompts_with(300, 100)
    scheduler, order = roomy_scheduler(first, second, slots=2), []
    while not second.decoding and len(order) < 100:
        scheduler.waiting += prompts_with(unread, unread)
        order.append(sequence := read_a_chunk(scheduler))
        if sequence.decoding:
            scheduler.remove(sequence)
    own = [i for i, sequence in enumerate(order) if sequence in (first, second)]
    assert [order[i] for i in own] == [first] * 5 + [second] * 2
    assert own[:4] == [passing + i * (passing + 1) for i in range(4)]
    assert max(after - before for before, after in pairwise(own)) == passing + 1


def test_a_batch_searches_the_cache_a_few_times_a_prompt_and_a_short_newcomer_still_passes():
    scheduler, searches = roomy_scheduler(*prompts_with(*[40] * 200)), []
    find = scheduler._find
    scheduler._find = lambda sequence: searches.append(sequence) or find(sequence)
    for step in range(201):
        scheduler.waiting += prompts_with(8) if step == 5 else []
        sequence = read_a_chunk(scheduler)
        assert (len(sequence.tokens) == 9) == (step == 5)
        scheduler.remove(sequence)
    assert not scheduler.waiting and len(searches) <= 3 * 201


def drafts_allowed(*sequences):
    return [len(sequence.drafts) for sequence in scheduler_with(*sequences).next_round()]


def test_drafts_are_cut_to_the_span_and_to_the_tokens_left():
    assert drafts_allowed(sequence_of(1, 20, drafts=9)) == [5]
    assert drafts_allowed(sequence_of(1, 4, drafts=9)) == [2]


def test_rows_that_one_sequence_does_not_need_are_shared_among_the_rest():
    assert drafts_allowed(*(sequence_of(1, 12, drafts) for drafts in (5, 1, 5))) == [3, 1, 3]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.randoms(use_true_random=True))
def test_every_sequence_ends_and_no_page_or_slot_is_shared_or_lost(random):
    def length(sequence):  # short, at most a chunk, or long
        return bisect_left([1, 8], len(sequence.tokens) - 1 - sequence.cached)

    scheduler = Scheduler(LIMITS, NO_HOST)
    for step in range(1000):
        if step < 40 and random.random() < 0.5:
            limit = random.randint(2, 40)
            scheduler.waiting.append(sequence_of(random.randrange(1, limit), limit))
        if (held := [*scheduler.waiting, *scheduler.running]) and random.random() < 0.15:
            scheduler.remove(random.choice(held))
        while queue := list(scheduler.waiting):
            passed = [s for s in scheduler.running if not s.decoding]
            if not (admitted := scheduler.admit()):
                break
            assert all(length(admitted) < length(s) for s in passed[:1])
            assert passed or admitted is queue[0] or length(admitted) == 0
            assert queue[0].times_passed <= 8
            assert scheduler.running[-1 - len(passed) :] == [admitted, *passed]
            assert list(scheduler.waiting) == [s for s in queue if s is not admitted]

        running = scheduler.running
        physical = [page.physical for sequence in running for page in sequence.pages]
        assert len(set(physical)) == len(physical) == LIMITS.pages - len(scheduler.pages.free_pages)
        assert len({s.slot for s in running} & set(range(LIMITS.slots))) == len(running)

        if chunk := scheduler.next_chunk():
            assert 0 < chunk[1] - chunk[0].cached <= LIMITS.chunk_tokens
            scheduler.prefilled(*chunk)
            scheduler.save_prefilled(chunk[0], lambda: True)
        chosen = scheduler.next_round()
        assert sum(1 + len(s.drafts) for s in chosen) <= LIMITS.round_rows
        for sequence in chosen:
            rows = 1 + len(sequence.drafts)
            assert rows <= LIMITS.span_rows
            assert len(sequence.tokens) + rows <= sequence.limit
            assert sequence.cached + rows <= len(sequence.pages) * LIMITS.page_tokens
            new = random.randint(1, rows)
            sequence.tokens += [0] * new
            sequence.cached += new
            sequence.drafts = [1] * random.randrange(9)
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence)
        if step >= 40 and not held:
            break

    assert not scheduler.waiting and not scheduler.running
    scheduler.waiting += [sequence_of(1, limit) for limit in (32, 4, 4)]
    assert len(list(iter(scheduler.admit, None))) == LIMITS.slots
