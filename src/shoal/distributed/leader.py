"""Rank 0: the ordinary engine, whose executor has the other ranks repeat its calls."""

from __future__ import annotations

import atexit
import os
from contextlib import ExitStack, suppress

import torch.distributed as dist

from shoal.checkpoint.contents import Checkpoint
from shoal.config import Settings
from shoal.distributed import rendezvous, shards
from shoal.distributed.channel import ControlChannel
from shoal.distributed.children import Children
from shoal.distributed.rank import RankContext, UnconnectedContext
from shoal.distributed.watchdog import Watchdog
from shoal.engine.engine import Engine
from shoal.engine.startup import drafter_name, start_engine
from shoal.errors import ShoalError
from shoal.models.opening import open_drafter
from shoal.progress import Progress, silent


def start_ranks(checkpoint: Checkpoint, settings: Settings, progress: Progress = silent) -> Engine:
    """An engine over `settings.gpus` ranks, whose `close` ends them. The device is cuda or cpu."""
    ranks = settings.gpus
    if settings.exchange == "none":
        engine = start_engine(checkpoint, settings, progress, UnconnectedContext(ranks))
        engine.summary += f", 1 shard of {ranks} alone: its replies mean nothing"
        return engine
    if os.name != "posix" or not dist.is_available():
        raise ShoalError("--gpus needs torch.distributed on Linux, WSL2 or macOS. Leave it at 1.")
    if dist.is_initialized():
        raise ShoalError("This process already has a group of ranks. Close the other model first.")
    name = drafter_name(checkpoint, settings)
    drafter = open_drafter(name, checkpoint.spec, progress) if name else None  # fetched once, here
    shards.check_divides(checkpoint, drafter, ranks)

    with ExitStack() as ending:
        watchdog, context = _assemble(settings, ending)
        engine = _start(checkpoint, settings, progress, watchdog, context)
        engine.on_close.push(ending.pop_all())
    engine.on_close.push(suppress(ShoalError))  # a rank's failure has been reported already
    engine.on_close.callback(_leave_together, watchdog, context)
    engine.on_close.callback(atexit.unregister, engine.close)
    atexit.register(engine.close)
    engine.summary += f", on each of {ranks} ranks"
    return engine


def _leave_together(watchdog: Watchdog, context: RankContext) -> None:
    """Leaving is a collective too, so the watchdog must notice if it hangs."""
    with watchdog.working():
        context.leave()


def _assemble(settings: Settings, ending: ExitStack) -> tuple[Watchdog, RankContext]:
    """Start or find the other ranks, and send them the settings. `ending` will undo it."""
    place = rendezvous.first_place(settings.gpus)
    children = None if rendezvous.given_place(settings.gpus) else Children(place.ranks)
    store = children.store if children else rendezvous.open_store()
    connections = children.connections if children else rendezvous.accept_others(place, store)
    channels = {rank: ControlChannel(connection) for rank, connection in connections.items()}
    watchdog = Watchdog(0, channels, children.kill if children else lambda: None)
    ending.callback(watchdog.close)
    context = RankContext(place, settings, watchdog, store)
    ending.callback(context.leave)
    if children:
        ending.callback(children.kill)
    paths = {k: os.fspath(v) for k, v in vars(settings).items() if isinstance(v, os.PathLike)}
    watchdog.send("settings", vars(settings) | paths)
    return watchdog, context


def _start(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: Progress,
    watchdog: Watchdog,
    context: RankContext,
) -> Engine:
    def checking(stage: str, done: int, total: int) -> None:
        watchdog.check()
        watchdog.progressed()
        progress(stage, done, total)

    try:
        engine = start_engine(checkpoint, settings, checking, context)
        for other in watchdog.channels:
            watchdog.receive(other)
    except (ShoalError, KeyboardInterrupt) as error:
        watchdog.fail(f"Rank 0 did not start. {error}")
        raise
    except Exception as error:
        watchdog.blame(error)
    watchdog.started()
    return engine
