"""Times one rank's sums on one GPU, against shares that the other ranks have already published.

    python -m shoal.bench.sums

It is a floor: no rank is late, and no other card shares the bus.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import torch

from shoal.distributed.shared_memory import HostMemory
from shoal.kernels.batch import Counters, uses_decode_kernels
from shoal.kernels.exchange.mailbox import CHANNELS, MAILBOX_BYTES, Mailboxes
from shoal.kv.pinned import shared_words

_RANKS, _WIDTH = 4, 3072  # Laguna S on four cards
_ROWS = (1, 4, 8, 16, 32, 128, 4096)
_FAR_AHEAD = 2**30  # as a flag: every share that will be asked for is there


def sum_us(rows: int, two_step: bool) -> float:
    """The median time of a sum in a CUDA graph of many, launch included."""
    device, blocks = torch.device("cuda", torch.cuda.current_device()), []
    memory = HostMemory(device)
    for _ in range(_RANKS):
        with memory.offer(MAILBOX_BYTES) as handle:
            blocks.append(memory.open(handle, MAILBOX_BYTES, own=True))
        blocks[-1].view(torch.int32).view(CHANNELS, -1)[:, 0] = _FAR_AHEAD
    mailboxes = Mailboxes(blocks, 0, shared_words(2, device), deadline_s=1)
    (stream, share), gain = torch.randn(2, rows, _WIDTH, device=device), torch.ones(_WIDTH).cuda()
    if not uses_decode_kernels(rows):
        return _graph_us(partial(mailboxes.total, share, two_step), count=2)
    add = partial(mailboxes.add_onto, stream, share, gain, 1e-6, Counters(device), two_step)
    return _graph_us(add, count=50)


def _graph_us(call: Callable[[], object], count: int) -> float:
    call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(count):
            call()
        graph.capture_end()
        for _ in range(15):
            began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            began.record()
            graph.replay()
            ended.record()
            ended.synchronize()
            times.append(1000 * float(began.elapsed_time(ended)) / count)
    return statistics.median(times)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: microseconds a sum of {_RANKS} shares, {_WIDTH} wide")
    print(f"{'Rows':>6}{'One step':>11}{'Two steps':>11}")
    for rows in _ROWS:
        print(f"{rows:>6}{sum_us(rows, False):>11.1f}{sum_us(rows, True):>11.1f}", flush=True)


if __name__ == "__main__":
    main()
