"""A sum over the ranks in one launch, through memory that all of their GPUs map.

The kernel is `exchange_shares.cu`, and `channel.cuh` describes a mailbox.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal.kernels.batch import Activations, Counters
from shoal.kernels.exchange.shares import PIECE_COLUMNS, WARPS, residual_outputs
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant.matrix import cdiv

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The most blocks of a launch. Any card of 22 SMs runs them all at once, so no block can wait for
# one that another card has not started.
CHANNELS = 64
SLOT_PIECES = 8
MAX_RANKS = SLOT_PIECES  # a turn of the two-step sum has a piece for each rank
_CHANNEL_BYTES = 128 + 2 * SLOT_PIECES * WARPS * 2 * PIECE_COLUMNS  # a flag, and two slots
MAILBOX_BYTES = CHANNELS * _CHANNEL_BYTES
FIRST_COUNT = -64  # so that every count wraps during the test at start-up, and not days later
_DEADLINE_MS, _MISSING = range(2)  # the words of `Control`


class Mailboxes:
    """One rank's use of every rank's mailbox. All ranks must make the same calls in one order.

    A mailbox is uint8 [MAILBOX_BYTES]. `control` is two int32s, as kernels and as the host see
    them. This sets the rank's own flags, so no rank may start a sum until all have got this far.
    """

    def __init__(
        self, mailboxes: Sequence[Tensor], rank: int, control: tuple[Tensor, NDArray[np.int32]],
        deadline_s: float,
    ) -> None:  # fmt: skip
        own, self._ranks, self._control = mailboxes[rank], len(mailboxes), control[1]
        own.view(torch.int32)[:: _CHANNEL_BYTES // 4] = FIRST_COUNT
        states = torch.tensor([[FIRST_COUNT, 0]] * CHANNELS, dtype=torch.int32, device=own.device)
        self._link: list[nvrtc.Argument] = [*mailboxes, states, control[0], rank]
        self._control[_MISSING] = 0
        self.set_deadline(deadline_s)

    def set_deadline(self, seconds: float) -> None:
        """For each wait, running ones included. After a missed one, sums give NaN for good."""
        self._control[_DEADLINE_MS] = round(1000 * seconds)

    @property
    def missing_rank(self) -> int | None:
        """One that a wait has given up on. Any thread may ask, while kernels run."""
        return int(self._control[_MISSING]) - 1 if self._control[_MISSING] else None

    def add_onto(
        self, stream: Tensor, share: Tensor, norm_weight: Tensor, eps: float, counters: Counters,
        two_step: bool,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        """`Backend.add_shares` for a round, given only this rank's float32 share [rows, width]."""
        summed, normed = residual_outputs(stream, counters)
        residual = [stream, norm_weight, summed, *normed, float(eps)]
        self._launch(share, None, residual, two_step, self._ranks if two_step else 1)
        return summed, normed

    def total(self, share: Tensor, two_step: bool) -> Tensor:
        """The bfloat16 sum of every rank's float32 share, for a prefill chunk."""
        totals, each = torch.empty_like(share, dtype=torch.bfloat16), SLOT_PIECES // self._ranks
        depth = each * self._ranks if two_step else each
        self._launch(share, totals, [*[None] * 7, 0.0], two_step, depth)
        return totals

    def _launch(
        self, share: Tensor, totals: Tensor | None, residual: Sequence[nvrtc.Argument],
        two_step: bool, depth: int,
    ) -> None:  # fmt: skip
        rows, width = share.shape
        kernel = nvrtc.kernel(
            "exchange_shares", 32 * WARPS, RANKS=self._ranks, WIDTH=width, DEPTH=depth,
            SLOT_PIECES=SLOT_PIECES, TWO_STEP=two_step, RESIDUAL=totals is None,
        )  # fmt: skip
        blocks = min(cdiv(rows * cdiv(width, PIECE_COLUMNS), WARPS * depth), CHANNELS)
        launch(kernel, (blocks,), *self._link, share, totals, rows, *residual)
