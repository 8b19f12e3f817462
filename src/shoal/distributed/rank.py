"""One rank's part in starting an engine together with the others, and its process group."""

from __future__ import annotations

import gc
import hashlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from shoal import __version__
from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.config import Settings
from shoal.distributed import shards
from shoal.distributed.communicator import Communicator, ThroughHost, Unconnected
from shoal.distributed.executor import BroadcastExecutor
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.split import rank_folder
from shoal.distributed.watchdog import Watchdog
from shoal.engine.device import arithmetic_of
from shoal.engine.executor import Executor
from shoal.engine.parallel import ParallelContext
from shoal.engine.plan import MemoryPlan
from shoal.engine.runner import Runner
from shoal.engine.sizes import EXCHANGE_BYTES
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.kv.disk.folder import CacheFolder

_TIMEOUT = timedelta(minutes=10)  # a rank may still be compiling; hangs are the watchdog's job
_NCCL_REMEDY = (
    "Try NCCL_P2P_DISABLE=1, in Docker a larger --shm-size, or on one host --split layers, which "
    "needs no NCCL. NCCL_DEBUG=WARN tells more."
)
_ROUTES_REMEDY = "Try --exchange nccl, and file a bug with the report of `shoal doctor --gpus N`."
_GLOO_REMEDY = "Check the firewall, and name the interface in GLOO_SOCKET_IFNAME."


class RankContext(ParallelContext):
    """One of several ranks. They agree on values over their control channels."""

    def __init__(
        self, place: RankPlace, settings: Settings, watchdog: Watchdog, store: dist.Store
    ) -> None:
        self._place, self._watchdog, self._store = place, watchdog, store
        self.local_ranks = place.local_ranks
        self._device, self._threads = torch.device("cpu"), torch.get_num_threads()
        if settings.device == "cuda":
            check_cards(place, settings)
            self._device = torch.device("cuda", place.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, self._threads // place.local_ranks))
        self._nccl = settings.device == "cuda" and settings.exchange in ("auto", "nccl")
        self._tests_routes = self._nccl and settings.exchange == "auto" and place.ranks > 1
        library = Communicator if self._nccl else ThroughHost
        self._communicator = library(place.ranks, watchdog.step)
        self.group, self._connected = self._communicator, False
        self._width = 0  # of the sums, once `shard` has seen the model
        self._leaving, self._aborted = threading.Lock(), False
        self.folder: CacheFolder | None = None  # of the disk cache; set only on followers

    def shard(
        self, model: Checkpoint, drafter: DraftCheckpoint | None
    ) -> tuple[Checkpoint, DraftCheckpoint | None]:
        forms = [
            (part.spec, sorted((n, t.shape, t.encoding) for n, t in part.tensors.items()))
            for part in (model, drafter)
            if part
        ]
        self._require_same("version of shoal", __version__)
        self._require_same("model or drafter", forms)
        self._width = model.spec.hidden_size
        return shards.shard(model, drafter, self._place.rank, self._place.ranks)

    def min_over_ranks(self, nbytes: int) -> int:
        return int(self._combined(nbytes, min))

    def connect(self) -> int:
        rank, ranks = self._place.rank, self._place.ranks
        backend, hook = "nccl" if self._nccl else "gloo", sys.excepthook
        remedy = _NCCL_REMEDY if self._nccl else _GLOO_REMEDY
        self._compare_cards()
        with _interface(loopback=self.local_ranks == ranks):
            with self._watchdog.connecting(remedy), _explained(remedy):
                dist.init_process_group(
                    backend, store=self._store, rank=rank, world_size=ranks, timeout=_TIMEOUT,
                    device_id=self._device if self._nccl else None,
                )  # fmt: skip
            self._connected, sys.excepthook = True, hook
            if self._nccl:
                self._watchdog.on_failure = self._abort
            with self._watchdog.working(remedy), _explained(remedy):
                if not self._communicator.adds_up(rank, self._device):
                    raise ShoalError(f"A test sum over the ranks came out wrong. {remedy}")
            if self._tests_routes:
                from shoal.distributed.link_test import choose_routes  # it needs Triton

                with self._watchdog.working(_ROUTES_REMEDY), _explained(_ROUTES_REMEDY):
                    choose_routes(self._communicator, self._place, self._device, self._width)
                self._watchdog.missing_rank = self._communicator.missing_rank
        return EXCHANGE_BYTES if ranks > 1 else 0

    def barrier(self, plan: MemoryPlan) -> None:
        self._require_same("memory plan", plan)

    def warming_up(self) -> AbstractContextManager[None]:
        return self._watchdog.warming_up()

    def open_folder(self, cache_dir: Path, max_bytes: int) -> CacheFolder:
        from shoal.distributed.folders import LeaderFolder  # not every platform has its locks

        own = rank_folder(cache_dir, self._place.rank, self._place.ranks)
        if self._place.rank == 0:
            return LeaderFolder(own, max_bytes, self._watchdog)
        self.folder = super().open_folder(own, max_bytes)
        return self.folder

    def joint_fingerprint(self, fingerprint: bytes) -> bytes:
        return bytes.fromhex(self._combined(fingerprint.hex(), "".join))

    def executor(self, runner: Runner) -> Executor:
        return Executor(runner) if self._place.rank else BroadcastExecutor(runner, self._watchdog)

    def leave(self) -> None:
        """Destroy the process group. Close the engine first. A second call does nothing."""
        torch.set_num_threads(self._threads)
        if self._connected and self._nccl:
            gc.collect()  # NCCL waits for every graph that holds one of its calls
            if self._watchdog.failure:
                self._abort()  # or it would wait for the ranks that are gone
        with self._leaving:
            if self._connected:
                self._connected = False
                dist.destroy_process_group()

    def _abort(self) -> None:
        """End NCCL's kernels, which would wait for ever for a rank that has gone."""
        self._communicator.stop_waiting()
        with self._leaving, suppress(RuntimeError):
            if self._connected and not self._aborted and dist.group.WORLD:
                self._aborted = True
                dist.group.WORLD.abort()

    def _compare_cards(self) -> None:
        kinds = self._combined(arithmetic_of(self._device), lambda each: sorted(set(each)))
        self.group.float16_sums = all("GeForce" in kind for kind in kinds)
        if len(kinds) > 1 and self._place.rank == 0:
            logging.getLogger("shoal").warning(
                "The cards round differently (%s), so on a near-tie the ranks may pick different "
                "experts. On one host, --split layers is safe on any cards.", ", ".join(kinds),
            )  # fmt: skip

    def _require_same(self, what: str, value: object) -> None:
        digest = hashlib.sha256(repr(value).encode()).hexdigest()
        if self._combined(digest, lambda digests: len(set(digests))) > 1:
            raise ShoalError(f"The ranks differ in their {what}. Give every host the same.")

    def _combined(self, value: object, combine: Callable[[list[Any]], object]) -> Any:
        """Rank 0 combines every rank's value, and all get the result."""
        watchdog = self._watchdog
        if self._place.rank:
            watchdog.send("value", value)
            return watchdog.receive(0)[1]
        result = combine([value, *(watchdog.receive(other)[1] for other in watchdog.channels)])
        watchdog.send("value", result)
        return result


class UnconnectedContext(ParallelContext):
    """Rank 0's shard alone, to measure its memory and speed. Its replies are nonsense."""

    def __init__(self, ranks: int) -> None:
        self.group, self._ranks = Unconnected(ranks), ranks

    def shard(
        self, model: Checkpoint, drafter: DraftCheckpoint | None
    ) -> tuple[Checkpoint, DraftCheckpoint | None]:
        return shards.shard(model, drafter, 0, self._ranks)

    def executor(self, runner: Runner) -> Executor:
        executor = Executor(runner)
        executor.queues_rounds = BroadcastExecutor.queues_rounds  # or its times would flatter
        return executor


def check_cards(place: RankPlace, settings: Settings) -> None:
    if settings.device != "cuda" or place.local_ranks == 1:
        return
    cards = torch.cuda.device_count()
    if cards < place.local_ranks and not (settings.exchange == "gloo" and settings.vram):
        raise ShoalError(
            f"{place.local_ranks} ranks need a GPU each, and this machine shows {cards}. "
            "Lower --gpus, or check CUDA_VISIBLE_DEVICES. To share a card, use --exchange gloo "
            "with --vram."
        )


@contextmanager
def _explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")  # NCCL's own words come last
        raise ShoalError(f"The ranks could not connect: {cause}. {remedy}") from None


@contextmanager
def _interface(loopback: bool) -> Iterator[None]:
    """Left alone, Gloo and NCCL listen on an address that other machines can reach."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback else ()
    unset = [name for name in names if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, socket.if_indextoname(1)))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
