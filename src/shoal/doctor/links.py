"""The test of the links between the cards, as start-up runs it, with a process for each card."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.distributed.rendezvous import RankPlace
from shoal.doctor.report import Check
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.distributed.link_test import LinkReport

_WIDTH = 3072  # Laguna S's
_LIMIT_S = 120
_REMEDY = "Try NCCL_P2P_DISABLE=1, or in Docker a larger --shm-size. NCCL_DEBUG=WARN tells more."


def check_links(ranks: int) -> Iterator[Check]:
    import torch

    from shoal.distributed.link_test import LinkReport, Refusal

    if (cards := torch.cuda.device_count()) < ranks:
        raise ShoalError(
            f"--gpus is {ranks}, and this machine shows {cards}. Lower it, or check "
            "CUDA_VISIBLE_DEVICES."
        )
    sums, us, refused = json.loads(run_ranks([sys.executable, "-P", "-m", __name__], ranks))
    us = {route: {int(rows): t for rows, t in times.items()} for route, times in us.items()}
    yield described(LinkReport(sums, us, {name: Refusal(*each) for name, each in refused.items()}))


def described(report: LinkReport) -> Check:
    """A table of the times, and why any route is missing from it."""
    (library, sizes), *proven = report.us.items()
    lines, margin = [], max(map(len, report.us))
    if proven:
        lines.append(f"{len(proven)} routes each gave {library}'s bits in {report.sums:,} sums")
    lines.append(f"Microseconds a sum, by rows of {_WIDTH:,} values; * marks start-up's choice")
    lines.append(" " * margin + "".join(f"{rows:>7} " for rows in sizes).rstrip())
    for route, times in report.us.items():
        cells = (f"{us:>7.0f}{' *'[report.quickest(rows) == route]}" for rows, us in times.items())
        lines.append(f"{route:<{margin}}{''.join(cells)}".rstrip())
    lines += [f"No {memory}: {cause}" for memory, (cause, _) in report.refused.items()]
    sound = all(refusal.expected for refusal in report.refused.values())
    if not sound:
        lines.append(
            "shoal avoids that route, so replies are right but may be slower. Check the room in "
            "/dev/shm, and the IOMMU and ACS settings; then file a bug with this report."
        )
    refused = {memory: refusal.cause for memory, refusal in report.refused.items()}
    figures = {"sums": report.sums, "us": report.us, "refused": refused}
    return Check("links", "ok" if sound else "failed", "\n".join(lines), figures)


def run_ranks(command: list[str], ranks: int) -> str:
    """Start `command RANK RANKS FOLDER` for each rank. Gives what rank 0 wrote to FOLDER/report."""
    loopback = dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), socket.if_indextoname(1))
    environment = loopback | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder, ExitStack() as ending:
        processes, logs = [], [Path(folder, f"{rank}.log") for rank in range(ranks)]
        for rank, log in enumerate(logs):
            output = ending.enter_context(log.open("w"))
            process = subprocess.Popen(
                [*command, str(rank), str(ranks), folder], env=environment,
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
            ending.callback(process.wait)
            ending.callback(process.kill)
            processes.append(process)
        limit = time.monotonic() + _LIMIT_S
        while (codes := [process.poll() for process in processes]) != [0] * ranks:
            for rank, code in enumerate(codes):
                if code:
                    last = logs[rank].read_text(errors="replace").strip().rpartition("\n")[2]
                    cause = last.rstrip(".") or f"it ended with status {code}"
                    raise ShoalError(f"Rank {rank} failed in the test: {cause}. {_REMEDY}")
            if time.monotonic() > limit:
                raise ShoalError(f"The test of the links hung for {_LIMIT_S} s. {_REMEDY}")
            time.sleep(0.05)
        return Path(folder, "report").read_text()


def _test_as(rank: int, ranks: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    from shoal.distributed.communicator import Communicator
    from shoal.distributed.link_test import LinkTest

    device, library = torch.device("cuda", rank), Communicator(ranks)
    torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=device)
    if not library.adds_up(rank, device):
        raise ShoalError("A test sum through NCCL came out wrong")
    report = LinkTest(library, RankPlace(rank, ranks, rank, ranks), device, _WIDTH).run()
    if rank == 0:
        (folder / "report").write_text(json.dumps(report))
    library.tell("", device)
    os._exit(0)  # an orderly exit could wait for ranks that have gone


if __name__ == "__main__":
    _test_as(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
