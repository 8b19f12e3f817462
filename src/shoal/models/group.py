"""The two places where the shares of a model meet."""

from __future__ import annotations

from torch import Tensor

from shoal.kernels.batch import Addend
from shoal.kernels.twins import Twins


class Group:
    """The ranks that share a model. This is the group of one, which has nothing to exchange."""

    capturable = True  # whether a CUDA graph can hold its exchanges

    def sum(self, ops: Twins, addend: Addend) -> Addend:
        """What a block adds to the stream, from what this rank's share of it adds."""
        return addend

    def join(self, logits: Tensor) -> Tensor:
        """[rows, vocab], from this rank's share of the vocabulary."""
        return logits


ALONE = Group()
