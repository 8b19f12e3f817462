"""The sums' kernels. tests/distributed/test_links.py runs the mailbox in the emulator."""

import ctypes
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from shoal.distributed.shared_memory import HostMemory, control_words
from shoal.kernels.batch import uses_decode_kernels
from shoal.kernels.exchange.mailbox import MAILBOX_BYTES, SLOT_PIECES, Mailboxes
from tests.conftest import needs_gpu
from tests.kernels.mutants import EDITS, with_fault
from tests.kernels.support import DEVICE, GPU, assert_near, counters, cuda, randn, reference

RANKS, WIDTH = 4, 768
SUMS = 1_000_000 if GPU else 100  # the emulator is slow


def wide_ranging(*shape):
    """Magnitudes differ so much that another order of addition gives other bits."""
    return torch.randn(*shape) * (3 * torch.randn(*shape)).exp2()


def total_of(shares):
    a, b, c, d = shares.bfloat16().float()
    return (((a + b) + c) + d).bfloat16()


def test_shares_are_added_in_rank_order_and_normalised_whatever_rows_are_beside():
    shares, stream, gain = wide_ranging(RANKS, 5, 264).bfloat16(), randn(5, 264), randn(264)
    shares[:, 0, 0] = torch.tensor([2.0**30, 1, -(2.0**30), 3])  # 3 in this order, and no other
    shares[1, 2, 100] = 1e9  # an outlier
    shares = shares.to(DEVICE)
    summed, normed = cuda.add_shares(stream, shares, gain, 1e-6, counters())
    expected = reference.add_shares(stream, shares, gain, 1e-6, counters())
    assert summed[0, 0] == stream[0, 0] + 3
    assert torch.equal(summed, stream + total_of(shares)) and torch.equal(summed, expected[0])
    assert_near(normed.values(), expected[1].values(), 1e-3)
    _, alone = cuda.add_shares(stream[3:4], shares[:, 3:4].contiguous(), gain, 1e-6, counters())
    assert torch.equal(alone.planes, normed.planes[3:4])
    assert torch.equal(alone.squares, normed.squares[3:4])


@pytest.fixture
def poisoned_buffers():
    """Replaces conftest.py's, whose fills would be captured between the sums."""


class Group:
    """Four mailboxes in host memory, and sums of mixed sizes by both routes."""

    def __init__(self, deadline_s=5):
        device, rng = randn(1).device, random.Random(0)
        self.on_gpu, self.on_host, memory = [], [], HostMemory(device)
        for _ in range(RANKS):
            with memory.offer(MAILBOX_BYTES) as handle:
                self.on_gpu.append(memory.open(handle, MAILBOX_BYTES, True).fill_(0xFF))  # NaN
                self.on_host.append(HostMemory(torch.device("cpu")).open(handle, MAILBOX_BYTES, 0))
        self.ranks = [
            Mailboxes(self.on_gpu, r, control_words(device), deadline_s) for r in range(RANKS)
        ]
        # Made one after another, so that each gets its own queue on the GPU. A rank that shared one
        # would wait behind a kernel that is waiting for it.
        self.streams = [torch.cuda.Stream() for _ in range(RANKS)] if GPU else []
        sizes = [(rng.choice((1, 1, 1, 2, 3, 4, 8, 16)), rng.random() < 0.2) for _ in range(245)]
        sizes += [(128, False), (128, True), (200, False), (129, True), (700, True)]
        if not GPU:  # it runs blocks one by one, so against the threads each may take only one turn
            sizes = [*sizes[:23], (130, False), (129, True)]
        rng.shuffle(sizes)
        self.sums = [(wide_ranging(RANKS, rows, WIDTH), two_step) for rows, two_step in sizes]
        self.totals = [total_of(shares) for shares, _ in self.sums]

    def captured(self, rank):
        """A function that queues all the sums on the rank's own stream, and its count of errors."""
        mailboxes, rng, gain = self.ranks[rank], random.Random(rank), randn(WIDTH)
        residual, flags = randn(128, WIDTH), counters()
        shares = [shares[rank].to(DEVICE) for shares, _ in self.sums]
        results = [t.to(DEVICE) for t in self.totals]
        results = [residual[: len(t)] + t if uses_decode_kernels(len(t)) else t for t in results]
        expected = torch.cat([each.view(torch.int16).flatten() for each in results])
        wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)

        def sums():
            found = []
            for share, (_, two_step) in zip(shares, self.sums, strict=True):
                if GPU and rng.random() < 0.02:
                    torch.cuda._sleep(rng.randrange(60_000))
                if uses_decode_kernels(len(share)):
                    old = residual[: len(share)]
                    result, _ = mailboxes.add_onto(old, share, gain, 1e-6, flags, two_step)
                else:
                    result = mailboxes.total(share, two_step)
                found.append(result.view(torch.int16).flatten())
            wrong.add_((torch.cat(found) != expected).sum())

        if not GPU:
            return sums, wrong
        graph, stream = torch.cuda.CUDAGraph(), self.streams[rank]
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            sums()

        def queue(_its_inputs=sums):
            with torch.cuda.stream(stream):
                graph.replay()

        return queue, wrong


@needs_gpu
def test_four_ranks_on_four_streams_get_a_million_sums_right(record_property):
    group = Group()
    queues, wrong = zip(*map(group.captured, range(RANKS)), strict=True)
    began, rng = time.perf_counter(), random.Random(0)
    for _ in range(SUMS // len(group.sums)):
        for queue in rng.sample(queues, RANKS):
            queue()
        if any(rank.missing_rank is not None for rank in group.ranks):
            break
    torch.cuda.synchronize()
    record_property("seconds", time.perf_counter() - began)
    assert [rank.missing_rank for rank in group.ranks] == [None] * RANKS
    assert [int(count) for count in wrong] == [0] * RANKS


class HostSum(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("share", "expected")),
        *((name, ctypes.c_int) for name in ("pieces", "depth", "two_step")),
    )


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("c") / "rank.so", Path(__file__).parent
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", source / "host_rank.c"]
    subprocess.run([*command, "-o", library], check=True)
    function = ctypes.CDLL(library).play
    function.restype = ctypes.c_long
    return function


def errors_against_threads(play, sums, slots=2):
    """Of each rank. Rank 1 is the GPU, and CPU threads are the others."""
    group, gpu_rank = Group(deadline_s=5 if GPU else 60), 1
    (queue, wrong), repeats = group.captured(gpu_rank), sums // len(group.sums)
    mailboxes = (ctypes.c_void_p * RANKS)(*(block.data_ptr() for block in group.on_host))
    rounded = [shares.bfloat16() for shares, _ in group.sums]

    def host_rank(rank):
        listed = []
        for shares, total, (_, two_step) in zip(rounded, group.totals, group.sums, strict=True):
            depth = 1 if uses_decode_kernels(len(total)) else SLOT_PIECES // RANKS
            pointers = shares[rank].data_ptr(), total.data_ptr()
            listed.append((*pointers, total.numel() // 256, depth * RANKS**two_step, two_step))
        return play(mailboxes, rank, slots, (HostSum * len(listed))(*listed), len(listed), repeats)

    with ThreadPoolExecutor(RANKS) as pool:
        others = pool.map(host_rank, set(range(RANKS)) - {gpu_rank})
        for _ in range(repeats):
            if group.ranks[gpu_rank].missing_rank is None:
                queue()
    if GPU:
        torch.cuda.synchronize()
    assert group.ranks[gpu_rank].missing_rank is None
    return [int(wrong), *others]


def test_the_kernel_and_three_cpu_threads_agree_on_every_sum(play):
    assert errors_against_threads(play, SUMS) == [0] * RANKS


@needs_gpu
@pytest.mark.parametrize("fault", EDITS)
def test_the_cpu_threads_notice_a_fault_in_the_protocol(play, fault, record_property):
    with with_fault(fault):
        errors = errors_against_threads(play, 10_000, slots=1 if fault == "one slot" else 2)
    record_property("errors", errors)
    assert min(errors) >= 0 and sum(errors) > 0


@needs_gpu
@pytest.mark.parametrize("released", [False, True])
def test_a_wait_for_a_stopped_rank_ends_at_its_deadline_or_when_the_host_says(released):
    group = Group(deadline_s=5 if released else 0.2)
    queues = [group.captured(rank)[0] for rank in range(RANKS - 1)]
    began = time.perf_counter()
    for queue in queues:
        queue()
    if released:
        time.sleep(0.2)
        assert [rank.missing_rank for rank in group.ranks] == [None] * RANKS
        for rank in group.ranks:
            rank.set_deadline(0)
    torch.cuda.synchronize()
    assert 0.2 <= time.perf_counter() - began < 4
    assert None not in [rank.missing_rank for rank in group.ranks[:-1]]
    assert group.ranks[0].total(randn(200, WIDTH), False).isnan().all()
