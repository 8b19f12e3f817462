"""How many bytes each part of an engine takes."""

from __future__ import annotations

from functools import cache, partial

import torch

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.checkpoint.spec import DraftSpec, ModelSpec
from shoal.core import MAX_ROUND_ROWS, PAGE_TOKENS
from shoal.kernels.backend import TorchBackend
from shoal.kernels.kv_quant.layout import (
    COLD_SPLITS,
    MAX_SPLIT_QUERIES,
    SCAN_BYTES,
    PageFormat,
    staged_heads,
)
from shoal.kernels.sampling.state import SamplerState
from shoal.kv.config import CacheConfig
from shoal.kv.device.cache import KVCache
from shoal.kv.host import STAGING_BYTES
from shoal.kv.prefix.storage import block_bytes
from shoal.models.dflash import DFlash
from shoal.models.expert_cache import staging_bytes
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import aligned, cdiv

CUDA_CONTEXT_BYTES = 640 * 2**20  # taken before free memory can be asked for
GRAPH_BYTES = 128 * 2**20  # loaded kernels and instantiated graphs
EXCHANGE_BYTES = 384 * 2**20  # for NCCL's kernels and buffers: an allowance, not a measurement
_SIDE_STREAM_BYTES = 96 * 2**20  # an expert cache's second stream, and its branches in the graphs
_GAPS = 1.08  # between tensors; a test holds it to a model of the allocator
ROUNDING_BYTES = 62 * 2**20  # PyTorch takes memory in blocks of 2 and 20 MiB
_TABLE_BYTES = 2 * 2**20  # for all the tensors that are too small to count
_BLOCK_BYTES = 2 * 2**20
_META = torch.device("meta")


class Sizes:
    """Measures by building the model and its caches on the meta device, so it cannot drift."""

    def __init__(
        self, checkpoint: Checkpoint, drafter: DraftCheckpoint | None, gpu: bool,
        taps_for: DraftSpec | None = None,
    ) -> None:  # fmt: skip
        """`taps_for` is a drafter on another card, whose taps pass through this one."""
        self._spec, self._drafter, self._gpu = checkpoint.spec, drafter, gpu
        self._tapping = drafter.spec if drafter else taps_for
        self._ops = TorchBackend()
        self._ops.kv_type = torch.bfloat16 if gpu else torch.float32
        weights = WeightLoader(checkpoint.tensors, _META, widen=not gpu)
        self._target = Target(self._ops, weights, checkpoint.spec)
        self._weights = weights.nbytes
        movable = gpu and self._target.has_embedding and not self._target.tied
        self._embedding_bytes = self._target.embedding.bands.nbytes if movable else 0
        self._drafters: dict[Encoding | None, int] = {}
        self._routed = self._target.stack.routed_matrices
        self.experts = self._routed[0].experts if self._routed else 0  # in each layer
        self.expert_bytes = cache(self._expert_bytes)
        self._staging_bytes = cache(partial(staging_bytes, checkpoint.tensors))

    def parts(
        self, capacity: CacheConfig, shrink_to: Encoding | None, lean: bool = False,
        slots: int | None = None,
    ) -> dict[str, int]:  # fmt: skip
        """On the device. A `lean` plan leaves the embedding in RAM, unless it is also the head.

        With `slots`, only that many of each layer's experts stay on it.
        """
        kv = KVCache(self._spec, capacity, self._ops, _META)
        cold, rings = kv.full.cold, kv.ring_bytes
        parts = {"weights": self._weights - self._embedding_bytes * lean}
        if slots is not None:
            parts["weights"] -= self.expert_bytes(self.experts)
            parts["expert cache"] = self.expert_bytes(slots)
            parts["expert staging"] = sum(self._staging_bytes(slots).values())
        if self._drafter:
            parts["drafter"] = self._drafter_bytes(self._drafter, shrink_to)
            rings += KVCache(self._drafter.spec.body, capacity, self._ops, _META).ring_bytes
        if self._gpu:
            parts["runtime"] = CUDA_CONTEXT_BYTES + GRAPH_BYTES + ROUNDING_BYTES
            parts["runtime"] += _SIDE_STREAM_BYTES * (slots is not None)
            parts["staging"] = STAGING_BYTES
        if self._gpu and self._spec.ranks > 1:
            parts["exchange"] = EXCHANGE_BYTES
        parts["KV pool"] = cold.all.pool.nbytes
        if cold.all.keys is not None:
            parts["key index"] = cold.all.keys.nbytes
        parts |= {"hot pages": kv.full.hot_bytes + cold.table_bytes, "rings": rings}
        sampler = SamplerState.bytes_for(capacity.slots + 1, self._spec.vocab)
        parts["tables"] = sampler + _TABLE_BYTES * self._gpu
        workspace = workspace_bytes(self._spec, self._tapping, capacity, self._gpu)
        return parts | {"workspace": workspace}

    def block_bytes(self, capacity: CacheConfig) -> int:
        """Of one block of the prefix cache."""
        return block_bytes(KVCache(self._spec, capacity, self._ops, _META))

    def paged_bytes(self, capacity: CacheConfig, lean: bool) -> int:
        """On the host: every record, if the pool cannot hold them all, and a lean embedding."""
        cold = KVCache(self._spec, capacity, self._ops, _META).full.cold.all
        return cold.home.nbytes * cold.paging + self._embedding_bytes * lean

    def _expert_bytes(self, count: int) -> int:
        """Of so many experts in every layer."""
        return sum(aligned(matrix.with_room_for(count).bands.nbytes) for matrix in self._routed)

    def _drafter_bytes(self, drafter: DraftCheckpoint, shrink_to: Encoding | None) -> int:
        if shrink_to not in self._drafters:
            weights = WeightLoader(drafter.tensors, _META, widen=not self._gpu, shrink_to=shrink_to)
            DFlash(self._target, weights, drafter.spec)
            self._drafters[shrink_to] = weights.nbytes
        return self._drafters[shrink_to]


def workspace_bytes(
    spec: ModelSpec, drafter: DraftSpec | None, capacity: CacheConfig, gpu: bool
) -> int:
    """The larger of what a prefill pass and a round hold at once."""
    chunk = capacity.chunk_tokens
    row, heads = _row_bytes(spec, gpu), max(layer.heads for layer in spec.layers)
    prefill = max(chunk * row, _cold_attention_bytes(spec, capacity, gpu))
    if drafter:
        windows = [layer.window or chunk for layer in drafter.body.layers]
        tapped = min(chunk, max(windows) + 2 * PAGE_TOKENS)
        prefill += tapped * 4 * len(drafter.taps) * spec.hidden_size
        # To encode them: the taps twice, the features twice, and an input for each layer.
        vectors = 2 * chunk + tapped * (2 * len(drafter.taps) + 2 + len(windows))
        prefill = max(prefill, vectors * 4 * spec.hidden_size)
    scanned = 4 * heads * 2 * capacity.context // PAGE_TOKENS
    logits = 3 * 4 * spec.vocab  # and the sampler's two scores for each token
    splits = 128 * heads * max(spec.head_dim, 64)
    rounds = MAX_ROUND_ROWS * (row + max(2 * logits, scanned + splits))
    return _BLOCK_BYTES * cdiv(int(max(prefill, rounds) * _GAPS), _BLOCK_BYTES)


def _cold_attention_bytes(spec: ModelSpec, capacity: CacheConfig, gpu: bool) -> int:
    """What a chunk holds while it attends to cold pages."""
    kv, pages = capacity.kv, cdiv(capacity.context, PAGE_TOKENS)
    coding, extra = PageFormat(kv.bits, spec.head_dim, 2 if gpu else 4), 0
    if kv.resident_pages and kv.resident_pages < capacity.pool_pages:
        extra = staged_heads(coding, spec.kv_heads, pages) * pages * coding.record_bytes
    if kv.chunk_pattern(capacity.context, kv.fast_prefill).selects:
        index = (
            0 if kv.is_indexed(capacity.context) else spec.kv_heads * pages * coding.key_bytes(4)
        )
        extra = max(extra, SCAN_BYTES + index)
    heads = max((layer.heads for layer in spec.layers if not layer.window), default=0)
    # Two bfloat16 vectors a head: the query, and the result over the cold pages. The result over
    # the hot pages and the int8 query fit in the memory that QKV's float32 sums have left.
    row = 4 * heads * coding.width + 4 * (heads + 2 * spec.kv_heads) * spec.head_dim
    row += 3 * 4 * spec.hidden_size  # the stream's share, as in `_row_bytes`
    chunk = capacity.chunk_tokens
    most = chunk * row
    # With splits, the results over the cold pages are too large for that gap, which then goes
    # partly unused. A shorter chunk has more splits, so it may be the largest.
    for splits in COLD_SPLITS:
        rows = min(chunk, MAX_SPLIT_QUERIES // (splits * heads or 1))
        most = max(most, rows * (row + (splits + 1) * heads * (2 * coding.width + 4)))
    return most + extra if gpu else 0


def _row_bytes(spec: ModelSpec, gpu: bool) -> int:
    """A bound on one row's activations: the stream's, the larger kind of block's, and gaps."""
    heads, part = (
        max(layer.heads for layer in spec.layers),
        spec.hidden_size // 2 if gpu else spec.hidden_size,
    )
    attention = (2 * heads + 4 * spec.kv_heads) * spec.head_dim
    mlp = max(
        layer.experts.per_token * (layer.mlp_width + part)
        if layer.experts
        else layer.mlp_width + spec.hidden_size
        for layer in spec.layers
    )
    exchanged = 3 if spec.ranks > 1 else 0  # a rank's own sum, what it receives, and the total
    return 4 * (max(attention, mlp + 3 * spec.hidden_size) + (3 + exchanged) * spec.hidden_size)
