"""Start-up's test of the routes between the cards, and its choice among them.

Whether one GPU sees another's writes in order depends on the board, the driver and the IOMMU. So a
mailbox is used only after it has given the library's bits under stress, and only where it is
quicker. Every rank runs this together, and all come to the same choice.
"""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shoal.distributed.communicator import Communicator
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.routes import PREFILL_ROWS, ROW_CLASSES, MailboxRoute, Route
from shoal.distributed.shared_memory import HostMemory, PeerMemory, SharedMemory, control_words
from shoal.garbage import uncollected
from shoal.kernels.batch import Counters, uses_decode_kernels
from shoal.kernels.cuda_backend import CudaBackend
from shoal.kernels.exchange.mailbox import MAILBOX_BYTES, MAX_RANKS, Mailboxes
from shoal.kernels.runtime.launch import compile_ahead, noting
from shoal.progress import silent

T = TypeVar("T")

# Of a wait in a model's pass. A rank may still be compiling, and the watchdog ends a hang sooner.
DEADLINE_S = 600
_MAX_DELAY_CYCLES = 50_000  # about as long as a sum
_EPS = 1e-6
_SLOW_LINK = 4e9  # bytes a second: what PCIe 4 x8 should give if it sends and receives by turns


class Effort(NamedTuple):
    """How hard the test tries. The defaults are start-up's."""

    stress_rows: Sequence[int] = (1, 8, 3, 16, 1, 128, 4, 1, 8, 600, 2, 64, 8, 1, 32, 16, 5, 1, 129)
    repeats: int = 100  # of the whole sequence of sizes
    row_classes: Sequence[int] = ROW_CLASSES
    timed_sums: int = 16  # in a row, of each size
    deadline_s: float = 2.0


class Refusal(NamedTuple):
    cause: str
    expected: bool  # on sound machines too, as when GeForce cards have no peer access


class LinkReport(NamedTuple):
    sums: int  # that each timed route got right
    us: dict[str, dict[int, float]]  # a sum's time on the slowest rank, by route and row class
    refused: dict[str, Refusal]  # by the kind of memory

    def quickest(self, rows: int) -> str:
        return min(self.us, key=lambda route: self.us[route][rows])


class _RefusedError(Exception):
    """Raised on every rank at once, with the `Refusal`."""


def choose_routes(
    library: Communicator, place: RankPlace, device: torch.device, width: int
) -> None:
    """Test the routes, and have `library` use the quickest sound one for each size of sum."""
    report, log = LinkTest(library, place, device, width).run(), logging.getLogger("shoal")
    for memory, (cause, expected) in report.refused.items() if place.rank == 0 else ():
        log.log(
            logging.INFO if expected else logging.WARNING,
            "The GPUs will not add through %s: %s. Replies are the same, but may be slower. "
            "`shoal doctor --gpus %d` repeats the test.", memory, cause, place.ranks,
        )  # fmt: skip
    if place.rank == 0 and place.local_ranks == place.ranks and report.us:
        # The fewest bytes that a rank must receive: all but its own part of the shares and totals.
        nbytes = 2 * (place.ranks - 1) / place.ranks * PREFILL_ROWS * width * 2
        rate = nbytes / (1e-6 * report.us[report.quickest(PREFILL_ROWS)][PREFILL_ROWS])
        if rate < _SLOW_LINK:
            log.warning(
                "The GPUs exchange only %.1f GB/s, as when one is in a slot of four lanes. "
                "--split layers may read prompts sooner.", rate / 1e9,
            )  # fmt: skip
    torch.cuda.empty_cache()


class LinkTest:
    def __init__(
        self, library: Communicator, place: RankPlace, device: torch.device, width: int,
        effort: Effort = Effort(),  # noqa: B008
    ) -> None:  # fmt: skip
        self._library, self._place, self._device, self._effort = library, place, device, effort
        self._ops, self._tell = CudaBackend(), partial(library.tell, device=device)
        # Each sum takes its share from another first row, so that no stale slot can pass.
        rows = max(*effort.stress_rows, *effort.row_classes) + len(effort.stress_rows)
        generator = torch.Generator(device).manual_seed(place.rank)
        values, exponents = torch.randn(2, rows, width, generator=generator, device=device)
        self._shares = values * (3 * exponents).exp2()  # so that the order of addition shows
        self._gain = torch.linspace(0.5, 2, width, device=device)

    def run(self, memories: Sequence[SharedMemory] | None = None) -> LinkReport:
        library, effort = self._library, self._effort
        sound: dict[str, MailboxRoute] = {}
        refused = {}
        expected = [self._sum(library, rows, i) for i, rows in enumerate(effort.stress_rows)]
        if memories is None:
            memories = HostMemory(self._device), PeerMemory(self._device)
        for memory in memories:
            try:
                sound |= {route.name: route for route in self._proven(memory, expected)}
            except _RefusedError as error:
                refused[memory.name] = error.args[0]
        routes: list[Route] = [library, *sound.values()]
        us = {r.name: {rows: self._time_us(r, rows) for rows in effort.row_classes} for r in routes}
        for name, route in sound.items():
            if any(self._tell(_missed(route.mailboxes))):
                refused[route.memory] = Refusal("a share did not arrive during the timing", False)
                del us[name]
        report = LinkReport(effort.repeats * len(effort.stress_rows), us, refused)
        quickest = {rows: report.quickest(rows) for rows in effort.row_classes}
        library.use({rows: sound[name] for rows, name in quickest.items() if name in sound})
        for route in sound.values():
            route.mailboxes.set_deadline(DEADLINE_S)
        return report

    def _proven(self, memory: SharedMemory, expected: list[list[Tensor]]) -> list[MailboxRoute]:
        _, ranks, _, local_ranks = self._place
        if local_ranks < ranks:
            raise _RefusedError(Refusal("the ranks are on several hosts", True))
        if ranks > MAX_RANKS:
            raise _RefusedError(Refusal(f"it serves at most {MAX_RANKS} ranks", True))
        mailboxes = self._connected(memory)
        # With two ranks, a second step would save no bytes.
        routes = [MailboxRoute(memory.name, mailboxes, two) for two in (False, True)[: ranks - 1]]
        self._on_all_ranks(partial(self._compile, routes))
        for route in routes:
            self._stress(route, expected)
        return routes

    def _connected(self, memory: SharedMemory) -> Mailboxes:
        rank, optional = self._place.rank, isinstance(memory, PeerMemory)

        def opened(handles: Sequence[str]) -> Mailboxes:
            blocks = [memory.open(h, MAILBOX_BYTES, i == rank) for i, h in enumerate(handles)]
            return Mailboxes(blocks, rank, control_words(self._device), self._effort.deadline_s)

        with ExitStack() as offers:
            offer = partial(offers.enter_context, memory.offer(MAILBOX_BYTES))
            handles = self._tell(self._on_all_ranks(offer, optional))
            return self._on_all_ranks(partial(opened, handles), optional)

    def _compile(self, routes: Sequence[MailboxRoute]) -> None:
        """Ahead of any sum, so that no rank waits at a mailbox while another compiles."""
        with noting() as launches:
            for route in routes:
                for rows in self._effort.stress_rows:
                    self._sum(route, rows, 0)
        if self._device.type == "cuda":
            compile_ahead(launches, silent)

    def _stress(self, route: MailboxRoute, expected: list[list[Tensor]]) -> None:
        """Sums of mixed sizes, back to back, with each rank late at other places."""
        wrong, delays = self._gain.new_zeros((), dtype=torch.bool), random.Random(self._place.rank)

        def sequence() -> None:
            found = []
            for i, rows in enumerate(self._effort.stress_rows):
                if self._device.type == "cuda" and delays.random() < 0.3:
                    torch.cuda._sleep(delays.randrange(_MAX_DELAY_CYCLES))
                found.append(self._sum(route, rows, i))
            for results in zip(found, expected, strict=True):
                for ours, theirs in zip(*results, strict=True):
                    wrong.logical_or_((ours != theirs).any())

        replay = self._on_all_ranks(partial(self._replayable, sequence, captured=True))
        for _ in range(self._effort.repeats):
            replay()
        differs = f"a sum differed from {self._library.name}'s" if wrong.item() else ""
        self._agree(_missed(route.mailboxes) or differs, expected=False)

    def _time_us(self, route: Route, rows: int) -> float:
        """From a graph, as in a round, or else Python's time would hide the link's."""
        in_round = uses_decode_kernels(rows)
        count = self._effort.timed_sums if in_round else max(self._effort.timed_sums // 8, 1)

        def sums() -> None:
            counters = Counters(self._device)
            for _ in range(count):
                self._sum(route, rows, 0, counters)

        captured = in_round and (route is not self._library or self._library.capturable)
        replay = self._replayable(sums, captured)
        self._tell("")
        least = min(self._seconds(replay))
        return max(map(float, self._tell(repr(1e6 * least / count))))

    def _seconds(self, work: Callable[[], None]) -> Iterator[float]:
        """The first run brings the ranks into step, and is not timed."""
        for run in range(3 if self._device.type == "cuda" else 2):
            began = time.perf_counter()
            work()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            if run:
                yield time.perf_counter() - began

    def _sum(
        self, route: Route, rows: int, first: int, counters: Counters | None = None
    ) -> list[Tensor]:
        """All that one sum writes."""
        share = self._shares[first : first + rows]
        if not uses_decode_kernels(rows):
            return [route.total(self._ops, share)]
        stream, normed = route.add_onto(
            self._ops, self._shares[-rows:], share, self._gain, _EPS,
            counters or Counters(self._device),
        )  # fmt: skip
        assert normed.squares is not None
        return [stream, normed.planes, normed.squares]

    def _replayable(self, work: Callable[[], None], captured: bool) -> Callable[[], None]:
        if not captured or self._device.type != "cuda":
            return work
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with uncollected(), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def _on_all_ranks(self, attempt: Callable[[], T], expected: bool = False) -> T:
        """Its result, if it succeeds on every rank. Otherwise every rank refuses the route."""
        results, cause = [], ""
        try:
            results.append(attempt())
        except Exception as error:  # whatever the cause, the library still works
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        self._agree(cause, expected)
        return results[0]

    def _agree(self, cause: str, expected: bool) -> None:
        for rank, theirs in enumerate(self._tell(cause)):
            if theirs:
                raise _RefusedError(Refusal(f"on rank {rank}, {theirs}", expected))


def _missed(mailboxes: Mailboxes) -> str:
    rank = mailboxes.missing_rank
    return "" if rank is None else f"the share of rank {rank} did not arrive"
