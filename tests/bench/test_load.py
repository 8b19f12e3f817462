"""The figures of `shoal bench load`, against a fake runner whose passes take known times."""

from types import SimpleNamespace

import pytest

from shoal.bench import load, timing
from shoal.cli import main
from shoal.kernels.backend import TorchBackend
from tests.builders.folders import write_drafter, write_laguna
from tests.reuse.fake_runner import fake_engine


def shoal_bench(*args):
    with pytest.raises(SystemExit) as ended:
        main(["bench", *map(str, args)])
    return ended.value.code


@pytest.fixture
def simulated(monkeypatch):
    """A round takes 2 ms and 1 ms a sequence. A prefill takes 1 ms a token."""
    engine, clock = (
        fake_engine(physical_pages=128, host_blocks=400, context=4096),
        SimpleNamespace(s=0),
    )
    runner, one_round, run = engine.runner, engine.runner._round, engine.runner._run

    def timed_round(spans, shape, behind=()):
        began = clock.s
        results = one_round(spans, shape, behind)
        clock.s = began + 1e-3 * (2 + len(spans))
        return results

    def timed_pass(span, *args, **keywords):
        clock.s += 1e-3 * len(span.tokens)
        return run(span, *args, **keywords)

    runner._round, runner._run, runner.device = (
        timed_round,
        timed_pass,
        SimpleNamespace(type=""),
    )
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.s))
    return load.measure(engine, [1, 2, 4], 2000, 200, 7, lambda *_: None), runner


def test_speeds_are_those_of_the_rounds_that_had_every_request(simulated):
    report, _ = simulated
    for requests, short, level in zip((1, 2, 4), report["short"], report["long"], strict=True):
        assert (level["requests"], level["prompt_tokens"]) == (requests, 2000 // requests)
        for speed in (short["plain"], level["plain"], level["drafted"]):
            assert speed["step_ms"] == pytest.approx(2 + requests)
        assert level["plain"]["total_tokens_s"] == pytest.approx(1e3 * requests / (2 + requests))
        drafted = level["drafted"]
        assert drafted["tokens_a_round"] == pytest.approx(3.88, abs=0.8)  # as published for XS
        assert drafted["each_tokens_s"] * requests == pytest.approx(drafted["total_tokens_s"])


def test_the_longest_pause_is_a_chunk_and_a_round_and_the_long_text_is_read_once(simulated):
    report, runner = simulated
    pause = report["pause"]
    assert pause["longest_s"] == pytest.approx(0.128 + 0.005)
    assert pause["streams_outlasted_it"] and pause["first_token_s"] > pause["prompt_tokens"] / 1e3
    assert runner.prefilled.count((1024, 1152)) == 1 + 2  # the checked prompt is cold both times


def test_a_levels_prompts_are_not_crowded_out_of_a_small_cache_by_the_last_levels():
    engine = fake_engine(physical_pages=64, host_blocks=60, context=4096)
    engine.runner.device = SimpleNamespace(type="")
    report = load.measure(engine, [1, 4], 3600, 60, 7, lambda *_: None)
    assert report["long"][-1]["plain"]["rounds"] > 60 - 3 * 4  # they start a few steps apart


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = write_laguna(folder / "target", layers=2, width=64, expert_width=32, dense_width=32)
    drafter = write_drafter(folder / "drafter", target, layers=1)
    model = f"load --device cpu --context 256 -m {target} --draft {drafter} --draft-tokens 1"
    return f"{model} --requests 2 --reply-tokens 12".split()


def test_a_report_is_shown_and_can_be_drawn_from_its_file(flags, tmp_path, capsys):
    assert shoal_bench(*flags, "--json", tmp_path / "load.json") == 0
    assert "a prompt of 232 tokens: identical" in capsys.readouterr().out
    assert shoal_bench("chart", tmp_path / "load.json", "--charts", tmp_path / "load.svg") == 0
    assert "2 × 116" in (tmp_path / "load.svg").read_text()


def test_an_engine_whose_batches_change_replies_fails_the_run(flags, monkeypatch, capsys):
    sample = TorchBackend.sample

    def swayed_by_the_batch(logits, batch, state):
        return sample(logits.roll(batch.rows - 1, 1), batch, state)

    monkeypatch.setattr(TorchBackend, "sample", staticmethod(swayed_by_the_batch))
    assert shoal_bench(*flags) == 1
    assert capsys.readouterr().out.count("DIFFERENT") == 3


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (["--requests", "1,0"], "Give numbers from 1 to 64"),
        (["--tokens", "1k"], "Change --tokens"),
        (["--charts", "load.txt"], "Name a file that ends in"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_the_remedy(flags, capsys, wrong, complaint):
    assert shoal_bench(*flags, *wrong) == 1
    assert complaint in capsys.readouterr().err
