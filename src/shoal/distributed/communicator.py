"""The collectives of a pass: one sum for each block, and one gather of the logits.

An all-reduce adds in an order that depends on the message's size, so a row's bits would depend on
the rows beside it. Here a route only moves bytes, and the ranks' shares are added in rank order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.core import MAX_ROUND_ROWS
from shoal.distributed.routes import MailboxRoute, Route, row_class
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Addend, Counters, DeferredMatmul, uses_decode_kernels
from shoal.kernels.exchange.reference import sum_in_order
from shoal.models.tensor_parallel import TPGroup

_TEXT_BYTES = 512


class Communicator(TPGroup):
    """Over the default process group. `on_step` is called as each sum begins.

    Shares are rounded to the back end's type. It is itself the `Route` through the library, which
    every sum takes until `use` names others.
    """

    name = "NCCL"

    def __init__(self, ranks: int, on_step: Callable[[], None] = lambda: None) -> None:
        self.ranks, self.on_step = ranks, on_step
        self._routes: Mapping[int, MailboxRoute] = {}
        self._rounds_shares = True

    def use(self, routes: Mapping[int, MailboxRoute]) -> None:
        """Take these routes for these row classes. Every rank must name the same."""
        self._routes = routes

    def missing_rank(self) -> int | None:
        """One that a sum's kernel has given up waiting for."""
        missing = (route.mailboxes.missing_rank for route in self._routes.values())
        return next((rank for rank in missing if rank is not None), None)

    def stop_waiting(self) -> None:
        """Let the kernels that wait at a mailbox end, from any thread. Their results are NaN."""
        for route in self._routes.values():
            route.mailboxes.set_deadline(0)

    def project_onto(
        self, ops: Backend, stream: Tensor, own: DeferredMatmul, gain: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        share, in_round = ops.total(ops.project(own)), uses_decode_kernels(len(stream))
        if share.is_cuda and not in_round and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()  # so that `on_step` shows real progress
        self.on_step()
        route: Route = self._routes.get(row_class(len(stream)), self)
        if in_round and self._rounds_shares:
            return route.add_onto(ops, stream, share, gain, eps, counters)
        total = route.total(ops, share) if self._rounds_shares else self.add(share)
        del share  # the workspace has no room for it beside the norm's output
        return ops.add_norm(stream, Addend(total[:, None]), gain, eps, counters)

    def join(self, logits: Tensor) -> Tensor:
        return self._all_gather(logits.contiguous()).transpose(0, 1).flatten(1)

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        before, self._rounds_shares = self._rounds_shares, False
        try:
            yield
        finally:
            self._rounds_shares = before

    def disconnected(self) -> TPGroup:
        return Unconnected(self.ranks)

    def add_onto(
        self, ops: Backend, stream: Tensor, share: Tensor, gain: Tensor, eps: float,
        counters: Counters,
    ) -> tuple[Tensor, Activations]:  # fmt: skip
        shares = self._all_gather(share.to(ops.share_type))
        return ops.add_shares(stream, shares, gain, eps, counters)

    def total(self, ops: Backend, share: Tensor) -> Tensor:
        return self.add(share.to(ops.share_type))

    def add(self, own: Tensor) -> Tensor:
        """The sum of every rank's [rows, hidden_size], with the same bits at any row count."""
        if not uses_decode_kernels(len(own)) and self.ranks > 2 and own.numel() % self.ranks == 0:
            # Each rank adds one slice: two collectives, but 2 / ranks of the bytes.
            added = sum_in_order(self._all_to_all(own.view(self.ranks, -1)))
            return self._all_gather(added).view(own.shape)
        return sum_in_order(self._all_gather(own))

    def adds_up(self, rank: int, device: torch.device) -> bool:
        """Whether a test sum comes out right, at a round's size and at a prefill chunk's.

        The two use different collectives. NCCL connects each at its first use, and that must not
        happen while a graph is being captured.
        Where cards claim peer access that the board does not give, this hangs or goes wrong.
        """
        ranks, right = self.ranks, True
        for rows in (1, 2 * MAX_ROUND_ROWS):
            values = (torch.arange(rows * ranks * 1024) % 251).float().view(rows, -1)
            total = self.add((values * (rank + 1)).to(device))
            right &= torch.equal(total.cpu(), values * sum(range(ranks + 1)))
        return right

    def tell(self, text: str, device: torch.device) -> list[str]:
        """Every rank's short text. It returns once all have finished their queued work."""
        self.on_step()
        padded = text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        texts = self._all_gather(torch.tensor(list(padded), dtype=torch.uint8, device=device))
        return [bytes(each).rstrip(b"\0").decode(errors="replace") for each in texts.tolist()]

    def _all_gather(self, own: Tensor) -> Tensor:
        """Every rank's tensor, stacked: [ranks, *own.shape]."""
        gathered = own.new_empty(self.ranks, *own.shape)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13
        gather(gathered.view(-1), own.view(-1))
        return gathered

    def _all_to_all(self, slices: Tensor) -> Tensor:
        """Send row i to rank i. Row i of the result is from rank i."""
        received = torch.empty_like(slices)
        dist.all_to_all_single(received, slices)
        return received


class ThroughHost(Communicator):
    """For Gloo, which moves host memory."""

    name, capturable = "Gloo", False

    def _all_gather(self, own: Tensor) -> Tensor:
        return super()._all_gather(own.cpu()).to(own.device)

    def _all_to_all(self, slices: Tensor) -> Tensor:
        return super()._all_to_all(slices.cpu()).to(slices.device)


class Unconnected(Communicator):
    """For measuring one rank: copies of its own values stand in for the others'."""

    def _all_gather(self, own: Tensor) -> Tensor:
        return own.expand(self.ranks, *own.shape).contiguous()

    def _all_to_all(self, slices: Tensor) -> Tensor:
        return slices.clone()
