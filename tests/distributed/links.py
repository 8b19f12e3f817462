"""Ranks that run start-up's test of the links over Gloo, and print what each found, as JSON.

python -m tests.distributed.links                    four forked ranks, in the emulator
python -m tests.distributed.links RANK RANKS FOLDER  one of several that share a GPU
"""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from shoal.distributed.communicator import ThroughHost, Unconnected
from shoal.distributed.link_test import Effort, LinkTest
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.shared_memory import HostMemory
from shoal.kernels.batch import Addend, Counters
from shoal.kernels.exchange import mailbox
from shoal.kernels.exchange.reference import add_shares
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import noting
from tests.kernels import emulator
from tests.kernels.mutants import EDITS, with_fault

RANKS, WIDTH, CPU = 4, 264, torch.device("cpu")
# With two channels, 9 rows take several turns in one step, and 129 in two.
SOUND = Effort((1, 9, 129, 2, 1, 3), repeats=3, row_classes=(1, 8), timed_sums=1, deadline_s=60)
BRIEF = SOUND._replace(stress_rows=(1,) * 8, repeats=12, row_classes=(1,))


class FullOnRank2(HostMemory):
    def open(self, handle, nbytes, own):
        if dist.get_rank() == 2:
            raise OSError("no room")
        return super().open(handle, nbytes, own)


class Slow(ThroughHost):
    """So that the timing prefers a mailbox, though that is emulated."""

    def add_onto(self, *args):
        time.sleep(0.3 * (len(args[1]) == 8))
        return super().add_onto(*args)


def link_test(library, rank, effort, memory=HostMemory):
    place = RankPlace(rank, RANKS, rank, RANKS)
    return LinkTest(library, place, CPU, WIDTH, effort).run([memory(CPU)])


def after_a_rank_stops(library, rank):
    """What a model's sums give with all ranks there, and then without the last."""
    ops = SimpleNamespace(project=lambda own: Addend(own[:, None]), total=lambda a: a.parts[:, 0])
    shares = torch.randn(RANKS, 8, WIDTH, generator=torch.Generator().manual_seed(0))
    stream, norm = shares[0], (torch.ones(WIDTH), 1e-6, Counters(CPU))
    summed, _ = library.project_onto(ops, stream, shares[rank], *norm)
    right = torch.equal(summed, add_shares(stream, shares.bfloat16(), *norm)[0])
    before = library.missing_rank()
    dist.barrier()
    if rank < RANKS - 1:
        if rank == 0:  # as the watchdog does
            threading.Timer(0.3, library.stop_waiting).start()
        else:
            library._routes[8].mailboxes.set_deadline(0.3)
        summed, _ = library.project_onto(ops, stream, shares[rank], *norm)
    return right, before, library.missing_rank() is not None, bool(summed.isnan().all())


def emulate(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    found, library = {}, Slow(RANKS)
    found["sound"] = link_test(library, rank, SOUND)
    found["stopped"] = after_a_rank_stops(library, rank)
    found["full"] = link_test(ThroughHost(RANKS), rank, BRIEF, FullOnRank2)
    for fault in EDITS:
        with with_fault(fault):
            found[fault] = link_test(ThroughHost(RANKS), rank, BRIEF)
    return found


def compile_once():
    """Before the fork, for all ranks. A faulty route is refused before its second form runs."""
    control, blocks = torch.zeros(2, dtype=torch.int32), [torch.zeros(1024).view(torch.uint8)] * 4
    mailboxes, x = mailbox.Mailboxes(blocks, 0, (control, control.numpy()), 0), torch.ones(1, WIDTH)
    with noting() as launches:
        LinkTest(Unconnected(RANKS), RankPlace(0, 4, 0, 4), CPU, WIDTH, SOUND).run([])
        for fault, two_step in ((None, False), (None, True), *((each, False) for each in EDITS)):
            with with_fault(fault):
                mailboxes.add_onto(x, x, x[0], 0, Counters(CPU), two_step)
                if not fault:
                    mailboxes.total(x, two_step)
    for launch in launches:
        emulator.compiled(launch.kernel)


def on_one_gpu(rank, ranks, folder):
    """Processes take turns on a card, so each wait lasts milliseconds."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    effort = Effort((1, 8, 600, 16), repeats=3, row_classes=(8, 1024), timed_sums=2, deadline_s=5)
    place, device = RankPlace(rank, ranks, rank, ranks), torch.device("cuda", 0)
    report = LinkTest(ThroughHost(ranks), place, device, 3072, effort).run()
    if rank == 0:
        Path(folder, "report").write_text(json.dumps(report))
    dist.barrier()


if __name__ == "__main__" and sys.argv[1:]:
    on_one_gpu(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
elif __name__ == "__main__":
    torch.set_num_threads(1)
    nvrtc.run, mailbox.CHANNELS = emulator.run, 2
    compile_once()
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(4) as pool,
    ):
        print(json.dumps(pool.starmap(emulate, [(r, folder) for r in range(RANKS)], chunksize=1)))
