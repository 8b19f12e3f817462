"""The life of every rank but the first."""

from __future__ import annotations

import os
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from shoal.checkpoint import open_model
from shoal.engine.settings import Settings
from shoal.engine.startup import start_engine
from shoal.errors import ShoalError
from shoal.ranks import calls
from shoal.ranks.folders import Following
from shoal.ranks.line import Line
from shoal.ranks.member import Member
from shoal.ranks.torchrun import Place
from shoal.ranks.watch import TICK_S, Watch


def follow(place: Place, connection: socket.socket, store: dist.Store | int) -> NoReturn:
    """Load a share with rank 0's settings, and repeat its calls. A store may be a local port."""
    watch = Watch(place.rank, {0: Line(connection)})
    try:
        _work(place, watch, store)
    except BaseException as error:
        with suppress(ShoalError):
            watch.blame(error)
        print(f"Error: {watch.failure}", file=sys.stderr, flush=True)
        time.sleep(TICK_S)  # for the reason to reach rank 0 before this end of the line closes
        os._exit(1)  # an orderly exit would wait for collectives that will never finish
    os._exit(0)


def _work(place: Place, watch: Watch, store: dist.Store | int) -> None:
    if isinstance(store, int):
        store = dist.TCPStore("127.0.0.1", store)
    settings = Settings(**watch.receive(0)[1])
    member = Member(place, settings, watch, store)
    engine = start_engine(open_model(settings.model), settings, team=member)
    watch.started()
    watch.send("ready")
    answer = Following(member.folder, engine.runner.storage, watch) if member.folder else None
    calls.repeat(engine.runner, watch, answer)
    engine.close()
    member.leave()


if __name__ == "__main__":
    rank, ranks, descriptor, port = map(int, sys.argv[1:])
    follow(Place(rank, ranks, rank, ranks), socket.socket(fileno=descriptor), port)
