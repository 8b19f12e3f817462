"""The short check runs once for a card, and only a wrong kernel stops start-up."""

import json

import pytest
import torch

from shoal import LLM
from shoal.distributed.shards import shard
from shoal.engine.self_check import first_start
from shoal.errors import ShoalError
from shoal.kernels.backend import TorchBackend
from shoal.models.opening import open_model
from shoal.progress import silent
from tests.builders.folders import write_laguna
from tests.engine.support import generate, random_tokens, started


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_laguna(tmp_path_factory.mktemp("model"), layers=3)


@pytest.fixture(scope="module")
def engine(model):
    with started(model, "cpu", context=1024, kv_bits=4) as engine:
        yield engine


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "RTX 3090")
    return tmp_path / "shoal" / "kernel-checks.json"


@pytest.fixture
def checks(engine, model, record):
    """Starts on the card, and says whether it was checked."""

    def start():
        checkpoint, stages = open_model(model), []
        first_start.check_new_card(engine.runner, checkpoint, lambda *told: stages.append(told))
        return bool(stages)

    return start


def test_it_covers_the_layers_kernels_and_leaves_the_answer_alone(model, device, record):
    with started(model, device, context=1024, kv_bits=4) as engine:
        before = generate(engine, random_tokens(70), max_tokens=4, logprobs=1)
        comparison = first_start.compare_first_layers(engine.runner)
        assert comparison.wrong == {} and not comparison.model_is_broken
        assert {
            "matmul",
            "route",
            "route_swiglu",
            "quantise_pages",
            "quantise_chunk",
            "attend_paged",
            "attend_prefill",
            "sample",
        } <= comparison.worst.keys()
        assert generate(engine, random_tokens(70), max_tokens=4, logprobs=1) == before


def test_a_card_is_checked_once_and_again_under_another_driver(checks, record, monkeypatch):
    assert [checks(), checks()] == [True, False]
    monkeypatch.setattr(first_start, "driver_version", lambda: "999.1")
    assert [checks(), checks()] == [True, False]
    entries = json.loads(record.read_text())["entries"]
    assert [json.loads(entry)["card"] for entry in entries] == ["RTX 3090"] * 2


def test_a_wrong_kernel_stops_start_up_and_is_not_remembered(checks, engine, record, monkeypatch):
    monkeypatch.setitem(vars(engine.runner.ops), "embed", lambda *args: -TorchBackend.embed(*args))
    with pytest.raises(
        ShoalError, match=r"embed gives wrong results on the RTX 3090.*shoal doctor"
    ):
        checks()
    assert not record.exists()


def test_a_kernel_that_gives_nan_is_not_taken_for_a_broken_model(checks, engine, monkeypatch):
    monkeypatch.setitem(vars(engine.runner.ops), "embed", lambda *a: TorchBackend.embed(*a) / 0)
    with pytest.raises(ShoalError, match="embed gives wrong results"):
        checks()


@pytest.mark.parametrize(
    "name", ["0.input_layernorm", "1.self_attn.q_proj", "1.mlp.gate", "1.mlp.shared_expert.up_proj"]
)
def test_a_broken_weight_is_not_blamed_on_the_card(tmp_path, device, record, caplog, name):
    def edit(tensors):
        tensors[f"model.layers.{name}.weight"].view(-1)[0] = torch.nan

    model = write_laguna(tmp_path / "model", layers=2, edit=edit)
    with started(model, device) as engine:
        first_start.check_new_card(engine.runner, open_model(model), silent)
    assert "give NaN or infinity" in caplog.text and not record.exists()


def test_a_check_that_cannot_run_is_a_warning(engine, model, record, monkeypatch, caplog):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setitem(vars(engine.runner.ops), "rope", out_of_memory)
    first_start.check_new_card(engine.runner, open_model(model), silent)
    assert "could not be checked" in caplog.text and not record.exists()


def test_a_cache_that_cannot_be_written_only_means_checking_again(checks, record):
    record.parent.write_text("a file in the folder's place")
    assert [checks(), checks()] == [True, True]


@pytest.mark.parametrize(("text", "kept"), [("{", False), ("[]", False), ('{"format": 2}', True)])
def test_a_damaged_record_is_replaced_and_a_later_format_kept(checks, record, text, kept):
    record.parent.mkdir()
    record.write_text(text)
    assert checks()
    assert (record.read_text() == text) == kept


def test_one_of_several_ranks_checks_its_share_without_the_others(model, device, record):
    with LLM(model, device=device, context=1024, gpus=2, exchange="none") as llm:
        runner = llm.engine.runner
        group = runner.target.group
        group._all_gather = group._all_to_all = None
        comparison = first_start.compare_first_layers(runner)
        assert comparison.wrong == {} and {"total", "route_swiglu"} <= comparison.worst.keys()
        assert runner.target.group is runner.target.stack.group is group
        first_start.check_new_card(runner, shard(llm.checkpoint, None, 0, 2)[0], silent)
        assert list(json.loads(record.read_text())["entries"].values()) == ["passed"]
