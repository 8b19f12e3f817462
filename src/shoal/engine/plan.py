"""What will fit, worked out from the file headers before anything is loaded."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.checkpoint.spec import ModelSpec
from shoal.checkpoint.tensors import Encoding
from shoal.engine.settings import Settings
from shoal.errors import ShoalError
from shoal.kernels.batch import MAX_ROUND_ROWS, PAGE_TOKENS
from shoal.kernels.matrix import cdiv
from shoal.kernels.twins import Twins
from shoal.kv.cache import Capacity, KVCache
from shoal.kv.host import STAGING_BYTES
from shoal.models.dflash import DFlash
from shoal.models.target import Target
from shoal.models.weights import Weights

CUDA_CONTEXT_BYTES = 640 * 2**20  # taken before free memory can be asked for
GRAPH_BYTES = 192 * 2**20  # loaded kernels and instantiated graphs
_GPU_CHUNK_TOKENS, _CPU_CHUNK_TOKENS = 4096, 512
_AMPLE_CONTEXT, _LEAST_CONTEXT = 32768, 1024
_META = torch.device("meta")


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    shrink_drafter_to: Encoding | None
    parts: Mapping[str, int]  # bytes

    @property
    def nbytes(self) -> int:
        return sum(self.parts.values())


def plan_memory(
    checkpoint: Checkpoint, drafter: DraftCheckpoint | None, settings: Settings, *,
    gpu: bool, budget: int,
) -> MemoryPlan:  # fmt: skip
    """The longest context up to the one wanted, then the largest pool, within `budget` bytes."""
    spec, asked = checkpoint.spec, settings.context_tokens
    if asked and asked > spec.max_context:
        raise ShoalError(
            f"--context is {asked:,} tokens, but {checkpoint.name} was made for at most "
            f"{spec.max_context:,}. Ask for that or fewer."
        )
    wanted = asked or spec.max_context
    # A quantised drafter is accepted a little less often, so it gives way only as far as needed.
    choices = [(None, wanted), (Encoding.Q8_0, _AMPLE_CONTEXT), (Encoding.Q4_0, _LEAST_CONTEXT)]
    for encoding, enough in choices if gpu and drafter else [(None, _LEAST_CONTEXT)]:
        sizes = _Sizes(checkpoint, drafter, encoding, settings.max_concurrent, gpu)
        context = bisect_right(range(1, wanted + 1), budget, key=sizes.least_bytes)
        if context >= (asked or min(enough, wanted)):
            least = cdiv(context, PAGE_TOKENS)
            pools = range(least, least * settings.max_concurrent + 1)
            fit = bisect_right(pools, budget, key=lambda n: sizes.plan(context, n).nbytes)
            return sizes.plan(context, pools[fit - 1])

    tokens = asked or min(_LEAST_CONTEXT, wanted)
    remedies = ["Free some memory", *(["raise --vram"] if gpu and settings.vram else [])]
    if settings.max_concurrent > 1:
        remedies.append("lower --max-concurrent")
    if drafter:
        remedies.append("use --draft none")
    last = f"use --context {context}" if context >= _LEAST_CONTEXT else "choose a smaller model"
    raise ShoalError(
        f"{checkpoint.name} with a context of {tokens:,} tokens needs "
        f"{sizes.least_bytes(tokens) / 2**30:.2f} GiB of {'GPU ' if gpu else ''}memory, and "
        f"{budget / 2**30:.2f} GiB is available. {', '.join(remedies)}, or {last}."
    )


def with_host_cache(plan: MemoryPlan, settings: Settings, free_ram: int) -> MemoryPlan:
    """The plan with its cap on the host store, given the RAM that the rest of it leaves."""
    asked = settings.cache_ram_bytes
    if asked and asked > free_ram:
        raise ShoalError(
            f"--cache-ram is {asked / 2**30:.2f} GiB, and {free_ram / 2**30:.2f} GiB of RAM is "
            "available. Ask for less, or leave it unset."
        )
    host_bytes = free_ram // 4 if asked is None else asked
    return replace(plan, capacity=plan.capacity._replace(host_bytes=host_bytes))


class _Sizes:
    """Measures by building the model and its caches on the meta device, so it cannot drift."""

    def __init__(
        self, checkpoint: Checkpoint, drafter: DraftCheckpoint | None, shrink_to: Encoding | None,
        slots: int, gpu: bool,
    ) -> None:  # fmt: skip
        self._spec, self._drafter = checkpoint.spec, drafter
        self._shrink_to, self._slots, self._gpu = shrink_to, slots, gpu
        weights = Weights(checkpoint.tensors, _META, widen=not gpu)
        target = Target(Twins(), weights, checkpoint.spec)
        self._fixed = {"weights": weights.nbytes}
        if drafter:
            weights = Weights(drafter.tensors, _META, widen=not gpu, shrink_to=shrink_to)
            DFlash(target, weights, drafter.spec)
            self._fixed["drafter"] = weights.nbytes
        if gpu:
            self._fixed["runtime"] = CUDA_CONTEXT_BYTES + GRAPH_BYTES
            self._fixed["staging"] = STAGING_BYTES

    def least_bytes(self, context: int) -> int:
        return self.plan(context, cdiv(context, PAGE_TOKENS)).nbytes

    def plan(self, context: int, pool_pages: int) -> MemoryPlan:
        chunk = min(_GPU_CHUNK_TOKENS if self._gpu else _CPU_CHUNK_TOKENS, context)
        capacity = Capacity(self._slots, context, pool_pages, chunk)
        specs = [self._spec, *([self._drafter.spec.body] if self._drafter else [])]
        kv_type = torch.bfloat16 if self._gpu else torch.float32
        caches = [KVCache(spec, capacity, kv_type, _META) for spec in specs]
        taps = len(self._drafter.spec.taps) if self._drafter else 0
        row = _row_bytes(self._spec) + 4 * taps * self._spec.width
        logits = 3 * 4 * self._spec.vocab  # and the sampler's two scores for each token
        parts = {
            "KV pool": caches[0].pool_bytes,
            "rings": sum(cache.ring_bytes for cache in caches),
            "workspace": chunk * row + MAX_ROUND_ROWS * 2 * (row + logits) + self._slots * logits,
        }
        return MemoryPlan(capacity, self._shrink_to, self._fixed | parts)


def _row_bytes(spec: ModelSpec) -> int:
    """A bound on one row's activations: one of each tensor, as the allocator keeps freed blocks."""
    attention = max(2 * spec.kv_heads + 3 * layer.heads for layer in spec.layers) * spec.head_dim
    mlp = max(
        (layer.experts.chosen + 1 if layer.experts else 1) * (layer.mlp_width + spec.width)
        for layer in spec.layers
    )
    return 4 * (attention + mlp + 5 * spec.width)
