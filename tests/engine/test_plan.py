"""What is planned from the headers fits, and what does not fit is refused with what would."""

import os
import re

import pytest
import torch

from shoal.bench.synthetic import write_header
from shoal.bench.synthetic_metadata import draft_writer, target_writer
from shoal.bench.synthetic_tensors import draft_tensors, target_tensors
from shoal.checkpoint import open_drafter, open_model
from shoal.checkpoint.tensors import Encoding
from shoal.engine import startup
from shoal.engine.plan import plan_memory
from shoal.engine.settings import Settings
from shoal.errors import ShoalError
from tests.engine.support import started

GIB = 2**30
XS_KV_BYTES = 10 * 2 * 8 * 128 * 2  # a token's: full layers, K and V, heads, channels, bfloat16


@pytest.fixture(scope="module")
def xs(tmp_path_factory):
    """The full-size Q4_K_M model and a BF16 drafter, as sparse files that hold only headers."""
    folder = tmp_path_factory.mktemp("xs")
    files = {
        folder / "model.gguf": (target_writer(40, 256), list(target_tensors())),
        folder / "drafter.gguf": (draft_writer(40), list(draft_tensors(Encoding.BF16))),
    }
    for path, (writer, tensors) in files.items():
        write_header(path, writer, tensors)
        os.truncate(path, path.stat().st_size + sum(tensor.nbytes + 32 for tensor in tensors))
    model = open_model(folder / "model.gguf")
    yield model, open_drafter(folder / "drafter.gguf", model.spec)
    for path in files:
        path.unlink()


def plan_for(xs, gib, **settings):
    plan = plan_memory(*xs, Settings(**settings), gpu=True, budget=int(gib * GIB))
    assert plan.nbytes <= gib * GIB
    return plan


def test_a_large_card_holds_the_whole_context_and_the_drafter_as_stored(xs):
    plan = plan_for(xs, 78)
    assert (plan.capacity.context, plan.shrink_drafter_to) == (262_144, None)
    assert plan.parts["KV pool"] == 4 * 262_144 * XS_KV_BYTES
    for part, checkpoint in zip(("weights", "drafter"), xs, strict=True):
        stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        assert stored <= plan.parts[part] <= 1.03 * stored


def test_a_24_gb_card_quantises_the_drafter_and_gives_the_rest_to_the_context(xs):
    plan = plan_for(xs, 23.5)
    assert plan.shrink_drafter_to is Encoding.Q8_0
    assert plan.parts["drafter"] == pytest.approx(462_064_896 * 34 / 32, rel=0.02)
    assert plan.capacity.pool_pages * 64 >= plan.capacity.context >= 32_768
    assert 23.5 * GIB - plan.nbytes < 64 * XS_KV_BYTES


def test_the_drafter_gives_way_only_as_far_as_the_context_asked_for_needs(xs):
    longest = plan_for(xs, 23.5).capacity.context
    plans = [plan_for(xs, 23.5, context=tokens) for tokens in (8192, longest, longest + 1)]
    assert [plan.shrink_drafter_to for plan in plans] == [None, Encoding.Q8_0, Encoding.Q4_0]


def test_a_context_that_does_not_fit_is_refused_with_the_longest_that_does(xs):
    with pytest.raises(ShoalError, match=r"262,144 tokens needs 3\d\.\d\d GiB.*23\.50") as caught:
        plan_for(xs, 23.5, context="256k")
    longest = int(re.search(r"use --context (\d+)", str(caught.value))[1])
    assert plan_for(xs, 23.5, context=longest).capacity.context == longest
    with pytest.raises(ShoalError):
        plan_for(xs, 23.5, context=longest + 1)


def test_weights_that_do_not_fit_are_refused_with_the_remedy(xs):
    with pytest.raises(ShoalError, match=r"16\.00 GiB is available.*choose a smaller model"):
        plan_for(xs, 16)


def test_a_context_beyond_the_models_is_refused(xs):
    with pytest.raises(ShoalError, match="made for at most 262,144"):
        plan_for(xs, 200, context=262_145)


def test_too_little_memory_is_found_before_anything_is_loaded(model, device, monkeypatch):
    monkeypatch.setattr(startup, "free_bytes", lambda _: 2**20)
    monkeypatch.delattr(startup, "load")
    with pytest.raises(ShoalError, match="Free some memory"), started(model, device):
        pass


def test_a_gpu_holds_no_more_than_was_planned(model, drafter, device, record_property):
    if device == "cpu":
        pytest.skip("only a GPU counts its allocations")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with started(model, device, draft=drafter, context=4352) as engine:
        parts = engine.memory()
        peak = torch.cuda.max_memory_allocated() - before
    record_property("memory", f"{peak} bytes at the peak; planned {parts}")
    assert peak <= sum(parts.values()) - parts["runtime"]
