"""Admission, chunks and rows, without a tensor."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.core import NoDrafts, Request
from shoal.engine.scheduler import Limits, Scheduler, SequenceState

LIMITS = Limits(slots=3, pages=10, page_tokens=4, chunk_tokens=8, span_rows=6, round_rows=10)
NO_HOST = SimpleNamespace(host_blocks=0, map_pages=lambda *_: None)


def sequence_of(prompt_tokens, limit, drafts=0):
    tokens = [0] * prompt_tokens
    return SequenceState(
        Request(tokens, None), None, NoDrafts(), tokens, limit, drafts=[1] * drafts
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


def test_a_sequence_that_waits_for_pages_is_not_overtaken():
    first, large, small = sequence_of(1, 5), sequence_of(1, 33), sequence_of(1, 2)
    scheduler = scheduler_with(first, large, small)
    assert scheduler.running == [first]
    scheduler.remove(first)
    assert [scheduler.admit(), scheduler.admit(), scheduler.admit()] == [large, small, None]


def test_chunks_end_on_the_grid_and_leave_the_last_token_to_the_first_round():
    sequence, ends = sequence_of(20, 24), []
    scheduler, sequence.cached = scheduler_with(sequence), 3
    while chunk := scheduler.next_chunk():
        assert scheduler.next_round() == []
        sequence.cached = chunk[1]
        ends.append(chunk[1])
    assert ends == [8, 16, 19]
    assert scheduler.next_round() == [sequence]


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
    scheduler, arrived, admitted = Scheduler(LIMITS, NO_HOST), [], []
    for step in range(1000):
        if step < 40 and random.random() < 0.5:
            limit = random.randint(2, 40)
            arrived.append(sequence_of(random.randrange(1, limit), limit))
            scheduler.waiting.append(arrived[-1])
        if (held := [*scheduler.waiting, *scheduler.running]) and random.random() < 0.15:
            scheduler.remove(random.choice(held))
        admitted += iter(scheduler.admit, None)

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
    assert admitted == [sequence for sequence in arrived if sequence in admitted]
    scheduler.waiting += [sequence_of(1, limit) for limit in (32, 4, 4)]
    assert len(list(iter(scheduler.admit, None))) == LIMITS.slots
