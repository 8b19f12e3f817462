"""The kernel check reaches every operation, passes right kernels and catches wrong ones."""

import re

import pytest
import torch

from shoal.doctor.checkup import compared
from shoal.doctor.drive import SHORT, Drive, EveryEncoding, compare_kernels
from shoal.engine.self_check.comparison import OPERATIONS, Comparison, replaced
from shoal.kernels.attention import reference as attention_reference
from shoal.kernels.backend import TorchBackend
from shoal.progress import silent
from shoal.quant.encoding import Encoding
from shoal.synthetic.tiny import TINY_MODELS, TinySize
from tests.conftest import GPU, needs_gpu

CPU = torch.device("cpu")
SMALL = TinySize(256, 64, 1, (2, 2), 128, 4, 2, block=2)


def driven(*which, size=SMALL, **kernels):
    """The references stand in for the kernels, but for those given."""
    ops, comparison = TorchBackend(), Comparison()
    vars(ops).update(kernels, kv_type=torch.bfloat16)
    for model in which:
        drive = Drive(model, size, ops, CPU, comparison)
        with comparison.watching(ops):
            drive.run()
    return comparison


def test_the_tiny_models_reach_every_operation():
    comparison = driven(*TINY_MODELS)
    assert comparison.unreached == [] and comparison.wrong == {}
    assert compared("kernels", lambda: comparison, whole=True).status == "ok"


@pytest.mark.parametrize(
    "broken", [Encoding.F32, Encoding.IQ2_S, Encoding.NVFP4], ids=lambda encoding: encoding.name
)
def test_a_wrong_decoder_of_any_encoding_is_caught_and_named(broken):
    def matmul(weights, x):
        return TorchBackend.matmul(weights, x) * (1.1 if weights[0].encoding is broken else 1)

    ops, comparison = TorchBackend(), Comparison()
    ops.matmul = matmul
    with comparison.watching(ops):
        EveryEncoding(ops, CPU, comparison).run()
    assert f"rows of {broken.name} weights" in str(comparison.wrong["matmul"])


def test_an_operation_that_was_never_reached_fails_the_check():
    check = compared("kernels", lambda: driven(TINY_MODELS[2]), whole=True)
    assert check.status == "failed"
    assert re.search("never reached expert_swiglu, route_swiglu, .*open_blocks", check.found)


def test_each_kind_of_wrong_kernel_is_caught_and_no_other_is_blamed(monkeypatch):
    def matmul(weights, x, **options):  # in one row of a prefill
        out = TorchBackend.matmul(weights, x, **options)
        out[200:201] *= 1.05
        return out

    def swiglu(*args):  # leaves rubbish in a live row's last value
        out = TorchBackend.swiglu(*args)
        if len(out.planes) == 16:
            out.planes[2, -1] = 3e4
        return out

    def route(scores, batch):  # ignores the bias
        return TorchBackend.route(scores._replace(bias=0 * scores.bias), batch)

    def rope(*args):  # right results, and a stray write
        queries = TorchBackend.rope(*args)
        args[-1].pool[1, 0, -1, 5] += 1
        return queries

    def quantise_pages(source, cold, slot, first, count):  # skips the balance
        TorchBackend.quantise_pages(
            source, cold._replace(balance=cold.balance**0), slot, first, count
        )

    def quantise_chunk(source, cold, batch):  # skips it too
        TorchBackend.quantise_chunk(source, cold._replace(balance=cold.balance**0), batch)

    def attend_prefill(queries, near, cold, pattern, batch):  # takes the latest pages for the best
        return TorchBackend.attend_prefill(
            queries, near, cold, pattern._replace(selects=False), batch
        )

    def attend_paged(*args):  # picks the earliest pages
        def earliest(query, hot_keys, keys, frames, count, cold):
            return frames[:count].expand(len(keys), -1)

        with monkeypatch.context() as patch:
            patch.setattr(attention_reference, "pick", earliest)
            return TorchBackend.attend_paged(*args)

    def accept(batch, chosen, counts):  # does not count the new tokens
        return TorchBackend.accept(batch, chosen, counts.clone())

    def sample(logits, batch, state):  # ignores the grammar
        return TorchBackend.sample(logits, batch, state._replace(masks=state.masks | -1))

    def fetch(cold, moves):  # moves no bytes
        TorchBackend.fetch(cold._replace(pool=cold.pool.clone()), moves)

    planted = {f.__name__: f for f in (matmul, swiglu, route, rope, quantise_pages, attend_paged)}
    planted |= {f.__name__: f for f in (quantise_chunk, attend_prefill, accept, sample, fetch)}
    comparison = driven(TINY_MODELS[0], **planted)
    assert comparison.wrong.keys() == planted.keys()
    check = compared("kernels", lambda: comparison)
    assert check.status == "failed"
    assert "matmul: result is off by 0.05 (limit 0.015) in a prefill of" in check.found


def test_split_sums_dead_rows_and_near_ties_raise_no_alarm():
    def matmul(weights, x, split=True):
        out = TorchBackend.matmul(weights, x)
        return torch.cat([out + 3, 0 * out - 3], 1) if split else out

    def expert_swiglu(weights, x, width, routing, counters):
        out = TorchBackend.expert_swiglu(weights, x, width, routing, counters)
        out.planes[routing.topk_weights.flatten() == 0] = torch.nan
        return out

    def route(scores, batch):  # as if it made its own logits in float16
        rounded = scores.logits * (1 + 2e-3 * torch.randn_like(scores.logits))
        routing = TorchBackend.route(scores._replace(logits=rounded), batch)
        ties.append((routing.ids.sum(1) != TorchBackend.route(scores, batch).ids.sum(1)).sum())
        return routing

    torch.manual_seed(0)
    ties, size = [], SMALL._replace(experts=16, chosen=4)
    comparison = driven(
        TINY_MODELS[0], size=size, matmul=matmul, expert_swiglu=expert_swiglu, route=route
    )
    assert sum(ties) > 0
    assert comparison.wrong == {}


@pytest.mark.skipif(GPU, reason="the whole check runs instead")
def test_the_real_kernels_pass_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton", reason="Triton has no build for this platform")
    from shoal.kernels.attention import paged
    from shoal.kernels.cuda_backend import CudaBackend

    settings = "kv_type", "share_type", "takes_layer_tail"  # which launch nothing
    assert {name for name in vars(CudaBackend) if name[0] != "_"} <= {*OPERATIONS, *settings}
    monkeypatch.setattr(paged, "_SPLITS", 2)  # it is slow for each program
    ops, comparison = CudaBackend(), Comparison()
    drive = Drive(TINY_MODELS[0], SMALL, ops, CPU, comparison)
    with replaced(ops, lambda name: getattr(TorchBackend, name)):
        drive.passes.prefill(1, drive.text, 0, SHORT)
    with comparison.watching(ops):
        drive.passes.round(drive.spans(0, 1)[1:], rows=2)
    assert comparison.wrong == {}
    assert 0 < max(finding.ratio for finding in comparison.worst.values()) < 1


@needs_gpu
def test_the_whole_check_passes_on_a_gpu():
    from shoal.kernels.runtime.sms import multiprocessors

    comparison = compare_kernels(torch.device("cuda", 0), silent)
    assert comparison.wrong == {} and comparison.unreached == []
    assert ("layer_tail" in comparison.worst) == (multiprocessors() >= 64)
