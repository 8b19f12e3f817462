import json
from types import SimpleNamespace

import pytest

from shoal.bench import callers, speed
from shoal.cli import main
from shoal.engine.runner import Runner
from shoal.kernels.backend import TorchBackend
from tests.builders.folders import write_drafter, write_laguna


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_REPLY_TOKENS", 24)
    target = write_laguna(tmp_path / "target", layers=2, width=64, expert_width=32, dense_width=32)
    drafter = write_drafter(tmp_path / "drafter", target, layers=1)
    flags = f"--device cpu --context 256 --repeats 1 --json -m {target} --draft {drafter}"

    def run(more=""):
        with pytest.raises(SystemExit) as ended:
            main(["bench", *flags.split(), *more.split()])
        report, errors = capsys.readouterr()
        return ended.value.code, json.loads(report) if report else errors

    return run


def test_each_round_is_reported_with_the_experts_it_read(bench):
    code, report = bench()
    figures = {figure["name"]: figure for figure in report["figures"]}
    plain, verify, whole = (
        figures[name]
        for name in ("Plain step, greedy", "Verify only, 8 rows", "Whole round, 8 rows")
    )
    assert code == 0 and list(report["same_with_drafts"].values()) == [True, True]
    assert plain["experts"] == 2 < whole["experts"] <= 8
    assert plain["floor_ms"] < verify["floor_ms"] < whole["floor_ms"]


@pytest.fixture
def simulated(monkeypatch):
    """A chunk takes 50 ms. A round takes 2 ms, 1 ms a row, and 0.5 ms more if it drafts."""
    clock, whole_round, prefill = SimpleNamespace(ms=0), Runner.round, Runner.prefill

    def timed_round(runner, shape, *args):
        clock.ms += 2 + shape.rows + 0.5 * bool(shape.block)
        return whole_round(runner, shape, *args)

    def timed_chunk(*args, **keywords):
        clock.ms += 50
        return prefill(*args, **keywords)

    monkeypatch.setattr(Runner, "round", timed_round)
    monkeypatch.setattr(Runner, "prefill", timed_chunk)
    monkeypatch.setattr(callers, "time", SimpleNamespace(perf_counter=lambda: clock.ms / 1e3))
    sizes = {"SHORT_CONTEXT": 4, "_SHORT_REPLY": 17, "_MORE_STEPS": 4, "_MORE_ROUNDS": 4}
    for name, tokens in (sizes | {"_FIRST_PROMPT": 80, "_FIRST_REPLY": 10}).items():
        monkeypatch.setattr(callers, name, tokens)


def test_a_round_through_llm_is_timed_without_the_prompt_or_the_last_short_rounds(bench, simulated):
    _, report = bench("--only llm --max-concurrent 3")
    assert {figure["name"]: figure["ms"] for figure in report["figures"]} == pytest.approx(
        {
            "Through LLM: plain step": 3,
            "Through LLM: 3 requests": 5,
            "Through LLM: round of 8 rows, own drafts": 10.5,
            "Through LLM: round of 16 rows, own drafts": 18.5,
        }
    )
    assert all(2 <= figure["experts"] <= 8 for figure in report["figures"][2:])


def test_the_first_reply_is_set_against_a_cold_one_without_drafts(bench, simulated):
    _, report = bench("--only first --draft-tokens 1")
    first, plain = (figure["ms"] for figure in report["figures"])
    assert plain == pytest.approx(50 + 10 * 3)
    assert first == pytest.approx(
        plain + 8 * 1 + 10 * 0.5
    )  # the first and last rounds have one row
    assert report["first_reply_ratio"] == first / plain


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--only speed", "Use any of first,"),
        ("--sms 80", "one GPU"),
        ("--sms 8 --peer x", "Drop it"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, flags, complaint):
    code, errors = bench(flags)
    assert code == 1 and complaint in errors


def test_an_engine_whose_drafts_change_the_reply_fails_the_run(bench, monkeypatch):
    sample = TorchBackend.sample

    def swayed_by_the_batch(logits, batch, state):
        return sample(logits.roll(batch.rows - 1, 1), batch, state)

    monkeypatch.setattr(TorchBackend, "sample", staticmethod(swayed_by_the_batch))
    code, report = bench("--only check")
    assert code == 1 and list(report["same_with_drafts"].values()) == [False, False]


def test_drafting_is_timed_on_equal_rounds_with_no_prefill_between_them(bench, monkeypatch):
    runs, timed_run = [], speed.timed_run
    monkeypatch.setattr(speed, "DRAFT_CONTEXTS", (200,))
    monkeypatch.setattr(speed, "timed_run", lambda *a: runs.append(timed_run(*a)) or runs[-1])
    _, report = bench("--only drafting")
    assert report["figures"][-1]["name"] == "Draft at 200 tokens"
    long = [run for run in runs if len(run.request.prompt) == 200]
    assert [run.request.stats.cached_tokens for run in long] == [0, 192, 192, 192]
    whole, verify = ([rows for rows, _ in run.rounds] for run in long[2:])
    assert whole == verify and whole


@pytest.mark.parametrize("flags", ["-m other", "--draft none", "--repeats 3", "--json"])
def test_a_flag_before_a_subcommand_is_refused_and_not_dropped(flags, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["bench", *flags.split(), "context"])
    assert ended.value.code == 2 and "must follow the subcommand" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    ["--only check", "context --lengths 200 --tokens 32", "profile --lengths 130"],
)
def test_random_prompts_stay_out_of_the_disk_cache(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_REPLY_TOKENS", 24)
    target = write_laguna(tmp_path / "target", layers=2, width=64, expert_width=32, dense_width=32)
    flags = f"--device cpu --context 512 -m {target} --cache-dir {tmp_path / 'kv'}"
    with pytest.raises(SystemExit) as ended:
        main(["bench", *command.split(), *flags.split()])
    assert ended.value.code == 0 and "--cache-dir is left alone" in capsys.readouterr().err
    assert not (tmp_path / "kv").exists()


def test_drafting_is_not_timed_on_replies_whose_rounds_do_not_pair(bench, monkeypatch):
    timed_run = speed.timed_run

    def with_a_round_more(engine, request):
        run = timed_run(engine, request)
        if request.reuse and request.proposer.uses_drafter:
            run.rounds.append((16, 1.0))
        return run

    monkeypatch.setattr(speed, "DRAFT_CONTEXTS", (200,))
    monkeypatch.setattr(speed, "timed_run", with_a_round_more)
    code, errors = bench("--only drafting")
    assert code == 1 and "Raise --cache-ram" in errors
