"""The planned workspace holds every pass of the published shapes, gaps between tensors included."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.engine.rounds import Span, describe
from shoal.engine.runner import Runner
from shoal.engine.sizes import workspace_bytes
from shoal.kernels.kv_quant.layout import ColdAttentionModes
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models import layers
from shoal.models.dflash import DFlash
from shoal.models.target import Target
from shoal.quant.encoding import Encoding
from tests.engine.allocator import Allocations

pytest.importorskip("triton", reason="Triton has no build for this platform")

from shoal.kernels.cuda_backend import CudaBackend
from shoal.kernels.runtime.launch import noting
from tests.kernels.compile_for import AUTO, HALF, META, laguna, weights_of

XS = 2048, 64, 8192, 512, 8


def as_a_pause_moves(tensor, device, non_blocking, copy):
    """The meta device has no bytes to copy, and only the allocations count."""
    return torch.empty_like(tensor, device=device)


@pytest.mark.parametrize(
    ("sizes", "window", "kv"),
    [
        (XS, 512, KVConfig(4, AUTO, fast_prefill=True)),
        (XS, 512, KVConfig(4, AUTO, resident_pages=128)),
        (XS, 512, KVConfig(8, None, fast_prefill=True, resident_pages=128)),
        ((3072, 72, 12288, 1024, 10), 512, KVConfig(4, AUTO)),
        ((4096, 32, 14336, 256, 2), 4096, KVConfig(4, AUTO)),
    ],
    ids=["XS", "XS with a small pool", "XS with no key index", "S", "whole chunks tapped"],
)
def test_prefill_and_the_largest_round_fit_with_little_to_spare(sizes, window, kv, monkeypatch):
    monkeypatch.setattr(layers, "Tensor", SimpleNamespace(to=as_a_pause_moves))
    spec, draft = laguna(*sizes)
    first, sliding, _ = spec.layers
    full = replace(sliding, heads=48, window=None, rope=HALF)
    spec = replace(spec, layers=(first, *[sliding] * 3, *[full, *[sliding] * 3] * 3))
    body = replace(draft.body, layers=(replace(draft.body.layers[0], window=window),) * 6)
    draft = replace(draft, body=body, taps=(1, 4, 7, 10, 13, 15))
    target = Target(CudaBackend(), weights_of(spec, lambda _: Encoding.Q4_K), spec)
    drafter = DFlash(target, weights_of(draft, lambda _: Encoding.Q4_0), draft)
    capacity = CacheConfig(4, 262_144, 4096, 4096, 0, kv)
    runner = Runner(target, drafter, capacity, META)

    with noting(), torch.inference_mode(), Allocations() as allocations:
        for start, rows in (
            (0, 4096),
            (28_672, 4096),
            (28_672, 4095),
            (29_000, 3672),
            (29_000, 2730),  # the longest chunks with 2 and 4 splits of their cold pages
            (29_000, 1365),
            (29_000, 576),
            (65_536, 4096),
        ):
            runner.prefill(Span(0, start, [0] * rows), encodes=True, fast=kv.fast_prefill)
        for pause in range(1, len(spec.layers)):  # what follows one depends on no earlier one
            for turn in (pause, None):
                runner.prefill(Span(0, 28_672, [0] * 4096), encodes=True, layers=turn)
        shape = runner.shape(
            128, 4, 64, alternatives=True, kinds=ColdAttentionModes(True, bool(kv.attend))
        )
        runner.round(shape, torch.tensor(describe([], 128, 4), dtype=torch.int32).to(META))
    planned = workspace_bytes(spec, draft, capacity, gpu=True)
    assert allocations.fit_in(planned)
    assert not allocations.fit_in(planned * 3 // 4)


@pytest.mark.parametrize("heads", [8, 16, 32])
def test_the_splits_of_a_narrow_models_cold_pages_fit(heads):
    spec, _ = laguna(256, heads, 256, 256, 2)
    spec = replace(spec, vocab=1024, kv_heads=2, layers=(replace(spec.layers[0], heads=heads),) * 2)
    target = Target(CudaBackend(), weights_of(spec, lambda _: Encoding.Q4_K), spec)
    capacity = CacheConfig(1, 8192, 128, 4096, 0, KVConfig(4, None))
    runner = Runner(target, None, capacity, META)
    with noting(), torch.inference_mode(), Allocations() as allocations:
        for rows in (576, 1024, 2048, 4096):
            runner.prefill(Span(0, 4096, [0] * rows), encodes=False)
    assert allocations.fit_in(workspace_bytes(spec, None, capacity, gpu=True))
