"""Launch shapes are timed once, and the choice changes no bit."""

from contextlib import nullcontext

import pytest
import torch

from shoal.kernels.batch import Activations, DeferredMatmul
from shoal.kernels.gemm import autotune, launch_shapes
from shoal.kernels.gemm.launcher import launch_gemm, listing
from shoal.kernels.runtime import sms
from shoal.kernels.runtime.launch import noting
from shoal.progress import silent
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Experts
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

Q4_K, Q6_K, BF16 = Encoding.Q4_K, Encoding.Q6_K, Encoding.BF16


def products_of(kind, encoding, rows):
    """A function that takes some, and gives their results."""
    values, gain = randn(rows, 1280), randn(48)
    values[0, 3] = 1e6
    x, dense = activations(values), matrix_and_weights(encoding, 48, 1280)[0]
    if kind == "dense":
        stream, projection = randn(rows, 48), DeferredMatmul(dense, x)
        return lambda: cuda.project_onto(stream, projection, gain, 1e-6, counters())[1].values()
    weights = Experts(matrix_and_weights(Q6_K, 48, 1280, 2)[0], dense)
    routing = cuda.route(router_logits(randn(rows, 1, 2), randn(2), 1, 1.0), batch_of((0, 0, rows)))
    if kind == "down":
        stream, pairs = randn(rows, 48), activations(values.repeat_interleave(2, 0))
        projection = DeferredMatmul(weights, pairs, routing)
        return lambda: cuda.project_onto(stream, projection, gain, 1e-6, counters())[1].values()
    return lambda: cuda.expert_swiglu(weights, x, 24, routing, counters()).values()


ON_A_GPU = [("experts", Q4_K, 1), ("experts", BF16, 3), ("dense", BF16, 1), ("experts", Q4_K, 300)]


@pytest.mark.parametrize(
    ("kind", "encoding", "rows"),
    [("dense", Q4_K, 9), ("experts", Q6_K, 2), ("down", Q4_K, 1), *ON_A_GPU * GPU],
)
def test_every_candidate_gives_the_same_bits(kind, encoding, rows, monkeypatch):
    take = products_of(kind, encoding, rows)
    with listing() as gemms:
        expected = take()
    problem = gemms[0].problem()
    first, *others = launch_shapes.candidates(problem)
    assert others
    for shape in others:
        monkeypatch.setitem(launch_shapes.chosen, problem, shape)
        assert torch.equal(take(), expected), f"{shape} differs from {first}"


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_every_prefill_shape_gives_the_same_bits(kind, monkeypatch):
    """Of 40 experts, some get no row, most a few, and two more than any block holds."""
    x, dense = activations(randn(200, 256)), matrix_and_weights(BF16, 32, 256)[0]
    weights = Experts(matrix_and_weights(Encoding.INT4_G32, 32, 256, 40)[0], dense)
    bias = torch.cat([-torch.ones(30), torch.zeros(9), torch.ones(1)]).to(DEVICE)
    routing = cuda.route(router_logits(randn(200, 1, 40), bias, 2, 1.0), batch_of((0, 0, 200)))

    def take(ops=cuda, x=x):
        if kind == "dense":
            return ops.matmul([dense], x)
        return ops.expert_swiglu(weights, x, 16, routing, counters()).values()

    with listing() as gemms:
        expected = take()
    assert_near(expected, take(reference, Activations(x.values())), 6e-3)
    problem = gemms[0].problem()
    large = [problem._replace(bands=1024, max_rows=n) for n in launch_shapes.ROW_CLASSES[-2:]]
    for shape in {shape for each in large for shape in launch_shapes.candidates(each)}:
        monkeypatch.setitem(launch_shapes.chosen, problem, shape)
        assert torch.equal(take(), expected), shape


@pytest.mark.parametrize(("count", "expected"), [(132, (18, 1)), (82, (6, 2))])
def test_a_single_rows_down_projection_has_large_blocks_only_if_all_run_at_once(
    count, expected, monkeypatch
):
    monkeypatch.setattr(sms, "_held", count)
    xs = launch_shapes.GemmProblem((Q4_K, Q4_K), 128, 512, 1, True, 1, False, False, False, 9)
    assert launch_shapes.candidates.__wrapped__(xs)[0] == expected


@pytest.mark.parametrize(
    ("kind", "rows", "expected"),
    [("experts", 2, True), ("experts", 16, True), ("experts", 17, False), ("dense", 2, False)],
)
def test_l2_is_told_to_drop_only_weights_that_are_read_once(kind, rows, expected):
    with noting():
        take = products_of(kind, Q4_K, rows)
    with noting() as launches:
        take()
    assert dict(launches[0].kernel.constants).get("READS_ONCE", False) == expected


def test_a_single_rows_down_projection_is_timed_in_each_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(launch_shapes, "chosen", {})
    timed, time_us = [], autotune.time_us

    def fewer_warps_win(trials, shape):
        if GPU:
            assert time_us(trials, shape) > 0
        launch_gemm(trials[0], shape)
        assert trials[0].epilogue.out.isfinite().all()
        timed.append(shape)
        return shape.warps

    monkeypatch.setattr(autotune, "time_us", fewer_warps_win)
    monkeypatch.setattr(autotune, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "RTX 3090")
    take = products_of("down", Q4_K, 1)
    with listing() as gemms:
        take()
    autotune.tune(gemms, nullcontext, silent)
    with noting() as launches:
        take()
    assert timed == [(10, 1), (5, 2)]  # two experts of five pieces, in one turn or two
    assert [(each.name, each.kernel.threads) for each in launches] == [("combine", 5 * 32)]


@pytest.fixture
def tuned_on(tmp_path, monkeypatch):
    """Tunes one gemm on a card whose candidates take the given times. Gives the chosen place."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(autotune, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(autotune, "compile_ahead", lambda *_: None)
    with listing() as gemms:
        products_of("experts", Q6_K, 2)()
    problem = gemms[0].problem()
    shapes = launch_shapes.candidates(problem)

    def tune(card, times):
        monkeypatch.setattr(launch_shapes, "chosen", {})
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
        monkeypatch.setattr(autotune, "time_us", lambda _, s: times.get(shapes.index(s), 20))
        autotune.tune(gemms, nullcontext, silent)
        return shapes.index(launch_shapes.shape_for(problem))

    return tune


def test_the_quickest_is_kept_for_that_card_and_not_timed_again(tuned_on):
    assert tuned_on("RTX 3090", {0: 10, 2: 9}) == 2
    assert tuned_on("RTX 3090", None) == 2
    assert tuned_on("RTX 4090", {0: 10, 1: 9}) == 1


def test_a_share_of_a_card_has_shapes_of_its_own(tuned_on, monkeypatch):
    monkeypatch.setattr(sms, "_card_sms", lambda: 132)
    for held, times, expected in ((None, {2: 9}, 2), (80, {1: 9}, 1), (None, None, 2)):
        monkeypatch.setattr(sms, "_held", held)
        assert tuned_on("H100", times) == expected


def test_a_gain_within_noise_does_not_displace_the_first(tuned_on):
    assert tuned_on("RTX 3090", {0: 10, 1: 9.98}) == 0


def test_a_remembered_shape_that_is_no_candidate_is_timed_again(tuned_on, tmp_path):
    tuned_on("RTX 3090", {0: 10, 2: 9})
    record = tmp_path / "shoal" / "launch-shapes.json"
    record.write_text(record.read_text().replace("warps=", "warps=9"))
    assert tuned_on("RTX 3090", {0: 10, 1: 9}) == 1
