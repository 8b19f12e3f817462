"""What `shoal plan` says of Laguna at full size on several cards, from its headers alone."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shoal.checkpoint.shapes import model_shapes
from shoal.cli import main
from shoal.config import Settings
from shoal.distributed import fitting
from shoal.distributed.layers import startup
from shoal.distributed.layers.plan import _balanced
from shoal.engine import device
from shoal.engine.plan import DoesNotFitError
from shoal.engine.sizes import CUDA_CONTEXT_BYTES
from shoal.errors import ShoalError
from shoal.kv.disk.entries import Entry
from shoal.kv.disk.folder import CacheFolder
from shoal.models.opening import open_model
from shoal.quant.encoding import Encoding
from shoal.synthetic import laguna
from shoal.synthetic.writer import random_tensors, write_gguf_header

GIB = 2**30


@pytest.fixture(scope="module")
def xs(tmp_path_factory):
    files = laguna.xs_files(tmp_path_factory.mktemp("xs"), draft_type="bf16")
    for path, (metadata, tensors) in files.items():
        write_gguf_header(path, metadata(), tensors)
    return tuple(files)


@pytest.fixture(scope="module")
def s(tmp_path_factory):
    """A sparse GGUF as large as unsloth's UD-Q4_K_XL and in its types, and a BF16 drafter."""

    def encoding(layer, part, shape):
        if len(shape) == 1 or part == "ffn_gate_inp":
            return Encoding.F32
        if part == "ffn_down_exps":
            return Encoding.Q6_K if layer > 45 else Encoding.Q5_K
        return Encoding.Q4_K if part.endswith("_exps") else Encoding.Q8_0

    folder, (spec, draft) = tmp_path_factory.mktemp("s"), laguna._specs(laguna.S)
    tensors = random_tensors(model_shapes(spec, tied=False), encoding)
    write_gguf_header(folder / "s.gguf", laguna._target_metadata(laguna.S), tensors)
    tensors = random_tensors(
        laguna.draft_shapes(draft), lambda *place: laguna._draft_encoding(Encoding.BF16, *place)
    )
    write_gguf_header(folder / "dflash.gguf", laguna._draft_metadata(laguna.S), tensors)
    assert (folder / "s.gguf").stat().st_size == pytest.approx(73.4e9, rel=0.01)
    return folder / "s.gguf", folder / "dflash.gguf"


@pytest.fixture
def plan(capsys):
    def run(pair, flags, code=0):
        with pytest.raises(SystemExit) as ended:
            main(["plan", "-m", str(pair[0]), "--draft", str(pair[1]), *flags.split()])
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return err if code else json.loads(out) if "--json" in flags else out

    return run


def assert_whole(report, layers):
    stages = report["stages"]
    held = [n for stage in stages for n in range(stage["first_layer"], stage["last_layer"] + 1)]
    assert report["split"] == "layers" and held == list(range(layers))
    assert all(sum(stage["parts"].values()) <= stage["budget_bytes"] for stage in stages)
    assert ["drafter" in stage["parts"] for stage in stages] == [False] * (len(stages) - 1) + [True]


@pytest.mark.parametrize(
    ("flags", "context", "why"),
    [
        ("--gpus 2 --vram 15.5GiB,11.5GiB", 131_072, "the caps differ"),
        (
            "--gpus 3 --vram 11.5GiB",
            262_144,
            "cannot share its tensors, as it has 8 KV heads",
        ),
    ],
)
def test_xs_keeps_every_expert_and_its_whole_context_on_small_cards(xs, plan, flags, context, why):
    report = plan(xs, f"{flags} --context {context} --ram 16GiB --json")
    assert_whole(report, 40)
    assert why in report["split_reason"]
    assert (report["kv_bits"], report["resident_share"]) == (8, 1)
    assert all(stage["held_tokens"] == context for stage in report["stages"])
    weights = sum(stage["parts"]["weights"] for stage in report["stages"])
    assert 0.99 < weights / xs[0].stat().st_size < 1.03  # the embedding is on two cards


def test_the_73_gb_file_of_s_fits_three_24_gb_cards_with_ram(s, plan):
    report = plan(s, "--gpus 3 --vram 23.5GiB --ram 32GiB --json")
    assert_whole(report, 48)
    assert report["context"] == 262_144 and 0.8 < report["resident_share"] < 1
    assert report["host"]["expert_bytes"] + report["host"]["paged_bytes"] < 16 * GIB
    refusal = plan(s, "--gpus 3 --vram 23.5GiB --ram 2GiB", code=1)
    assert re.search(
        r"Card \d of 3, with layers \d+ to \d+: .* at most (6\d|7[0-2])\.\d GB", refusal
    )


@pytest.mark.parametrize(
    ("model", "flags"),
    [("s", "--vram 23.5GiB --ram 32GiB"), ("s", "--vram 23.5GiB --ram 32GiB --gpus 2"),
     ("xs", "--vram 7.5GiB --ram 12GiB")],
)  # fmt: skip
def test_the_count_of_cards_that_a_refusal_advises_does_fit(request, plan, model, flags):
    pair = request.getfixturevalue(model)
    refusal = " ".join(plan(pair, flags, code=1).split())
    advised = re.search(r"It fits \d such cards, with (.*)\.$", refusal)[1]
    assert plan(pair, f"{flags} {advised} --json")["fits"]
    assert ("for each of the 2 ranks" in refusal) == ("--gpus 2" in flags)


@pytest.mark.parametrize("gpus", [1, 2])
def test_s_on_3090s_with_an_expert_cache_is_projected_on_16_lanes_and_on_8(s, plan, gpus):
    text = plan(s, f"--gpus {gpus} --vram 23.5GiB --ram 96GiB --context 32k")
    speeds = re.search(r"(\d+) tokens/s without drafts, on an RTX 3090; (\d+) over PCIe x8", text)
    x16, x8 = map(int, speeds.groups())
    assert x16 / 2 < x8 < x16  # only the time on the bus doubles


def test_the_text_gives_each_cards_layers_and_the_reason(xs, plan):
    text = re.sub(" +", " ", plan(xs, "--gpus 2 --vram 23.5GiB,7.5GiB --ram 32GiB"))
    assert "split layers: the caps differ" in text
    assert re.findall(r"GPU (\d): layers (\d+) to (\d+)", text) == [
        ("1", "0", "32"),
        ("2", "33", "39"),
    ]
    assert re.findall(r"GiB of ([\d.]+) GiB", text) == ["23.50", "7.50"]


CARDS = {
    "3060": ("NVIDIA GeForce RTX 3060", 12, (8, 6)),
    "3070": ("NVIDIA GeForce RTX 3070", 8, (8, 6)),
    "3090": ("NVIDIA GeForce RTX 3090", 24, (8, 6)),
    "3090Ti": ("NVIDIA GeForce RTX 3090 Ti", 24, (8, 6)),
    "4080": ("NVIDIA GeForce RTX 4080", 16, (8, 9)),
    "4090": ("NVIDIA GeForce RTX 4090", 24, (8, 9)),
    "5090": ("NVIDIA GeForce RTX 5090", 32, (12, 0)),
    "A5000": ("NVIDIA RTX A5000", 24, (8, 6)),
}


@pytest.fixture
def install(monkeypatch):
    """Makes PyTorch describe these cards."""

    def cards(names):
        def card(on):
            return CARDS[names.split()[getattr(on, "index", on) or 0]]

        def properties(on):
            return SimpleNamespace(total_memory=card(on)[1] * GIB)

        monkeypatch.setattr(device, "why_no_gpu", lambda: None)
        monkeypatch.setattr(fitting, "choose_device", lambda _: torch.device("cuda", 0))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names.split()))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda on: card(on)[0])
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda on: card(on)[2])

    return cards


@pytest.mark.parametrize(
    ("cards", "flags", "kind", "why"),
    [
        ("3090 3090", "", "tensor", "alike"),
        ("3090 3090Ti", "", "tensor", "alike"),
        ("3090 3060", "", "layers", "differ in size"),
        ("3090 4090", "", "layers", "round differently (GeForce sm_86, GeForce sm_89)"),
        ("3090 A5000", "", "layers", "round differently (GeForce sm_86, sm_86)"),
        ("3090 3090", "--split layers", "layers", "as asked"),
        ("3090 3090", "--vram 20GiB,16GiB --split tensor", "tensor", "as asked"),
    ],
)
def test_auto_takes_the_tensor_split_only_for_cards_that_are_alike(
    xs, plan, install, cards, flags, kind, why
):
    install(cards)
    report = plan(xs, f"--gpus 2 --context 32k --ram 32GiB --json {flags}")
    assert report["split"] == kind and why in report["split_reason"]


@pytest.mark.parametrize("cards", ["3090 3060", "3090 3070", "4080 3060"])
def test_a_second_smaller_card_never_makes_the_plan_worse(xs, plan, install, cards):
    install(cards)
    alone, both = (plan(xs, f"--gpus {gpus} --ram 32GiB --json") for gpus in (1, 2))
    for figure in ("context", "kv_bits", "resident_share"):
        assert both[figure] >= alone[figure]


def test_auto_keeps_the_tensor_split_whose_conversations_are_on_disk(xs, plan, install, tmp_path):
    install("3090 3070")
    flags = f"--gpus 2 --context 32k --ram 32GiB --json --cache-dir {tmp_path}"
    folder = CacheFolder(tmp_path / "rank-0-of-2", GIB)
    assert plan(xs, flags)["split"] == "layers"  # a start that saved nothing
    (folder.path / Entry(1, bytes(16)).name).touch()
    report = plan(xs, flags)
    assert report["split"] == "tensor" and report["budget_bytes"] <= 8 * GIB
    assert plan(xs, f"{flags} --expert-cache 99GiB")["split"] == "layers"  # it would not fit


def test_auto_takes_the_tensor_split_if_only_that_fits(xs, plan, install, monkeypatch):
    install("3090 3060")
    monkeypatch.setattr(fitting, "plan_pipeline", Mock(side_effect=DoesNotFitError("No room.")))
    assert plan(xs, "--gpus 2 --context 32k --ram 32GiB --json")["split"] == "tensor"


def test_no_cards_are_advised_whose_ranks_would_lack_their_cache_ram(s, plan):
    flags = "--vram 23.5GiB --gpus 2 --ram 4GiB --cache-ram 2GiB"
    advised = re.search(r"such cards, with (.*)\.$", " ".join(plan(s, flags, code=1).split()))[1]
    assert "--split layers" in advised and plan(s, f"{flags} {advised} --json")["fits"]


@pytest.mark.parametrize(
    ("cards", "kind", "ram"),
    [("3090 3090 3090 3060", "tensor", 28), ("5090 3060 3060", "layers", 16)],
)
def test_the_check_before_start_up_counts_every_card(s, install, monkeypatch, cards, kind, ram):
    install(cards)
    monkeypatch.setattr(fitting, "free_bytes", lambda _: ram * GIB)
    monkeypatch.setattr(fitting, "stage_devices", lambda _: None)
    with pytest.raises(DoesNotFitError):
        fitting.prepare_start(Settings(*s, gpus=len(cards.split()), split=kind))


def test_caps_in_another_order_than_the_cards_are_refused(xs, install, monkeypatch):
    install("3060 3090")
    monkeypatch.setattr(fitting, "free_bytes", lambda _: 32 * GIB)
    with pytest.raises(ShoalError, match=r"the cards have 12\.0, 24\.0 GiB\. List the caps"):
        fitting.prepare_start(Settings(*xs, gpus=2, vram="24GiB,12GiB"))
    assert fitting.prepare_start(Settings(*xs, gpus=2, vram="12GiB,24GiB"))[1].split == "layers"


def test_the_fullest_card_is_as_empty_as_any_cut_could_leave_it():
    costs, rooms = [1, 9, 4, 4, 7, 2, 8, 3], [20, 9, 14]

    def fullest(runs):
        return max(sum(costs[i] for i in run) / room for run, room in zip(runs, rooms, strict=True))

    every = [(range(a), range(a, b), range(b, 8)) for a in range(1, 7) for b in range(a + 1, 8)]
    assert fullest(_balanced(costs, rooms)) == min(map(fullest, every))
    assert _balanced([5, 5, 5], [100, 0, 0]) == [range(1), range(1, 2), range(2, 3)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"split": "rows"}, "--split is 'rows'. Use auto, tensor or layers."),
        ({"vram": "24GiB,12GiB"}, "--vram lists 2 caps, and --gpus is 1. Use --gpus 2"),
        ({"vram": "24GiB,", "gpus": 2}, "--vram is ''. Give a size"),
        ({"expert_cache": "half"}, "8000MiB, or auto."),
        ({"kv_pool": "all"}, "256k, or auto."),
        ({"context": "1.5k"}, "Give a whole number of tokens, at least 2,"),
        ({"split": "layers", "exchange": "gloo"}, "--exchange is for --split tensor"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(settings, words):
    with pytest.raises(ShoalError, match=re.escape(words)):
        Settings(**settings)


@pytest.fixture
def start_on(monkeypatch):
    """Starts on idle cards of these GiB, up to the load. Gives the plan and PyTorch's limits."""

    class PlannedError(Exception):
        pass

    def load(plan, *_):
        raise PlannedError(plan)

    def start(gib, pair, taken_gib=0, **settings):
        def free(on):
            if on.type != "cuda":
                return 32 * GIB
            return (gib[on.index] - taken_gib) * GIB - CUDA_CONTEXT_BYTES

        limits = {}
        stand_ins = {
            "choose_device": lambda _: torch.device("cuda", 0),
            "why_no_gpu": lambda: None,
            "total_gpu_bytes": lambda: gib[0] * GIB,
            "each_gpu_bytes": lambda _: [size * GIB for size in gib],
            "total_bytes": lambda on: gib[on.index] * GIB,
            "free_bytes": free,
            "pinnable_bytes": lambda: None,
            "granted_pin": lambda nbytes, _: nbytes,
            "cap_tensors": lambda on, nbytes: limits.update({on.index: nbytes}),
            "Card": lambda on: on,
            "check_links": lambda _: None,
            "_load": load,
        }
        for module in (device, startup, startup.startup):
            for name in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, stand_ins[name])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gib))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        with pytest.raises(PlannedError) as caught:
            startup.start_pipeline(open_model(pair[0]), Settings(*pair, split="layers", **settings))
        return caught.value.args[0], limits

    return start


def test_start_up_makes_the_plan_that_the_command_shows(xs, plan, start_on):
    made, limits = start_on((16, 12), xs, gpus=2, context="64k")
    shown = plan(xs, "--gpus 2 --split layers --context 64k --json")
    assert [stage.memory.parts for stage in made.stages] == [s["parts"] for s in shown["stages"]]
    assert limits == {0: None, 1: None}


@pytest.mark.parametrize("taken_gib", [0, 3])
def test_start_up_says_what_other_programs_cost(xs, start_on, caplog, taken_gib):
    start_on((16, 16), xs, taken_gib, gpus=2, expert_cache="99GiB")
    assert ("Other programs hold 6." in caplog.text) == bool(taken_gib) == bool(caplog.text)


def test_stages_share_a_card_only_under_caps_that_fit_it_together(xs, start_on):
    for vram in (None, "24GiB"):
        with pytest.raises(ShoalError, match="--gpus is 2, and this machine shows 1"):
            start_on((32,), xs, gpus=2, vram=vram)
    made, limits = start_on((32,), xs, gpus=2, vram="16GiB,12GiB", context="8k")
    tensors = sum(stage.memory.nbytes - stage.memory.parts["runtime"] for stage in made.stages)
    assert tensors < limits[0] < 28 * GIB - 2 * CUDA_CONTEXT_BYTES
