"""What start-up needs from the other ranks, when a model is split over several GPUs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.engine.executor import Executor
from shoal.engine.plan import MemoryPlan
from shoal.engine.runner import Runner
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP

if TYPE_CHECKING:
    from shoal.kv.disk.folder import CacheFolder


class ParallelContext:
    """Every rank starts an engine, and all must arrive at the same memory plan.

    This class is the case of a single rank. `distributed/rank.py` has the case of several.
    """

    group = SINGLE_RANK_GROUP
    local_ranks = 1  # ranks that share this machine's RAM

    def shard(
        self, model: Checkpoint, drafter: DraftCheckpoint | None
    ) -> tuple[Checkpoint, DraftCheckpoint | None]:
        """This rank's part of the model and of the drafter."""
        return model, drafter

    def connect(self) -> int:
        """Set up the collectives. Gives the bytes that the memory plan allows for their buffers."""
        return 0

    def min_over_ranks(self, nbytes: int) -> int:
        """The smallest of the values that the ranks call this with."""
        return nbytes

    def barrier(self, plan: MemoryPlan) -> None:
        """Wait until every rank has loaded its weights, and check that all have this plan."""

    def warming_up(self) -> AbstractContextManager[None]:
        """Wraps the first passes, in which a rank could wait for another for ever."""
        return nullcontext()

    def open_folder(self, cache_dir: Path, max_bytes: int) -> CacheFolder:
        """This rank's part of the disk cache."""
        from shoal.kv.disk.folder import CacheFolder  # its locks are not there on every platform

        return CacheFolder(cache_dir, max_bytes)

    def joint_fingerprint(self, fingerprint: bytes) -> bytes:
        """A fingerprint that changes whenever any rank's does."""
        return fingerprint

    def executor(self, runner: Runner) -> Executor:
        """What this rank's engine runs its passes with."""
        return Executor(runner)


SINGLE_RANK = ParallelContext()
