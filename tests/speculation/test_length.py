from statistics import mean

import pytest

from shoal.core import DraftBlock, NoDrafts
from shoal.speculation.costs import CostModel, RoundCost
from tests.speculation.simulation import (
    BLOCK,
    DEVICES,
    auto,
    best_fixed_ms,
    dense_on_cpu,
    dense_on_gpu,
    distinct,
    laguna_on_gpu,
    simulate,
    steady,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
def test_the_chosen_length_is_within_5_percent_of_the_best_fixed_one(device, acceptance):
    count = round(2500 / (1 - acceptance))  # enough rounds for luck to even out
    run = simulate(auto(lookup=False), distinct(count), steady(acceptance), device)
    assert run.ms / count <= 1.05 * best_fixed_ms(acceptance, device)
    assert set(run.wanted) <= {0, 7, BLOCK}


def test_a_batch_drafts_less_where_rows_cost():
    alone, batched = (
        simulate(auto(), distinct(5000), steady(0.7), sequences=count) for count in (1, 8)
    )
    assert mean(batched.drafted) < mean(alone.drafted) - 1
    assert batched.ms / 5000 <= 1.05 * best_fixed_ms(0.7, laguna_on_gpu, sequences=8)


def test_confidence_that_means_something_beats_every_fixed_length():
    def honest(rng, position):
        chance = rng.choice([0.05, 0.97, 0.97])
        return chance, chance

    run = simulate(auto(), distinct(5000), honest)
    assert run.ms / 5000 < 0.93 * best_fixed_ms((0.05 + 2 * 0.97) / 3, laguna_on_gpu)


@pytest.mark.parametrize("confidence", [0.001, 0.5, 0.999])
def test_a_useless_drafter_costs_under_5_percent_of_a_first_short_reply(confidence):
    run = simulate(auto(), distinct(257), steady(0, confidence), logprob=-5, greedy=False)
    assert run.ms < 1.05 * 256 * laguna_on_gpu(1, 0)


@pytest.mark.parametrize("confidence", [None, 0.9])
def test_drafting_stops_while_it_loses_and_comes_back_when_the_text_gets_easy(confidence):
    def drafter(rng, position):
        return steady(0.03 if 500 < position < 2500 else 0.85, confidence)(rng, position)

    hard, whole = (simulate(auto(), distinct(count), drafter) for count in (2500, 5500))
    assert sum(map(bool, hard.wanted[-1000:])) < 40
    assert whole.ms - hard.ms < 1.15 * 3000 * best_fixed_ms(0.85, laguna_on_gpu)


def test_retries_of_an_expensive_drafter_come_to_take_under_1_percent_of_the_time():
    def device(rows, block):
        return dense_on_cpu(rows, 0) + 25 * bool(block)

    run = simulate(auto(lookup=False), distinct(3000), steady(0.2), device)
    later = run.wanted[1000:]  # before these, a pairing in doubt is retried more often
    assert 0 < 25 * sum(map(bool, later)) < 0.01 * len(later) * device(1, 0)


def test_a_batch_retries_a_useless_drafter_together():
    speculator, joined, passes = auto(lookup=False), [], 0
    for step in range(1200):
        if step < 72 and step % 9 == 0:
            joined.append((speculator.proposer([0]), [0]))
        wanted = max(proposer.wanted for proposer, _ in joined)
        passes += step >= 560 and wanted > 0
        for proposer, tokens in joined:
            tokens.append(step)
            speculator.check_pairing(proposer, step, -5, greedy=False)
            proposer.propose(tokens, DraftBlock([-1] * wanted, [-5.0] * wanted), 0, 0)
    assert 9 <= passes <= 20  # each of the eight alone would retry 10 times


def test_a_short_block_is_asked_for_where_a_long_one_is_never_used():
    short = simulate(auto(), distinct(3000), steady(0.75, 0.75), dense_on_cpu)
    long = simulate(auto(), distinct(3000), steady(0.75, 0.75), dense_on_gpu)
    assert short.wanted.count(7) > short.wanted.count(BLOCK)
    assert long.wanted.count(7) == 0


def test_a_caller_that_often_stalls_does_not_bend_the_choice():
    run = simulate(auto(), distinct(8000), steady(0.7), stalls=0.3)
    assert run.ms / 8000 <= 1.05 * best_fixed_ms(0.7, laguna_on_gpu)


@pytest.mark.parametrize(("fixed", "expected"), [(3, 3), (15, 15), (40, 15)])
def test_a_fixed_number_is_verified_however_badly_it_does(fixed, expected):
    run = simulate(auto(fixed=fixed), distinct(300), steady(0))
    assert set(run.wanted) == set(run.drafted[1:-BLOCK]) == {expected}


@pytest.mark.parametrize("settings", [{"fixed": 0}, {"block": 0, "lookup": False}])
def test_no_source_or_no_drafts_is_plain_decoding(settings):
    assert isinstance(auto(**settings).proposer([1, 2]), NoDrafts)


def time_rounds(costs, seconds_by_rows, *, context=100, sequences=1, times=4):
    for rows, seconds in seconds_by_rows.items():
        for _ in range(times):
            costs.observe(RoundCost(sequences, rows * sequences, 0, context, seconds))


def test_costs_between_timed_lengths_are_interpolated_and_a_capture_is_ignored():
    costs = CostModel()
    time_rounds(costs, {1: 0.052, 16: 0.055}, times=1)
    time_rounds(costs, {1: 0.002, 16: 0.005})
    assert [costs.verifying[n] for n in (0, 5, 15)] == pytest.approx([0.002, 0.003, 0.005])


@pytest.mark.parametrize("elsewhere", [{"context": 200_000}, {"sequences": 4}])
def test_each_context_and_batch_has_its_own_costs(elsewhere):
    costs = CostModel()
    time_rounds(costs, {1: 0.002, 8: 0.003})
    time_rounds(costs, {1: 0.010, 8: 0.040}, **elsewhere)
    assert costs.verifying[7] == pytest.approx(0.040)
    time_rounds(costs, {1: 0.002}, times=1)
    assert costs.verifying[7] == pytest.approx(0.003)


def test_rows_far_beyond_those_timed_are_not_taken_to_be_free():
    costs = CostModel()
    time_rounds(costs, {1: 0.002, 4: 0.002})
    assert costs.verifying[7] == pytest.approx(0.002)
    assert costs.verifying[31] > 0.006


def test_a_length_timed_during_a_busy_spell_is_tried_again_later():
    costs = CostModel()
    time_rounds(costs, {1: 0.002, 8: 0.1})
    assert costs.verifying[7] == pytest.approx(0.1)
    time_rounds(costs, {1: 0.002}, times=600)
    assert costs.verifying[7] < 0.004


@pytest.mark.parametrize("row_ms", [0.5, 3, 15])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.8])
def test_missed_experts_shorten_drafts_though_they_come_in_bursts(row_ms, acceptance):
    def bursts(rng, rows):
        return sum(4 * row_ms * (rng.random() < 0.25) for _ in range(rows))

    def on_average(rows, block):
        return laguna_on_gpu(rows, block) + rows * row_ms

    run = simulate(auto(lookup=False), distinct(9000), steady(acceptance), fetch_ms=bursts)
    assert run.ms / 9000 <= 1.05 * best_fixed_ms(acceptance, on_average)
