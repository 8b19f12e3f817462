"""A target model: Laguna, or Llama, which lacks its gates, head norms, windows or experts."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shoal.checkpoint.spec import ModelSpec
from shoal.kernels.batch import Batch, Operand
from shoal.kernels.twins import Twins
from shoal.kv.layer import LayerCache
from shoal.models.group import ALONE, Group
from shoal.models.layers import Stack
from shoal.models.weights import Weights


class Target:
    def __init__(self, ops: Twins, weights: Weights, spec: ModelSpec, group: Group = ALONE) -> None:
        self.ops, self.spec, self.group = ops, spec, group
        self.embedding = weights.matrix("token_embd")
        self.stack = Stack(ops, weights, spec, group)
        self.head = weights.matrix("output") if "output" in weights else self.embedding

    @property
    def tied(self) -> bool:
        return self.head is self.embedding

    def __call__(
        self, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int] = ()
    ) -> tuple[Operand, list[Tensor]]:
        """Each row's final state, and the residual stream leaving each tapped layer."""
        return self.stack(self.embed(batch), batch, caches, taps)

    def embed(self, batch: Batch) -> Tensor:
        return self.ops.embed(self.embedding, batch.tokens)  # [rows, width]

    def logits(self, states: Operand) -> Tensor:
        own = self.ops.matmul([self.head], states, split=False)[:, 0]
        return self.group.join(own)  # [rows, vocab]
