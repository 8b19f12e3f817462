"""The DFlash drafter: a few dense layers that fill a block of masked positions in one pass.

Its keys and values for past tokens come from the target's residual stream, and it borrows the
target's embedding and head.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shoal.checkpoint.spec import DraftSpec
from shoal.kernels.batch import Batch
from shoal.kv.device.layer import LayerCache
from shoal.models.layers import Stack
from shoal.models.loader import WeightLoader
from shoal.models.target import Target


class DFlash:
    def __init__(self, target: Target, weights: WeightLoader, spec: DraftSpec) -> None:
        self.target, self.ops, self.spec = target, target.ops, spec
        self.tap_norms = self.context_norms = None
        if spec.context_norms:
            layers = range(len(spec.body.layers))
            self.tap_norms = weights.vectors(*(f"aux_norm.{i}" for i in range(len(spec.taps))))
            self.context_norms = weights.vectors(*(f"blk.{i}.attn_norm" for i in layers))
        self.fuse = weights.linear("fc")
        self.feature_norm = weights.vector("hidden_norm")
        self.stack = Stack(self.ops, weights, spec.body, target.group)

    def encode(self, taps: Sequence[Tensor], batch: Batch, caches: Sequence[LayerCache]) -> None:
        """Add the batch's live rows to the drafter's context, from the target's tapped streams.

        Every layer's keys and values are projected from the same fused features.
        """
        ops, eps, cos_sin = self.ops, self.spec.body.eps, self.stack.rope_cos_sin(batch)
        joined = ops.join(taps, self.tap_norms, eps, batch.counters)
        features = ops.norm(ops.matmul(self.fuse, joined), self.feature_norm, eps)
        if self.context_norms is None:
            inputs = [ops.join([features], None, eps, batch.counters)] * len(caches)
        else:
            inputs = ops.norms(features, self.context_norms, eps, batch.counters)
        projections = [
            layer.attention.project_kv(x, cos_sin[layer.rope], cache)
            for layer, x, cache in zip(self.stack.layers, inputs, caches, strict=True)
        ]
        ops.write_kv(projections, batch)

    def __call__(self, blocks: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """Logits [rows, vocab]. Row i of a block is for the token at that row's own position.

        The block's keys and values lie past the context, where the next `encode` overwrites them.
        """
        states, _ = self.stack(self.target.embed(blocks), blocks, caches)
        return self.target.logits(states)
