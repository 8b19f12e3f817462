"""Tensor parallelism: the two places in a forward pass where the ranks' shards are combined."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Counters, DeferredMatmul


class TPGroup:
    """The ranks that a model is split over. This class is a single rank, with nothing to send."""

    capturable = True  # whether a CUDA graph can capture its collectives
    float16_sums = True  # whether prefill may use them: only if every rank's card would

    def project_onto(
        self, ops: Backend, stream: Tensor, own: DeferredMatmul, gain: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        """Add every rank's output of a block to the residual stream. Gives it and its RMS norm."""
        return ops.project_onto(stream, own, gain, eps, counters)

    def join(self, logits: Tensor) -> Tensor:
        """The logits [rows, vocab], given those of this rank's shard of the vocabulary."""
        return logits

    def unrounded(self) -> AbstractContextManager[None]:
        """Add float32 shares in here, for a pass whose bits must never change."""
        return nullcontext()

    def disconnected(self) -> TPGroup:
        """A group of the same size that talks to no other rank, for running this shard alone."""
        return self


SINGLE_RANK_GROUP = TPGroup()
