import json
from types import SimpleNamespace

import pytest
import torch

from shoal.bench import profile, projection
from shoal.bench.op_calls import (
    FOREIGN,
    UNMATCHED,
    KernelEvent,
    OpCall,
    _launched_by,
    by_kernel,
    bytes_read,
    in_order,
)
from shoal.bench.profile import show_projection
from shoal.cli import main
from shoal.engine.rounds import Span, describe
from shoal.kernels.batch import Batch, PagedKV
from shoal.kernels.kv_quant.layout import ColdKV, PageFormat, SparsePattern
from tests.builders.folders import TINY, write_drafter, write_laguna

WIDTH, EXPERT_WIDTH, VOCAB, LENGTH, WINDOW = 64, 32, 512, 100, 32
TOKEN_BYTES = {"cpu": 2 * TINY.kv * 128 * 4, "cuda": 2 * TINY.kv * 128 * 2}  # of a layer's KV


@pytest.fixture(scope="module")
def report(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("profile")
    sizes = {"width": WIDTH, "expert_width": EXPERT_WIDTH, "vocab": VOCAB, "window": WINDOW}
    target = write_laguna(folder / "target", layers=2, dense_width=32, dtype=torch.float32, **sizes)
    drafter = write_drafter(folder / "drafter", target, layers=1, window=64)
    flags = f"--device {device} --context 512 -m {target} --draft {drafter} --length {LENGTH}"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(profile, "PROFILED_ROUNDS", 2)
        main(["bench", "profile", *flags.split(), "--json", str(folder / "report.json")])
    assert ended.value.code == 0
    return json.loads((folder / "report.json").read_text())


def total(kernels, part, figure="bytes"):
    return sum(kernel[figure] for kernel in kernels if kernel["part"] == part)


def test_a_round_reads_its_experts_and_the_head_once_more_to_draft(report, device):
    step, _, whole = (each["kernels"] for each in report["profiles"])
    expert, head = WIDTH * EXPERT_WIDTH * 4, VOCAB * WIDTH * 4
    assert [each["rows"] for each in report["profiles"]] == [1, 8, 16]
    assert total(step, "Experts, down") == (TINY.chosen_experts + 1) * expert
    assert total(step, "Experts, gate/up") == 2 * total(step, "Experts, down")
    assert total(step, "Experts, down") < total(whole, "Experts, down") <= 9 * expert
    assert total(step, "Head") == total(whole, "Head") == total(whole, "Drafter's head") == head
    assert total(step, "Drafter", "launches") == 0 < total(whole, "Drafter", "launches")
    assert total(step + whole, UNMATCHED, "launches") == 0
    keys = WINDOW + LENGTH + 3.5  # two steps are read and one is in flight before the two profiled
    assert total(step, "Attention") == keys * TOKEN_BYTES[device]


def test_each_saving_is_reported_and_only_a_gpu_is_projected(report, device):
    features = {each["feature"] for each in report["savings"]}
    assert features - {"Graph replay"} == {"Drafter's ring", "Window rings"}
    assert ("Graph replay" in features) == ("projection" in report) == (device == "cuda")
    assert report["savings"][-1]["without"] * 2**20 == 512 * TOKEN_BYTES[device]


@pytest.mark.parametrize(
    ("pages", "recent", "rows", "cold", "scanned"),
    [(20, False, 4, 18, 0), (100, False, 1, 5, 98), (100, False, 4, 20, 98), (100, True, 4, 5, 0)],
)
def test_full_layers_read_what_their_sparse_pattern_allows(pages, recent, rows, cold, scanned):
    metadata = torch.tensor(describe([Span(0, 64 * pages, [0] * rows)], rows, 1))
    arguments = {
        "hot": PagedKV(torch.empty(2, 1, 0, 64, 128, dtype=torch.bfloat16), None),
        "cold": ColdKV(PageFormat(4, 128, 2), *[None] * 7),
        "pattern": SparsePattern(tail=2, dense=32, picks=5, recent=recent),
        "batch": Batch.over(metadata, rows, rows),
    }
    values = 64 * (64 + 2)  # 4-bit levels, and a scale for each token
    keys = values + 256  # and their mean
    assert bytes_read("attend_paged", arguments, None) == {
        "": 0, "attend": (128 + rows) * 512, "cold": cold * (keys + values), "scan": scanned * keys
    }  # fmt: skip


CALLS = [
    OpCall("In", ["_dense_kernel"], {"": 100}, 0),
    OpCall("Attention", ["_attend_kernel", "_merge_kernel"], {"": 0, "attend": 7}, 0),
    OpCall("Out", ["_dense_kernel"], {"": 50}, 0),
] * 3
EVENTS = [
    KernelEvent("dense", 4),
    KernelEvent("attend", 1),
    KernelEvent("merge", 2),
    KernelEvent("dense", 3),
] * 3


def matched(events):
    kernels = by_kernel(CALLS, events, 3)
    return {(k["part"], k["kernel"]): (k["launches"], k["us"], k["bytes"]) for k in kernels}


@pytest.mark.parametrize("events", [EVENTS, EVENTS[3:], EVENTS[:-2]], ids=["all", "late", "early"])
def test_launches_of_one_kernel_go_to_their_own_calls(events):
    assert matched([KernelEvent("Memcpy HtoD", 6)] * 3 + events) == {
        ("In", "dense"): (1, 4, 100),
        ("Attention", "attend"): (1, 1, 7),
        ("Attention", "merge"): (1, 2, 0),
        ("Out", "dense"): (1, 3, 50),
        (FOREIGN, "any"): (1, 6, 0),
    }


def test_a_kernel_whose_events_do_not_line_up_keeps_its_totals():
    kernels = matched([*EVENTS, *[KernelEvent("dense", 1)] * 3])
    assert kernels[UNMATCHED, "dense"] == (3, 8, 150)
    assert kernels["Attention", "attend"] == (1, 1, 7)
    assert matched([])[UNMATCHED, "dense"] == (0, 0, 150)


def test_overlapping_kernels_are_not_counted_twice():
    spans = [(8, 14, "void fused<4>(float*)"), (0, 10, "_dense_kernel"), (9, 12, "hidden")]
    assert in_order(spans) == [("dense", 10), ("fused", 4), ("hidden", 0)]


def test_an_op_names_its_kernels_without_running_them():
    pytest.importorskip("triton")
    from shoal.kernels.attention.rope import rope_cos_sin

    positions, frequencies = torch.zeros(1, dtype=torch.int32), torch.ones(4)
    assert _launched_by(lambda: rope_cos_sin(positions, frequencies, 1.0, False, 8)) == [
        "_turns_kernel"
    ]


def test_a_projection_streams_at_the_other_cards_rate_and_keeps_the_rest():
    kernels = [{"bytes": 842.4e6, "us": 500}, {"bytes": 0, "us": 30}]
    measured = {"kernels": kernels, "remainder_ms": 0.2, "missed_bytes": 5e6}
    streamed_here_ms = 842.4e6 / 2e12 * 1e3
    expected = 1 + (0.5 - streamed_here_ms) + 0.03 + 0.2 + 0.1
    assert projection.round_ms(measured, 2e12) == pytest.approx(expected)


def test_only_several_cards_pay_for_a_link():
    step = {"length": 256, "rows": 1, "kernels": [], "remainder_ms": 2, "missed_bytes": 0}
    layer = SimpleNamespace(heads=1, window=None)

    def projected(ranks):
        spec = SimpleNamespace(
            layers=[layer] * 2, head_dim=8, hidden_size=1000, vocab=4000, ranks=ranks
        )
        model = SimpleNamespace(spec=spec, tensors={})
        report = projection.project([step], 2e12, model, None)
        show_projection(report)
        return {each["link"]: each["ms"] for each in report["rounds"]}

    assert projected(1) == {"": 2}
    # Fused, each of four sums waits once and moves four shares of 2,000 bytes. NCCL has the logits.
    # Rank 0's call takes 0.2 ms to reach the others.
    assert projected(4) == pytest.approx(
        {
            "quick": 2.2 + 0.1 + 0.003,
            "slow": 2.2 + 0.25 + 0.0072,
            "fused, quick": 2.2 + 4 * (0.010 + 0.008 / 17) + 0.02 + 0.001,
            "fused, slow": 2.2 + 4 * (0.015 + 0.008 / 8) + 0.05 + 0.0024,
        }
    )


def test_a_prefill_chunks_sum_goes_in_two_steps():
    spec, mib = SimpleNamespace(hidden_size=1024, ranks=4), 2**20  # 4,096 rows are 8 MiB rounded
    assert projection.sum_s(spec, 4096, "slow", False) == pytest.approx(100e-6 + 12 * mib / 5e9)
    assert projection.sum_s(spec, 4096, "slow", True) == pytest.approx(240e-6 + 20 * mib / 8e9)
