"""The ways that a sum's shares can travel. All give the same bits, so speed alone chooses."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from shoal.core import MAX_ROUND_ROWS
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Counters

if TYPE_CHECKING:
    from shoal.kernels.exchange.mailbox import Mailboxes

PREFILL_ROWS = 1024  # stands for every size above a round's
ROW_CLASSES = (1, 4, 8, 16, 32, 64, MAX_ROUND_ROWS, PREFILL_ROWS)  # each has its own route


def row_class(rows: int) -> int:
    return next((most for most in ROW_CLASSES if rows <= most), PREFILL_ROWS)


class Route(Protocol):
    """A `share` is this rank's part of the sum, as float32 [rows, hidden_size]."""

    @property
    def name(self) -> str: ...

    def add_onto(
        self, ops: Backend, stream: Tensor, share: Tensor, gain: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        """`Backend.add_shares`, for a round."""

    def total(self, ops: Backend, share: Tensor) -> Tensor:
        """The sum alone, for a prefill chunk."""


class MailboxRoute(NamedTuple):
    memory: str  # where the mailboxes lie
    mailboxes: Mailboxes
    two_step: bool

    @property
    def name(self) -> str:
        return f"{self.memory}, {'two steps' if self.two_step else 'one step'}"

    def add_onto(
        self, ops: Backend, stream: Tensor, share: Tensor, gain: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        return self.mailboxes.add_onto(stream, share, gain, eps, counters, self.two_step)

    def total(self, ops: Backend, share: Tensor) -> Tensor:
        return self.mailboxes.total(share, self.two_step)
