import json
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from shoal.bench import recall
from shoal.bench.haystacks import KINDS, MID_PROMPT, Haystacks
from shoal.bench.recall import distributions, likeliest, predictions
from shoal.cli import main
from shoal.engine import startup
from shoal.engine.executor import Executor
from shoal.kv.config import EXACT_TOKENS
from shoal.models.opening import open_model
from shoal.text.tokenizer import Tokenizer
from tests.builders.folders import write_llama
from tests.builders.reference import reference_logprobs
from tests.engine.support import random_tokens, started


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), layers=1)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(open_model(model).text)


@pytest.fixture(scope="module")
def haystacks(tokenizer):
    return Haystacks(tokenizer)


def shoal(*words):
    with pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    return ended.value.code


def bench(model, *flags):
    small = "--device cpu --context 1k --lengths 512 --kinds one --depths 1 --trials 1 --passages 1"
    return shoal("bench", "recall", "-m", model, *small.split(), *flags)


def test_a_forced_reply_goes_through_rounds_and_matches_transformers(model, device, monkeypatch):
    prompt, reply = random_tokens(50), [31, 63, *random_tokens(38, seed=1)]  # a mask's sign bit
    expected = reference_logprobs(model, prompt + reply)[49:-1]
    prefilled, prefill = [], Executor.prefill

    def noting(self, chunk):
        prefilled.extend(chunk.span.tokens)
        return prefill(self, chunk)

    with started(model, device) as engine:
        monkeypatch.setattr(Executor, "prefill", noting)
        logprobs, chosen = distributions(engine, prompt, reply), likeliest(engine, prompt, reply)
    assert prefilled == prompt[:-1] * 2
    torch.testing.assert_close(logprobs, expected, rtol=0, atol=1e-3 if device == "cpu" else 0.15)
    assert chosen == logprobs.argmax(1).tolist()


@pytest.mark.parametrize(("kind", "planted"), list(zip(KINDS, (1, 2, 6), strict=True)))
def test_a_needle_task_fills_its_length_and_has_each_fact_at_its_depth(
    haystacks, tokenizer, kind, planted
):
    needles = list(haystacks.needles(kind, 4096, [0.25, 0.75], seed=0))
    assert needles == list(Haystacks(tokenizer).needles(kind, 4096, [0.25, 0.75], seed=0))
    assert sorted(each.fact.depth for needle in needles for each in needle.questions) == [
        0.25,
        0.75,
    ]
    for needle in needles:
        text = tokenizer.decode(needle.prompt)
        assert max(len(needle.prompt + each.reply) for each in needle.questions) == 4096
        assert text.count("The secret code for") == planted
        for fact, reply, digits in needle.questions:
            assert text.count(f"{fact.name} is") == 1
            before = tokenizer.encode(text[: text.index(fact.sentence)])
            assert len(before) / 4096 == pytest.approx(fact.depth, abs=0.06)
            assert tokenizer.decode(reply[i] for i in digits) == str(fact.code)


def test_a_fact_is_found_only_with_every_digit_whatever_the_other_words(haystacks, monkeypatch):
    tasks = recall.make_tasks(haystacks, 1024, ["several"], [0.25, 0.75], trials=1, passages=0)
    first, second = tasks.needles[0].questions

    def one_digit_wrong(engine, prompt, reply):
        right = first.digits[:-1] if reply == first.reply else second.digits
        return [token if i in right else 0 for i, token in enumerate(reply)]

    monkeypatch.setattr(recall, "forget_prefixes", Mock())
    monkeypatch.setattr(recall, "likeliest", one_digit_wrong)
    assert recall.evaluate(None, tasks).found == [False, True]


@pytest.mark.parametrize("length", [4096, 32768])
def test_mid_prompt_answers_lie_far_from_their_facts_and_before_the_exact_end(
    haystacks, tokenizer, length
):
    prompt, answers, kl_positions = haystacks.mid_prompt(length, seed=0)
    text = tokenizer.decode(prompt)
    assert len(prompt) == length and prompt != haystacks.mid_prompt(length, seed=1).prompt
    assert text.count("The secret code for") == 2 * len(answers) >= 12
    for fact, digits in answers:
        assert text.count(f"{fact.name} is") == text.count(fact.sentence) == 2
        assert tokenizer.decode(prompt[i] for i in digits) == str(fact.code)
        assert tokenizer.decode(prompt[: digits[0]]).count(fact.sentence) == 1
        assert fact.sentence not in tokenizer.decode(prompt[digits[0] - length // 8 : digits[0]])
        assert digits[-1] < length - EXACT_TOKENS - 64
        assert not set(digits) & set(kl_positions)
    assert len(kl_positions) == 192 and kl_positions[-1] < length - EXACT_TOKENS - 64


def test_predictions_across_chunks_match_transformers(model):
    prompt, positions = random_tokens(700), [1, 128, 129, 512, 513, 699]
    prompt[-1] = reference_logprobs(model, prompt)[-2].argmax().item()
    expected = reference_logprobs(model, prompt)[:-1]
    with started(model, "cpu", context=1024) as engine:
        predicted, logprobs = predictions(engine, prompt, positions)
    torch.testing.assert_close(logprobs, expected[[i - 1 for i in positions]], rtol=0, atol=1e-3)
    assert predicted == [False, *(expected.argmax(1) == torch.tensor(prompt[1:])).tolist()]


def test_mid_prompt_facts_need_every_digit_and_are_counted_apart(haystacks, monkeypatch):
    tasks = recall.make_tasks(haystacks, 4096, [MID_PROMPT], [0.5], trials=1, passages=0)
    first, second, *rest = tasks.mid_prompts[0].answers

    def results(right):
        outcome = [i in right for i in range(4096)], torch.zeros(1, 1)
        monkeypatch.setattr(recall, "predictions", Mock(return_value=outcome))
        return recall.evaluate(None, tasks)

    exact = results(first.digits + second.digits)
    row = recall.score(tasks, results(first.digits[1:] + second.digits), exact)
    middle = recall.totals([row, row])["mid_prompt"]
    assert (middle["asked"], middle["found"], middle["kept_share"]) == (2 * (2 + len(rest)), 2, 0.5)
    assert row["asked"] == 0


def test_the_mid_prompt_test_sees_a_fast_prefill(model, tmp_path, capsys):
    saved, drawn = tmp_path / "recall.json", tmp_path / "recall.svg"
    flags = "--context 4k --lengths 4k --kinds mid-prompt --passages 0 --kv-bits 16"
    compare = [
        "--compare",
        "--attend recent:1/8",
        "--compare",
        "--attend recent:1/8 --prefill fast",
    ]
    assert bench(model, *flags.split(), *compare, "--json", saved) == 0
    _, whole, fast = (run["mid_prompt"] for run in json.loads(saved.read_text())["runs"])
    assert whole["kl"] < 1e-6 and fast["kl"] > 1e-4
    shown = capsys.readouterr().out
    assert f"{fast['kl']:.4f}" in shown and "in the reply" not in shown
    assert shoal("bench", "chart", saved, "--charts", drawn) == 0
    assert "mid-prompt: depth" in drawn.read_text()


def test_each_haystack_is_read_cold_once_for_all_its_facts(model, haystacks):
    [needle] = haystacks.needles("several", 256, [0.25, 0.75], seed=0)
    with started(model, "cpu") as engine:
        engine.submit = submit = Mock(wraps=engine.submit)
        recall.evaluate(engine, recall.RecallTasks(256, [needle, needle], []))
    hits = [call.args[0].stats.cached_tokens > 0 for call in submit.call_args_list]
    assert hits == [False, True, False, True]


def test_scores_are_kl_from_exact_attention_and_the_share_of_its_facts(haystacks):
    tasks = recall.make_tasks(haystacks, 1024, ["one"], [0.1, 0.3, 0.5, 0.7], trials=1, passages=0)
    p, q = torch.tensor([[[0.9, 0.1], [0.2, 0.8]], [[0.6, 0.4], [0.7, 0.3]]])
    exact = recall.RecallResults([True, True, False, False], [p.log()])
    row = recall.score(tasks, recall.RecallResults([True, False, True, True], [q.log()]), exact)
    assert (row["found"], row["kept"], row["kept_share"], row["top1"]) == (3, 1, 0.5, 0.5)
    assert row["kl"] == pytest.approx(kl_divergence(Categorical(p), Categorical(q)).mean().item())


def test_each_setting_is_loaded_alone_and_compared_with_one_reference(model, tmp_path, monkeypatch):
    import_module(
        "shoal.distributed.leader"
    )  # or it would import the fake `start_engine`, and keep it
    engines, loads, start = [], [], startup.start_engine

    def start_engine(checkpoint, settings, progress):
        assert not any(hasattr(engine, "runner") for engine in engines), "one is still loaded"
        loads.append((settings.kv_bits, settings.attend))
        engines.append(start(checkpoint, settings, progress))
        if settings.attend.startswith("recent"):  # a known change, whatever the kernels do
            target = engines[-1].runner.target
            target.__class__ = Flat
        return engines[-1]

    class Flat(startup.Target):
        def logits(self, states):
            return 0 * super().logits(states)

    monkeypatch.setattr(startup, "start_engine", start_engine)
    saved, drawn = tmp_path / "recall.json", tmp_path / "recall.svg"
    compare = ["--compare", "--attend recent:1/2", "--compare", "--attend=all"]
    assert bench(model, "--lengths", "512,640", "--kv-bits", 16, *compare, "--json", saved) == 0
    assert loads == [("16", "all"), ("16", "recent:256"), ("16", "recent:320"), ("16", "all")]
    _, flat, same = json.loads(saved.read_text())["runs"]
    assert flat["kl"] > 0.01 and same["kl"] < 1e-6 and same["top1"] > 0.99
    assert shoal("bench", "chart", saved, "--charts", drawn) == 0
    assert "attend recent:1/2" in drawn.read_text()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--compare", "--vram 1GiB"], "Give any of --kv-bits"),
        (["--compare", "--kv-bits"], "each with its value"),
        (["--compare", "--kv-bits 5"], "Use auto, 16, 8 or 4"),
        (["--compare", "--attend 1/8"], "at 512 tokens, --attend is '64'"),
        (["--compare", "--attend 1/0"], "--attend is '1/0'"),
        (["--kinds", "one,two"], "Use any of one,several,distractors"),
        (["--kinds", "mid-prompt"], "need 4,096 tokens, and one of --lengths is 512"),
        (["--depths", "11"], "at most 10"),
        (["--kinds", "distractors", "--depths", "10"], "leaves no haystack"),
        (["--lengths", "2k"], "Raise --context"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_loaded(
    model, monkeypatch, capsys, flags, complaint
):
    monkeypatch.delattr(startup, "start_engine")
    assert bench(model, *flags) == 1
    assert complaint in capsys.readouterr().err
