"""What cannot start is refused before its weights are downloaded."""

import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from shoal.checkpoint.contents import absent_bytes
from shoal.config import Settings
from shoal.distributed import fitting
from shoal.distributed.shards import shard
from shoal.engine import device, sizes
from shoal.engine.plan import plan_memory
from shoal.models.opening import open_model
from shoal.quant.encoding import Encoding
from tests.builders.ggufs import write_gguf
from tests.checkpoint.mock_hub import serving
from tests.checkpoint.support import refusal

S = "poolside/Laguna-S-2.1"
SMALL = {"context": 512, "max_concurrent": 1, "kv_bits": 16}


@pytest.fixture
def hub(monkeypatch, tmp_path, model, drafter):
    with serving(monkeypatch, tmp_path / "cache") as server:
        server.publish(f"{S}-INT4", model, "4bbfc285".ljust(40, "a"))
        server.publish(f"{S}-DFlash-INT4", drafter, "5e07c246".ljust(40, "a"))
        yield server


@pytest.fixture
def two_cards(monkeypatch, model):
    """Each just holds a quarter of the model, without its drafter."""
    monkeypatch.setattr(sizes, "EXCHANGE_BYTES", 0)  # it would outweigh so small a model
    quarter = shard(open_model(model), None, 0, 4)
    card = plan_memory(*quarter, Settings(**SMALL), gpu=True, budget=2**40).nbytes
    monkeypatch.setattr(device, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(fitting, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(fitting, "total_gpu_bytes", lambda: card + device.spare_bytes(card))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        (1, ["GiB of GPU memory", "It fits 4 such cards, with --gpus 4."]),
        (2, ["GiB of GPU memory", "It fits 4 such cards, with --gpus 4."]),
        (4, ["4 ranks need a GPU each", "shows 2"]),
    ],
)
def test_too_few_cards_are_refused_before_the_download(hub, two_cards, gpus, words):
    with refusal(*words):
        LLM("laguna-s", draft="none", gpus=gpus, **SMALL)
    assert set(hub.downloads) <= {"config.json"}


def test_a_local_model_that_outweighs_the_card_is_told_of_more_cards(model, two_cards, monkeypatch):
    def weights_alone(own, drafter, settings, *, budget, **_):
        if sum(tensor.nbytes for tensor in own.tensors.values()) > budget:
            raise ShoalError("It is too large.")
        return plan_memory(own, drafter, settings, gpu=True, budget=2**40)

    monkeypatch.setattr(fitting, "plan_memory", weights_alone)
    whole = sum(tensor.nbytes for tensor in open_model(model).tensors.values())
    with refusal("It is too large. It fits 2 such cards, with --gpus 2."):
        LLM(model, vram=whole - 1)


def test_a_count_that_does_not_divide_the_model_is_refused_before_the_download(hub):
    with refusal("cannot be split over 3 GPUs"):
        LLM("laguna-s", device="cpu", gpus=3)
    assert set(hub.downloads) == {"config.json"}


def test_a_cached_model_that_cannot_start_fetches_no_drafter(hub, monkeypatch):
    open_model("laguna-s")
    hub.downloads.clear()
    monkeypatch.setattr(fitting, "free_bytes", lambda _: 2**20)
    with refusal("0.00 GiB is available"):
        LLM("laguna-s", device="cpu")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("ranges", [True, False])
def test_what_fits_is_downloaded_and_then_starts_offline(hub, ranges):
    hub.serves_ranges = ranges
    for _ in range(2):
        hub.requests = 0
        with LLM("laguna-s", device="cpu", **SMALL) as llm:
            assert llm.engine.runner.drafter
            assert llm.generate([5], SamplingParams(max_tokens=1, ignore_eos=True)).token_ids
    assert hub.requests == 0


@pytest.mark.parametrize("fault", ["no lengths", "ranges refused"])
def test_a_check_that_cannot_be_made_does_not_stop_the_download(hub, fault):
    hub.lists_sizes = hub.gives_lengths = fault != "no lengths"
    hub.busy["GET", "model.safetensors"] = [(416, {})] * (fault == "ranges refused")
    model, settled = fitting.prepare_start(Settings("laguna-s", device="cpu", **SMALL))
    assert (absent_bytes(model), settled.draft) == (0, "auto")


@pytest.mark.parametrize("gone", ["repository", "weights"])
def test_a_drafter_that_cannot_be_fetched_costs_a_warning_unless_it_was_named(hub, caplog, gone):
    if gone == "repository":
        del hub.repos[f"{S}-DFlash-INT4"]
    else:
        files = next(iter(hub.repos[f"{S}-DFlash-INT4"].values()))
        files["model.safetensors"] = files["model.safetensors"][:-1]
    with LLM("laguna-s", device="cpu", **SMALL) as llm:
        assert llm.engine.runner.drafter is None
    assert caplog.text.count("Starting without the drafter") == 1
    with refusal("DFlash-INT4"):
        LLM("laguna-s", draft="laguna-s", device="cpu", **SMALL)


def test_an_unusable_card_is_an_error_for_a_large_model_unless_the_cpu_is_asked_for(
    hub, model, monkeypatch
):
    for module in (device, fitting):
        monkeypatch.setattr(module, "why_no_gpu", lambda: "The driver is too old.")
        monkeypatch.setattr(module, "has_card", lambda: True)
    with refusal("too old"):
        LLM("laguna-s")
    assert hub.requests == 0
    assert fitting.prepare_start(Settings(model))[1].device == "cpu"
    monkeypatch.setattr(fitting, "_MAX_UNASKED_CPU_BYTES", 1000)
    with refusal("too old"):
        LLM(model)
    assert fitting.prepare_start(Settings(model, device="cpu"))[1].device == "cpu"


@pytest.fixture
def smaller(hub, model, tmp_path, monkeypatch):
    """unsloth's second file is published, and the memory holds a model only if it is quantised."""
    file = write_gguf(tmp_path / "s.gguf", model, encoding=lambda _: Encoding.Q4_K)
    hub.publish("unsloth/Laguna-S-2.1-GGUF", {"Laguna-S-2.1-UD-IQ3_S.gguf": file.read_bytes()})

    def planned(own, *args, **options):
        if sum(tensor.nbytes for tensor in own.tensors.values()) > file.stat().st_size:
            options["budget"] = 0
        return plan_memory(own, *args, **options)

    monkeypatch.setattr(fitting, "plan_memory", planned)
    return "unsloth/Laguna-S-2.1-GGUF:UD-IQ3_S"


def test_laguna_s_is_the_largest_file_that_fits_and_stays_so(hub, smaller, caplog, monkeypatch):
    settings = Settings("laguna-s", "none", device="cpu", **SMALL)
    checkpoint, settled = fitting.prepare_start(settings)
    assert (checkpoint.name, settled.model, absent_bytes(checkpoint)) == ("laguna-s", smaller, 0)
    assert f"laguna-s means {smaller} here, since {S}-INT4@4bbfc285 does not fit" in caplog.text
    assert "model.safetensors" not in hub.downloads
    monkeypatch.setattr(fitting, "plan_memory", plan_memory)  # there is room for either now
    hub.requests = 0
    assert fitting.prepare_start(settings)[1].model == smaller and hub.requests == 0


def test_no_smaller_file_replaces_a_downloaded_one_or_one_with_a_named_drafter(hub, smaller):
    with refusal("0.00 GiB is available"):
        LLM("laguna-s", draft="laguna-s", device="cpu", **SMALL)
    open_model("laguna-s")
    with refusal("0.00 GiB is available", f"A smaller file would fit: -m {smaller}"):
        LLM("laguna-s", device="cpu", **SMALL)
    assert not any(name.endswith(".gguf") for name in hub.downloads)


def test_a_hub_that_refuses_the_usual_file_is_no_reason_to_take_a_smaller(hub, smaller):
    del hub.repos[f"{S}-INT4"]
    with refusal("INT4"):
        LLM("laguna-s", draft="none", device="cpu", **SMALL)


def test_layers_are_refused_before_the_download_if_there_are_too_few(hub):
    with refusal("has 2 layers, too few for 3 GPUs"):
        LLM("laguna-s", device="cpu", gpus=3, split="layers")
    assert set(hub.downloads) == {"config.json"}
