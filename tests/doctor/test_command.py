"""`shoal doctor` on machines that lack something, and on models that are broken."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from shoal import LLM
from shoal.cli import main
from shoal.config import Settings
from shoal.doctor import checkup, drive, machine, report, texts
from shoal.doctor import model as model_checks
from shoal.engine import device
from shoal.kernels.backend import TorchBackend
from shoal.models.opening import open_model
from shoal.progress import silent
from tests.builders.folders import write_drafter, write_laguna
from tests.shared_data import hub_model, shared_path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture
def doctor(capsys, monkeypatch):
    """On a machine with no card."""
    monkeypatch.setattr(device, "why_no_gpu", lambda: "No NVIDIA GPU was found.")
    monkeypatch.setattr(machine, "driver_version", lambda: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(model_checks._REPLY_TOKENS, "cpu", 24)

    def run(*args, code):
        with pytest.raises(SystemExit) as stopped:
            main(["doctor", *map(str, args)])
        out = capsys.readouterr().out
        assert stopped.value.code == code, out
        return {c["name"]: c for c in json.loads(out)["checks"]} if "--json" in args else out

    return run


def statuses(checks, *names):
    return [checks[name]["status"] for name in names]


def test_a_bare_machine_passes_and_no_model_is_opened(doctor, monkeypatch):
    monkeypatch.setattr(LLM, "__init__", lambda *_, **__: pytest.fail("a model was opened"))
    checks = doctor("--json", code=0)
    assert statuses(checks, "GPU", "toolchain", "kernels", "model") == ["skipped"] * 4
    assert checks["RAM"]["free_bytes"] > 0
    assert doctor(code=0).endswith("No check failed.\n")


def test_the_links_are_named_only_for_several_gpus(doctor):
    assert "links" not in doctor("--json", code=0)
    assert statuses(doctor("--gpus", 2, "--json", code=0), "links") == ["skipped"]


def test_a_card_that_cannot_be_used_fails_unless_the_cpu_is_asked_for(doctor, monkeypatch):
    monkeypatch.setattr(machine, "driver_version", lambda: "470.1")
    out = doctor(code=1)
    assert "NVIDIA 470.1" in out and "No NVIDIA GPU was found" in out
    assert out.endswith("Failed: GPU, toolchain.\n")
    doctor("--device", "cpu", code=0)


def test_the_kernels_are_checked_on_each_card_of_a_split(monkeypatch):
    current, checked = [0], []

    @contextmanager
    def make_current(card):
        current.append(card.index)
        yield
        current.pop()

    monkeypatch.setattr(device, "why_no_gpu", lambda: None)
    monkeypatch.setattr(device, "choose_device", lambda _: torch.device("cuda", current[-1]))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", make_current)
    monkeypatch.setattr(drive, "compare_kernels", lambda on, _: checked.append(on.index))
    monkeypatch.setattr(checkup, "compared", lambda name, compare, whole: compare() or name)
    names = list(checkup._kernels(Settings(gpus=4), silent))
    assert checked == [0, 1, 2] and names == ["kernels", "kernels, GPU 2", "kernels, GPU 3"]


def test_the_report_holds_no_name_home_or_token(doctor, monkeypatch):
    for name, value in {"HOME": "/srv/ada", "LOGNAME": "ada", "HF_TOKEN": "s3cret-value"}.items():
        monkeypatch.setenv(name, value)
    for form in ([], ["--json"]):
        out = str(doctor("-m", "/srv/ada/ada_models/s3cret-value/x.gguf", *form, code=1))
        assert '"~/<user>_models/<secret>/x.gguf" does not exist' in out
        assert "ada" not in out and "s3cret" not in out
    text = f"/mnt/c/Users/Bob/m https://bob:pw@hub.test/f?sig=1 hf_{'a' * 34} Canada"
    expected = "/mnt/c/Users/<user>/m https://<secret>@hub.test/f?<secret> <secret> Canada"
    assert report.redacted(text) == expected


def test_a_crash_is_one_line_of_the_report(doctor, monkeypatch):
    monkeypatch.setattr(device, "free_bytes", lambda _: 1 / 0)
    checks = doctor("--json", code=1)
    assert checks["machine"]["found"].startswith("ZeroDivisionError") and "GPU" in checks


def test_random_weights_fail_perplexity_and_acceptance_but_keep_the_answer(doctor, model, tmp_path):
    drafter = write_drafter(tmp_path, model, layers=1)
    checks = doctor("-m", model, "--draft", drafter, "--context", "3k", "--json", code=1)
    assert statuses(checks, "perplexity", "acceptance", "same answer") == ["failed", "failed", "ok"]


def test_a_kernel_whose_result_depends_on_the_batch_breaks_the_promise(doctor, model, monkeypatch):
    def embed(table, tokens, right=TorchBackend.embed):
        return right(table, tokens) * (1.5 if 1 < len(tokens) <= 32 else 1)

    monkeypatch.setattr(TorchBackend, "embed", staticmethod(embed))
    checks = doctor("-m", model, "--context", "3k", "--json", code=1)
    assert statuses(checks, "acceptance", "same answer") == ["skipped", "failed"]


def test_a_context_too_short_for_the_text_is_named(doctor, model):
    assert "The model's checks need --context" in doctor("-m", model, "--context", 256, code=0)


def test_learned_weights_pass_until_their_rope_is_misread():
    with LLM(hub_model(), device="cpu", context=1024, draft="none") as smollm:
        assert next(model_checks.check_model(smollm)).status == "ok"
        for frequencies in smollm.engine.runner.target.stack._frequencies.values():
            frequencies.copy_(frequencies.flip(0))
        assert next(model_checks.check_model(smollm)).status == "failed"


def test_the_known_token_ids_are_those_of_the_published_tokenizer():
    vectors = json.loads(shared_path("laguna/data/vectors/token_ids.json").read_text("utf-8"))
    published = {vector["text"]: vector["ids"] for vector in vectors}
    assert {text: published[text] for text in texts.LAGUNA_IDS} == texts.LAGUNA_IDS


def test_a_tokenizer_passes_only_if_it_gives_and_reads_the_known_ids():
    def status(known_ids, ending=""):
        tokenizer = SimpleNamespace(
            encode=lambda text, **_: SimpleNamespace(ids=known_ids[text]),
            decode=lambda ids, **_: (
                next(t for t, i in texts.LAGUNA_IDS.items() if i == ids) + ending
            ),
        )
        return model_checks.check_token_ids(tokenizer).status

    assert status(texts.LAGUNA_IDS) == "ok"
    assert status(texts.LAGUNA_IDS | {"IT'S DON'T WE'RE": [1418, 76]}) == "failed"
    assert status(texts.LAGUNA_IDS, ending=" ") == "failed"


def test_a_laguna_with_another_tokenizer_fails(doctor, model, monkeypatch):
    monkeypatch.setattr(texts, "LAGUNA_VOCAB", open_model(model).spec.vocab)
    found = doctor("-m", model, "--context", 256, "--json", code=1)["tokenizer"]["found"]
    assert "'Hello, world!' should be [6352, 81, 3078, 70]" in found
