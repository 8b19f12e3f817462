"""Listens to the other ranks, and ends the run when one of them dies or hangs.

Time limits count ticks of a waiting thread, and not the clock, so that ranks which were suspended
together can carry on.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import NoReturn

from shoal.distributed.channel import ControlChannel, Message
from shoal.errors import ShoalError

TICK_S = 1.0
_SILENT_TICKS, _STALLED_TICKS = 15, 20
_STARTING_TICKS = 120  # importing a large library can hold every thread up
_WARMING_TICKS = 600  # rank 0 may be waiting for a rank that still compiles
_GRACE_TICKS = 4  # for requests to get their errors, and for a caller to close the model
_HUNG_REMEDY = "Check nvidia-smi and dmesg, then start again."


class Watchdog:
    """Owns a rank's control channels: rank 0 has one to every other rank, and they one to it.

    After a failure the process ends unless `close` is called soon, since a thread may be stuck in
    a collective for good.
    """

    def __init__(
        self,
        rank: int,
        channels: Mapping[int, ControlChannel],
        end_others: Callable[[], None] = lambda: None,
    ) -> None:
        self.rank, self.channels, self._end_others = rank, channels, end_others
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None  # called on a thread of its own
        # A rank that this one's kernels have given up waiting for, after which they give NaN.
        self.missing_rank: Callable[[], int | None] = lambda: None
        self._steps = dict.fromkeys([rank, *channels], 0)
        self._inboxes = {other: SimpleQueue[Message | None]() for other in channels}
        self._answers: dict[int, SimpleQueue[bool]] = {}
        self._questions = count()
        self._failed, self._closed = threading.Event(), threading.Event()
        self._failing = threading.Lock()
        self._started = self._parting = False
        self._patience: int | None = None  # ticks that rank 0 may go without progress
        self._reports = 0  # of progress that rank 0 makes alone
        self._remedy = _HUNG_REMEDY
        for other in channels:
            _in_background(self._listen, other)
            _in_background(self._send_heartbeats, other)
        _in_background(self._detect_hang)

    def send(self, *message: object) -> None:
        for channel in self.channels.values():
            channel.send(list(message))

    def receive(self, other: int) -> Message:
        message = self._inboxes[other].get()
        self.check()
        assert message is not None
        return message

    def ask(self, *question: object) -> Callable[[], list[bool]]:
        """Put a question to every other rank, from any thread.

        The function returned waits for all their answers. That of a failed rank is False.
        """
        number = next(self._questions)
        self._answers[number] = answers = SimpleQueue[bool]()
        self.send("ask", number, *question)

        def wait() -> list[bool]:
            found: list[bool] = []
            while len(found) < len(self.channels) and not self.failure:
                with suppress(Empty):
                    found.append(answers.get(timeout=TICK_S))
            del self._answers[number]
            return found + [False] * (len(self.channels) - len(found))

        return wait

    def answer(self, number: int, value: bool) -> None:
        self.send("answer", number, value)

    def check(self) -> None:
        self._check_sums()
        if self.failure:
            raise ShoalError(self.failure)

    def step(self) -> None:
        """Count a piece of this rank's work, as a sign of progress."""
        self._steps[self.rank] += 1

    def progressed(self) -> None:
        """Note progress that the other ranks do not count, such as a compiled kernel."""
        self._reports += 1

    def started(self) -> None:
        self._started = True

    def dismiss(self) -> None:
        """Tell the others to end. From now on a channel may close without being a fault."""
        self._parting = True
        self.send("close")

    @contextmanager
    def working(self, remedy: str = _HUNG_REMEDY) -> Iterator[None]:
        """Wraps work that all ranks do together. An error or a hang inside it stops them all."""
        self.step()
        with self._watching(_STALLED_TICKS, remedy):
            try:
                yield
            except BaseException as error:
                self.blame(error)

    def connecting(self, remedy: str) -> AbstractContextManager[None]:
        """Stops all ranks if this hangs. Errors pass through."""
        return self._watching(_STARTING_TICKS, remedy)

    def warming_up(self) -> AbstractContextManager[None]:
        """The same, with time to compile. PyTorch's timeout does not cover a replayed graph."""
        return self._watching(_WARMING_TICKS, _HUNG_REMEDY)

    def blame(self, error: BaseException) -> NoReturn:
        """Stop all ranks because of an error on this one, and raise the reason.

        The error may only be a collective that broke because another rank died. So this waits a
        tick, and reports that rank instead if the news arrives.
        """
        if self._failed.wait(TICK_S):
            raise ShoalError(self.failure) from None
        cause = error if isinstance(error, ShoalError) else f"{type(error).__name__}: {error}"
        self.fail(f"Rank {self.rank} failed, so all ranks have stopped. {cause}")
        raise ShoalError(self.failure) from error

    def fail(self, reason: str) -> None:
        with self._failing:
            if self.failure or self._closed.is_set():
                return
            self.failure = reason
        self._failed.set()
        for inbox in self._inboxes.values():
            inbox.put(None)
        _in_background(self.on_failure)
        self._end_others()
        for channel in self.channels.values():
            _in_background(channel.send, ["failed", reason])  # sending to a hung rank may block

    def close(self) -> None:
        self._closed.set()
        for channel in self.channels.values():
            channel.close()

    @contextmanager
    def _watching(self, ticks: int, remedy: str) -> Iterator[None]:
        self.progressed()
        self._patience, self._remedy = ticks, remedy
        try:
            yield
        finally:
            self._patience = None

    def _check_sums(self) -> None:
        if (rank := self.missing_rank()) is not None:
            self.fail(
                _stopped(f"Rank {rank} never sent its share of a sum", "nvidia-smi and dmesg")
            )

    def _listen(self, other: int) -> None:
        silent = 0
        try:
            while silent < (_SILENT_TICKS if self._started else _STARTING_TICKS):
                messages = self.channels[other].receive(TICK_S)
                silent = silent + 1 if messages is None else 0
                for message in messages or ():
                    if message[0] == "heartbeat":
                        self._steps[other] = message[1]
                    elif message[0] == "answer":
                        self._answers.get(message[1], SimpleQueue()).put(message[2])
                    elif message[0] == "failed":
                        self.fail(message[1])
                    else:
                        self._parting |= message == ["close"]
                        self._inboxes[other].put(message)
        except (OSError, ValueError):
            if not self._parting:
                self.fail(_stopped(f"Rank {other} has died", "dmesg for a lack of memory"))
        else:
            silence = f"Rank {other} has not answered for {silent * TICK_S:.0f} s"
            self.fail(_stopped(silence, "its host and the network"))

    def _send_heartbeats(self, other: int) -> None:
        while not self._closed.wait(TICK_S):
            self.channels[other].send(["heartbeat", self._steps[self.rank]])

    def _detect_hang(self) -> None:
        """Fail if rank 0 stops making progress, and exit the process after any failure.

        A rank whose work hangs still sends heartbeats. It shows when rank 0 is left waiting for
        it in a collective, and the step counts in the heartbeats tell which rank is behind.
        """
        stalled, seen = 0, 0
        while not self._failed.wait(TICK_S):
            if self._closed.is_set():
                return
            self._check_sums()
            patience, progress = self._patience, self._steps[self.rank] + self._reports
            waiting = self.rank == 0 and patience is not None and progress == seen
            stalled, seen = stalled + 1 if waiting else 0, progress
            if patience and stalled >= patience:
                last = min(self._steps, key=self._steps.__getitem__)
                who = f"Rank {last}" if len(set(self._steps.values())) > 1 else "A rank"
                hung = f"{who} has hung for {stalled * TICK_S:.0f} s"
                self.fail(f"{hung}, so all ranks have stopped. {self._remedy}")
        if not self._closed.wait(_GRACE_TICKS * TICK_S):
            print(f"Error: {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _stopped(cause: str, suspect: str) -> str:
    return f"{cause}, so all ranks have stopped. Check {suspect}, then start again."


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, name="ranks", daemon=True).start()
