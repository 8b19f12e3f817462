"""The persistent kernel gives the bits of the separate launches, and is taken where it fits."""

from dataclasses import replace

import pytest
import torch

from shoal.checkpoint.spec import ExpertsSpec
from shoal.distributed.communicator import Unconnected
from shoal.engine.self_check.comparison import Comparison
from shoal.kernels.batch import DeferredMatmul, RouterLogits, TailWeights
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kernels.persistent import layer_tail
from shoal.kernels.runtime import nvrtc
from shoal.models.expert_cache import ExpertCacheConfig
from shoal.models.target import Target
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Experts
from tests.kernels.compile_for import (
    granite_moe,
    laguna,
    packed_experts,
    q4_k_m,
    q5_k_with_f16_attention,
    weights_of,
)
from tests.kernels.support import activations, batch_of, cuda, matrix_and_weights, randn

HIDDEN, ATTENDED, WIDTH, EXPERTS, EPS = 512, 512, 256, 32, 1e-6
F32, BF16, INT4 = Encoding.F32, Encoding.BF16, Encoding.INT4_G32
Q4_K, Q6_K = Encoding.Q4_K, Encoding.Q6_K
XS, S = laguna(2048, 64, 8192, 512, 8)[0], laguna(3072, 72, 12288, 1024, 10)[0]
INT4_EXPERTS = packed_experts(INT4, INT4)


def random_weights(router, routed, rest, wide):
    def matrix(encoding, rows, columns, experts=1):
        return matrix_and_weights(encoding, rows, columns, experts, seed=rows + experts)[0]

    def experts(encodings, *shape):
        return Experts(matrix(encodings[0], *shape, EXPERTS), matrix(encodings[1], *shape))

    qkv = [matrix(wide or rest, 128, HIDDEN), matrix(rest, 420, HIDDEN)]
    return TailWeights(
        replace(matrix(rest, HIDDEN, ATTENDED), scale=0.7), 1 + randn(HIDDEN) / 10,
        matrix(router, EXPERTS, HIDDEN), randn(EXPERTS) / 50, ExpertsSpec(EXPERTS, 3, 2.5),
        experts((routed, rest), 2 * WIDTH, HIDDEN),
        experts((wide or routed, wide or rest), HIDDEN, WIDTH), 1 + randn(HIDDEN) / 10,
        qkv if wide else [matrix(rest, 548, HIDDEN)],
    )  # fmt: skip


def separately(stream, attended, weights, batch):
    output, mlp_norm, router, bias, spec, gate_up, down, next_norm, qkv = weights
    counters = batch.counters
    stream, x = cuda.project_onto(stream, DeferredMatmul(output, attended), mlp_norm, EPS, counters)
    logits = RouterLogits(cuda.matmul([router], x), bias, spec)
    hidden, routing = cuda.route_swiglu(gate_up, x, WIDTH, logits, batch)
    experts = DeferredMatmul(down, hidden, routing)
    stream, x = cuda.project_onto(stream, experts, next_norm, EPS, counters)
    return stream, *routing[:2], cuda.matmul(qkv, x)


@pytest.mark.parametrize(
    ("encodings", "blocks"),
    [((F32, Q4_K, Q4_K, Q6_K), 3), ((BF16, INT4, BF16, None), 9)],
    ids=["Q4_K_M, several pieces a warp", "INT4, a block with no band"],
)
def test_it_gives_the_bits_of_separate_launches(encodings, blocks, monkeypatch):
    monkeypatch.setattr(layer_tail, "multiprocessors", lambda: blocks)
    weights, stream, values = random_weights(*encodings), randn(1, HIDDEN), randn(1, ATTENDED)
    ops, comparison, batch = CudaBackend(), Comparison(), batch_of((0, 5, 1))

    def assert_same(batch, counters):
        attended = activations(values)
        summed, routing, qkv, counters = ops.layer_tail(
            stream, attended, weights, EPS, batch, counters
        )
        expected = separately(stream, attended, weights, batch)
        assert all(map(torch.equal, (summed, *routing[:2], qkv), expected))
        return counters

    with comparison.watching(ops):
        counters = assert_same(batch, batch.counters)
    assert list(comparison.worst) == ["layer_tail"] and comparison.wrong == {}
    counters = assert_same(batch_of(dead=1, empty_spans=1), counters)

    values[0, 5] = 1e5  # an outlier in the input of every matmul
    weights.mlp_norm[[7, 200]], weights.next_norm[33] = 1e6, 3e6
    counters = assert_same(batch, counters)

    weights.mlp_norm[9] = torch.nan
    broken = ops.layer_tail(stream, activations(values), weights, EPS, batch, counters)
    assert broken.next_qkv.isnan().all()


def tails(spec, encoding, experts=None, *group):
    return Target(cuda, weights_of(spec, encoding, experts), spec, *group).stack.tails


@pytest.mark.parametrize(
    ("sms", "taken"), [(28, False), (82, True), (84, True), (128, True), (170, True), (188, True)]
)
@pytest.mark.parametrize(("spec", "encoding"), [(XS, q4_k_m), (S, INT4_EXPERTS)], ids=["XS", "S"])
def test_large_cards_take_it_between_two_layers(spec, encoding, sms, taken, monkeypatch):
    monkeypatch.setattr(layer_tail, "multiprocessors", lambda: sms)
    assert list(tails(spec, encoding)) == [1] * taken


def test_what_it_does_not_suit_keeps_separate_launches(monkeypatch):
    monkeypatch.setattr(layer_tail, "multiprocessors", lambda: 82)
    assert not tails(XS, q5_k_with_f16_attention)
    assert not tails(XS, q4_k_m, ExpertCacheConfig(100))
    assert not tails(XS, q4_k_m, None, Unconnected(2))
    assert not tails(replace(XS, hidden_size=1024), q4_k_m)
    assert not tails(replace(granite_moe(), hidden_size=2048), q4_k_m)
    assert not tails(laguna(4096, 64, 8192, 2048, 12)[0], q4_k_m)  # for want of shared memory
    monkeypatch.setattr(nvrtc, "_OVERLAP_ASKED", True)
    assert not tails(XS, q4_k_m)
