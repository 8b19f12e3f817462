"""Four forked ranks add seeded terms at several row counts, and save the sums in a folder."""

import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from shoal.distributed.communicator import ThroughHost

RANKS, ROW_COUNTS = 4, (1, 2, 7, 128, 129, 600)


def term_of(rank):
    """Magnitudes differ widely, so that another order of addition gives other bits."""
    random = torch.Generator().manual_seed(rank)
    values, exponents = torch.randn(2, max(ROW_COUNTS), 96, generator=random)
    return values * (3 * exponents).exp2()


def add_as(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    terms = term_of(rank), term_of(rank).bfloat16()
    sums = [[ThroughHost(RANKS).add(term[:rows]) for term in terms] for rows in ROW_COUNTS]
    torch.save(sums, folder / f"{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(RANKS) as pool:
        pool.starmap(add_as, [(rank, Path(sys.argv[1])) for rank in range(RANKS)], chunksize=1)
