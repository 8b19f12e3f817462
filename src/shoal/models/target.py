"""A target model, the one whose tokens the user gets: an embedding, a stack of layers, a head."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.checkpoint.spec import ModelSpec
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Batch
from shoal.kv.device.layer import LayerCache
from shoal.models.layers import Stack
from shoal.models.loader import WeightLoader
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP, TPGroup


def is_tied(tensors: Container[str]) -> bool:
    """Whether the head is the embedding's matrix."""
    return "output_norm" in tensors and "output" not in tensors


class Target:
    """As one stage of a layer split, it has only those of its two ends that `weights` hold."""

    def __init__(
        self, ops: Backend, weights: WeightLoader, spec: ModelSpec,
        group: TPGroup = SINGLE_RANK_GROUP,
    ) -> None:  # fmt: skip
        self.ops, self.spec, self.group = ops, spec, group
        self.has_embedding, self.has_head = "token_embd" in weights, "output_norm" in weights
        if self.has_embedding:
            self.embedding = weights.matrix("token_embd", scale=spec.scales.embedding)
        self.stack = Stack(ops, weights, spec, group)
        self.tied = is_tied(weights)
        if self.has_head:
            head = self.embedding if self.tied else weights.matrix("output")
            self.head = replace(head, scale=spec.scales.logits)

    def __call__(
        self, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int] = ()
    ) -> tuple[Activations, list[Tensor]]:
        """Each row's final state, and the residual stream leaving each tapped layer."""
        return self.stack(self.embed(batch), batch, caches, taps)

    def embed(self, batch: Batch) -> Tensor:
        return self.ops.embed(self.embedding, batch.tokens)  # [rows, hidden_size]

    def logits(self, states: Activations) -> Tensor:
        """[rows, vocab]"""
        logits = self.group.join(self.ops.matmul([self.head], states, split=False)[:, 0])
        # Ranks hold equally many rows of the head. If the vocabulary does not divide, the last
        # rank's begin with some that the rank before it has too.
        if (repeated := logits.shape[1] - self.spec.vocab) > 0:
            last = logits.shape[1] - self.head.rows
            return torch.cat([logits[:, :last], logits[:, last + repeated :]], 1)
        return logits
