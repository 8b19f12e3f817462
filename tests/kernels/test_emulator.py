"""The emulator checks every kernel test for races and stray accesses. Here it must find some."""

from typing import NamedTuple

import pytest
import torch

from tests.kernels import emulator

SOURCE = """
#include <warp.cuh>
struct Arguments { float* out; int partner, barrier, place; };
extern "C" __global__ void swap(const Arguments a) {
    __shared__ float fixed[64];
    float* seats = a.place ? (float*)shared_memory() : fixed;
    for (int turn = 0; turn < 2; turn++) {
        seats[threadIdx.x] = threadIdx.x;
        if (a.barrier & 1) __syncwarp();
        if (a.barrier & 2) __syncthreads();
        a.out[threadIdx.x] = seats[threadIdx.x ^ a.partner];
        if (a.barrier & 4) __syncthreads();
    }
}
"""
WARP, BLOCK, AFTER = 1, 2, 4


class Swap(NamedTuple):
    name: str = "swap"
    threads: int = 64
    source: str = SOURCE
    cooperative: bool = False


def swap(partner, barrier, dynamic=False, outputs=64, shared_bytes=256):
    out = torch.zeros(128)[:outputs]
    emulator.run(Swap(), (2,), shared_bytes, [out, partner, barrier, int(dynamic)])
    return out


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("partner", "barrier"), [(0, 0), (1, WARP | AFTER), (32, BLOCK | AFTER)])
def test_threads_that_wait_for_each_other_pass(partner, barrier, dynamic):
    assert swap(partner, barrier, dynamic).tolist() == [i ^ partner for i in range(64)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("partner", "barrier"), [(1, AFTER), (32, WARP | AFTER), (1, WARP), (32, BLOCK)]
)
def test_a_missing_barrier_is_found_before_a_read_and_after_it(partner, barrier, dynamic):
    with pytest.raises(AssertionError, match="shared memory in a race"):
        swap(partner, barrier, dynamic)


@pytest.mark.parametrize("short", [{"outputs": 63}, {"shared_bytes": 252}])
def test_one_element_too_far_is_found(short):
    with pytest.raises(AssertionError, match="thread 63 writes out of bounds"):
        swap(0, 0, dynamic=True, **short)
