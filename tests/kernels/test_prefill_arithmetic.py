"""Prefill's quicker arithmetic, BF16 weights as float16 and float16 sums, is safe for any input."""

import subprocess
from dataclasses import replace

import pytest
import torch
import triton

from shoal.engine import startup
from shoal.engine.device import is_geforce
from shoal.engine.runner import Runner
from shoal.kernels.batch import Activations, Counters
from shoal.kernels.gemm.launcher import listing
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import noting
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Experts, Matrix
from tests.builders.folders import write_laguna
from tests.engine.support import started
from tests.kernels.support import (
    DEVICE,
    GPU,
    activations,
    assert_near,
    batch_of,
    counters,
    cuda,
    matrix_and_weights,
    randn,
    reference,
    router_logits,
)

ROWS, FLOAT16 = 130, 2e-3
BF16, F32, LARGEST_ORDINARY = Encoding.BF16, Encoding.F32, 2.0**15 - 16


def product(matrix, x):
    return cuda.matmul([matrix], activations(x)).sum(1)


@pytest.mark.parametrize(
    ("size", "dip", "float16_sums", "expected"),
    [
        (1e-20, 1, False, ("NARROW_BF16", False)),
        (1e7, 2**-22, False, ("NARROW_BF16", False)),
        (1, 2**-36, False, ("BF16", False)),
        (1e15, 1, False, ("BF16", False)),
        (1, 2**-10, True, ("NARROW_BF16", True)),
        (1, 2**-22, True, ("NARROW_BF16", False)),
    ],
)
@pytest.mark.parametrize("small", ["row", "column"])
def test_bf16_weights_take_the_quickest_arithmetic_that_their_range_allows(
    small, size, dip, float16_sums, expected
):
    weights, x = size * randn(16, 64), randn(ROWS, 64)
    weights[9] = weights[:, 9] = 0  # zeros fit any range
    if small == "row":
        weights[3] *= dip
    else:
        weights[:, 3] *= dip
        x[:, 3] /= dip
    weights = weights.bfloat16()
    matrix = replace(Matrix.zeros(BF16, 16, 64, 1, DEVICE), float16_sums=float16_sums)
    matrix.write(0, weights.view(torch.uint8), BF16)
    with listing() as gemms:
        actual = product(matrix, x)
    operand, _, sums = gemms[0].arithmetic()
    assert (operand.unpacker, sums) == expected
    assert_near(actual.T, weights.double() @ x.double().T, FLOAT16)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_bf16_weight_that_is_not_finite_shows_in_the_product(broken):
    weights, matrix = randn(16, 64).bfloat16(), Matrix.zeros(BF16, 16, 64, 1, DEVICE)
    weights[3, 5] = broken
    matrix.write(0, weights.view(torch.uint8), BF16)
    finite = product(matrix, randn(ROWS, 64)).isfinite()
    assert not finite[:, 3].any() and finite[:, 4:].all()


@pytest.mark.parametrize(
    "encoding",
    [e for e in Encoding if e is not F32] if GPU else [Encoding.Q4_K, Encoding.Q8_0, BF16],
    ids=lambda e: e.name,
)
def test_float16_sums_neither_overflow_nor_underflow_nor_mix_rows(encoding):
    (exact, weights), x = matrix_and_weights(encoding, 32, 256), randn(ROWS, 256)
    matrix, weights = replace(exact, float16_sums=True), weights[0]
    x[4] *= 1e-3
    calm = product(matrix, x)
    assert not torch.equal(calm, product(exact, x))
    x[0] = LARGEST_ORDINARY * weights[2].sign()
    x[1] = LARGEST_ORDINARY * weights[13].sign()
    x[1, 128:] *= -1  # sums that overflow both ways
    x[2, 7] = 1e9
    x[3] = x[0].index_fill(0, torch.tensor(7, device=DEVICE), 1e6)
    actual = product(matrix, x)
    assert_near(actual, x.double() @ weights.double().T, FLOAT16)
    assert torch.equal(actual[4:], calm[4:])


def test_experts_with_float16_sums_match_the_reference():
    routed = replace(matrix_and_weights(Encoding.INT4_G32, 32, 256, 3)[0], float16_sums=True)
    weights, x = Experts(routed, matrix_and_weights(BF16, 32, 256, seed=1)[0]), randn(ROWS, 256)
    x[5] = LARGEST_ORDINARY * x[5].sign()
    routing = cuda.route(router_logits(randn(ROWS, 1, 3), randn(3), 1, 1.0), batch_of((0, 0, ROWS)))
    with listing() as gemms:
        actual = cuda.expert_swiglu(weights, activations(x), 16, routing, counters())
    assert gemms[0].problem().float16_sums
    expected = reference.expert_swiglu(weights, Activations(x), 16, routing, counters())
    assert_near(actual.values(), expected.values(), 3 * FLOAT16)


@pytest.mark.parametrize("routed", [False, True])
def test_float16_sums_spill_no_register_on_an_rtx_3090(routed, tmp_path):
    meta = torch.device("meta")
    matrix = Matrix.zeros(Encoding.Q4_K, 2048, 2048, 256 if routed else 1, meta)
    matrix, batch = replace(matrix, float16_sums=True), batch_of((0, 0, 4096))
    x = Activations.empty(4096, 2048, Counters(meta))
    with noting() as launches:
        if routed:
            routing = cuda.route(router_logits(randn(4096, 1, 256), randn(256), 8, 1.0), batch)
            cuda.expert_swiglu(Experts(matrix, None), x, 1024, routing, Counters(meta))
        else:
            cuda.matmul([matrix], x)
    (code := tmp_path / "gemm.cubin").write_bytes(nvrtc.cubin(launches[-1].kernel, 86))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", code]
    assert " STACK:0 " in subprocess.check_output(command, text=True)


def test_a_round_keeps_its_arithmetic():
    (matrix, _), x = matrix_and_weights(BF16, 16, 256), randn(2, 256)
    assert torch.equal(product(replace(matrix, float16_sums=True), x), product(matrix, x))


def test_calibration_keeps_the_bits_on_which_disk_caches_depend(tmp_path, monkeypatch):
    """Those of TF32 products and float32 sums, which F32 weights always get."""
    (matrix, weights), x, seen = matrix_and_weights(BF16, 16, 64), randn(ROWS, 64), []
    matrix, widened = replace(matrix, float16_sums=True), Matrix.zeros(F32, 16, 64, 1, DEVICE)
    widened.write(0, weights[0].float().view(torch.uint8), F32)
    monkeypatch.setattr(Runner, "calibrate", lambda *_: seen.append(product(matrix, x)))
    with started(write_laguna(tmp_path, layers=2), "cpu", kv_bits=8):
        assert torch.equal(seen[0], product(widened, x))
        assert not torch.equal(seen[0], product(matrix, x))


@pytest.mark.parametrize(
    ("name", "geforce"),
    [("NVIDIA GeForce RTX 3090", True), ("NVIDIA RTX A6000", False), ("NVIDIA H100 PCIe", False)],
)
def test_a_geforce_card_is_known_by_its_name(name, geforce, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert is_geforce(torch.device("cuda")) == geforce


@pytest.mark.parametrize(
    ("geforce", "attend", "expected"),
    [(True, "auto", True), (True, "all", False), (False, "auto", False)],
)
def test_a_geforce_card_sums_in_float16_unless_asked_to_be_exact(
    geforce, attend, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(startup, "is_geforce", lambda _: geforce)
    with started(write_laguna(tmp_path, layers=2), "cpu", kv_bits=16, attend=attend) as engine:
        assert {m.float16_sums for m in engine.runner.target.stack.routed_matrices} == {expected}
        assert ("float16 sums" in engine.summary) == expected
