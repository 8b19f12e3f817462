"""`shoal plan` tells what start-up would do."""

import json
import re
import subprocess
import sys

import pytest
import torch

from shoal.cli import main
from shoal.config import Settings
from shoal.engine import device as machine
from shoal.engine import startup
from shoal.kv import pinned
from shoal.models.opening import open_model
from tests.builders.folders import write_drafter, write_laguna
from tests.builders.ggufs import write_gguf
from tests.checkpoint.mock_hub import serving

GIB = 2**30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("model"), layers=2, shards=2)


@pytest.fixture(scope="module")
def drafter(tmp_path_factory, model):
    return write_drafter(tmp_path_factory.mktemp("drafter"), model)


@pytest.fixture
def shoal_plan(model, capsys, monkeypatch):
    """On a machine with 8 GiB of free RAM and no GPU."""
    monkeypatch.setattr(machine, "free_bytes", lambda _: 8 * GIB)
    monkeypatch.setattr(machine, "total_gpu_bytes", lambda: None)
    monkeypatch.setattr(machine, "pinnable_bytes", lambda: None)

    def run(*args, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["plan", "-m", str(model), *map(str, args)])
        out, err = capsys.readouterr()
        assert stopped.value.code == code, err
        return json.loads(out) if "--json" in args else out, err

    return run


class PlannedError(Exception):
    """Stops start-up where it would begin to load."""


def plan_of_start_up(monkeypatch, settings, card):
    """On an empty card of that many bytes, or else on the CPU."""

    def load(checkpoint, drafter, plan, *_):
        raise PlannedError(plan)

    def free(device):
        return card - startup.CUDA_CONTEXT_BYTES if device.type == "cuda" else 8 * GIB

    stand_ins = {
        "choose_device": lambda _: torch.device("cuda" if card else "cpu"),
        "total_bytes": lambda _: card or 16 * GIB,
        "free_bytes": free,
        "pinnable_bytes": lambda: None,
        "cap_tensors": lambda *_: None,
        "backend_for": lambda _: None,
        "load": load,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(startup, name, stand_in)
    monkeypatch.setattr(pinned, "most_pinnable", lambda nbytes, _: nbytes)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    with pytest.raises(PlannedError) as caught:
        startup.start_engine(open_model(settings.model), settings)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        (24 * GIB, {"vram": "1.1GiB"}),
        (24 * GIB, {"vram": "2GiB", "kv_pool": "8k", "cache_ram": "1GiB", "prefill": "fast"}),
        (3 * GIB // 2, {}),
        (None, {"context": "4k", "draft_tokens": 0}),
    ],
)
def test_the_plan_is_the_one_that_start_up_makes(
    shoal_plan, model, drafter, monkeypatch, card, flags
):
    monkeypatch.setattr(machine, "total_gpu_bytes", lambda: card)
    args = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    report, _ = shoal_plan("--json", "--draft", drafter, *args)
    plan = plan_of_start_up(monkeypatch, Settings(model, drafter, **flags), card)
    assert (report["parts"], report["total_bytes"]) == (plan.parts, plan.nbytes)
    assert report["context"] == plan.capacity.context
    assert report["kv_bits"] == (plan.capacity.kv.bits if card else 32)
    assert report["approximations"] == plan.approximations
    assert report["host"]["paged_bytes"] == plan.paged_bytes
    assert report["host"]["prefix_cache_bytes"] == plan.capacity.host_bytes


def test_the_text_gives_the_choices_and_lines_that_add_up(shoal_plan, drafter):
    flags = ["--vram", "2GiB", "--kv-bits", 16, "--kv-pool", "8k", "--ram", "32GiB"]
    out, _ = shoal_plan(*flags, "--draft", drafter)
    choices, gpu, host = (re.sub(" +", " ", section) for section in out.split("\n\n"))
    for line in ("context 262,144 tokens", "KV 16 bits", "pool 8,192 tokens", ", as stored"):
        assert line in choices
    assert "all up to 32,768 tokens, then the best 8,192" in choices
    *parts, total, budget = map(float, re.findall(r"([\d.]+) GiB", gpu))
    assert (sum(parts), budget) == (pytest.approx(total, abs=0.005 * len(parts)), 2)
    # One full layer: 262,144 tokens of K and V, 2 heads of 128 channels in bfloat16.
    assert "paged out 0.25 GiB, pinned" in host
    assert "can be pinned 32.00 GiB" in host


def test_a_refusal_names_a_context_that_fits(shoal_plan):
    short, _ = shoal_plan("--json", "--vram", "8GiB", "--context", "8k")
    flags = ["--json", "--vram", f"{short['total_bytes'] // 2**20}MiB", "--kv-bits", 16]
    refusal, err = shoal_plan(*flags, "--context", "256k", code=1)
    assert refusal["fits"] is False and refusal["reason"] in err
    longest = int(re.search(r"use --context (\d+)", err)[1])
    assert shoal_plan(*flags, "--context", longest)[0]["context"] == longest


def test_the_limit_on_pinned_memory_is_kept(shoal_plan, monkeypatch):
    monkeypatch.setattr(machine, "pinnable_bytes", lambda: GIB // 8)
    _, err = shoal_plan("--vram", "2GiB", "--kv-bits", 16, "--kv-pool", "8k", code=1)
    assert "0.25 GiB of pinned RAM, and 0.12 GiB is available" in err


def test_without_a_card_it_plans_for_the_cpu_or_asks_for_a_size(shoal_plan):
    out, err = shoal_plan("--context", "4k")
    assert "on the CPU" in out and "--vram" in err
    assert "Give the card's size" in shoal_plan("--device", "cuda", code=1)[1]


def test_a_hub_model_is_planned_without_its_weights(shoal_plan, model, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        files = hub.publish("a/b", model)
        remote, _ = shoal_plan("--json", "--vram", "2GiB", "-m", "a/b")
    assert hub.downloads == ["config.json", "model.safetensors.index.json"]
    weights = sum(len(data) for name, data in files.items() if name.endswith(".safetensors"))
    assert 0.99 * weights < remote["download_bytes"] < weights
    local, _ = shoal_plan("--json", "--vram", "2GiB")
    assert local == remote | {"model": str(model), "download_bytes": 0}


def test_a_repository_of_several_quantisations_lists_each(shoal_plan, model, monkeypatch, tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", model).read_bytes()
    smaller = write_laguna(tmp_path / "smaller", layers=2, experts=4)
    files = {
        "a-F32.gguf": whole,
        "pruned/a-REAP.gguf": write_gguf(tmp_path / "pruned.gguf", smaller).read_bytes(),
        "a-broken.gguf": whole[:100],
    }
    with serving(monkeypatch, tmp_path) as hub:
        hub.publish("a/b", files, "old")
        flags = "--vram", "2GiB", "-m", "a/b@old"
        listed, (table, advice) = shoal_plan("--json", *flags)[0]["files"], shoal_plan(*flags)
        alone, _ = shoal_plan("--json", "--vram", "2GiB", "-m", "a/b:a-F32.gguf@old")
        _, refusal = shoal_plan("--vram", "0.1GiB", "-m", "a/b@old", code=1)
    assert hub.downloads == []
    assert [(each["file"], each["fits"]) for each in listed] == [
        ("a-F32.gguf", True), ("pruned/a-REAP.gguf", True), ("a-broken.gguf", False),
    ]  # fmt: skip
    assert listed[0] == alone | {"file": "a-F32.gguf", "file_bytes": alone["download_bytes"]}
    assert re.search(rf"a-F32.gguf +0.0 +{alone['context']:,} +16 +100%", table)
    assert "-m a/b:a-F32.gguf@old" in advice
    assert "None of these files fits. a/b:pruned/a-REAP.gguf@old" in refusal


def test_several_drafters_are_not_taken_for_quantisations_of_the_model(shoal_plan, tmp_path):
    for name in ("a-dflash.gguf", "b-dflash.gguf"):
        (tmp_path / name).touch()
    report, _ = shoal_plan("--json", "--draft", tmp_path, code=1)
    assert f"{tmp_path} holds several GGUF files" in report["reason"]


def test_a_drafter_that_cannot_be_had_is_left_out_as_at_start_up(shoal_plan, monkeypatch):
    monkeypatch.setattr("shoal.distributed.fitting.drafter_name", lambda *_: "/nowhere")
    assert shoal_plan("--json")[0]["drafter"] is None


def test_planning_for_a_card_needs_neither_triton_nor_a_gpu(model):
    code = (
        "import sys, torch; sys.modules['triton'] = None; torch.cuda.is_available = None; "
        "from shoal.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "plan", "-m", model, "--vram", "2GiB"]
    assert "fits the GPU" in subprocess.check_output(command, text=True)
