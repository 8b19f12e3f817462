"""A kernel's time on an RTX 3090, from its machine code and its bytes. It is no measurement."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shoal.bench.machine_code import Clocks, Code, Loop
from shoal.quant.matrix import cdiv

SMS, HERTZ = 82, 1.695e9  # the rated boost clock, which gives NVIDIA's 71 TFLOP/s
BANDWIDTH = 840e9  # 90% of the rated bytes a second
EFFICIENCY = 0.95  # of any kernel's bound. FlashAttention-2 is published at 0.96 of its own
LAUNCH_S = 3e-6
_START_CLOCKS = 2500  # for a block's first loads, each of which waits for the one before
_REGISTERS, _SHARED_BYTES, _WARPS = 65536, 100 * 1024, 48  # of an SM
_OTHER_PIPES = ("issue", "integer", "float16", "special", "shared")

Steps = tuple[tuple[Loop, float], ...]
"""What each warp of a block runs: loops and their turns, with the main loop first."""


class Work(NamedTuple):
    code: Code
    threads: int
    shared_bytes: int  # that the launch asks for
    blocks: Sequence[Steps]  # in the order that they start
    nbytes: float  # to and from memory


class Estimate(NamedTuple):
    seconds: float  # by the busiest pipe, or by memory
    pessimistic: float  # if no other instruction overlaps those of the tensor cores
    operations: float = 0  # of the tensor cores, padding included
    bound: str = "memory"


def streaming(nbytes: float) -> Estimate:
    seconds = nbytes / BANDWIDTH / EFFICIENCY + LAUNCH_S
    return Estimate(seconds, seconds)


def resident_blocks(code: Code, threads: int, shared_bytes: int) -> int:
    """The driver keeps 1 KB of shared memory for each block, and gives out registers by eights."""
    warps_a_quarter = _REGISTERS // 4 // (32 * 8 * cdiv(code.registers, 8))
    warps = min(4 * warps_a_quarter, _WARPS)
    return min(warps * 32 // threads, _SHARED_BYTES // (code.shared_bytes + shared_bytes + 1024))


def estimate(work: Work) -> Estimate:
    code, threads, shared_bytes, blocks, nbytes = work
    resident, warps = resident_blocks(code, threads, shared_bytes), threads // 32
    overlapped: dict[Steps, float] = {}
    serial: dict[Steps, float] = {}
    everything = Counter[str]()
    for steps, count in Counter(blocks).items():
        parts = [(code.around(steps[0][0]), 1.0), *(_own(code, *step, steps) for step in steps)]
        for times, cost in ((overlapped, _overlapped), (serial, _serial)):
            busy = sum(turns * cost(clocks) for clocks, turns in parts) * warps / 4
            times[steps] = busy + _START_CLOCKS / resident
        for clocks, turns in parts:
            everything.update({pipe: n * turns * count for pipe, n in clocks.items()})
    if resident * warps <= 4:  # a warp that has its quarter to itself has nothing to overlap with
        overlapped = serial
    memory, pipe = (
        streaming(nbytes).seconds,
        max(("tensor", *_OTHER_PIPES), key=everything.__getitem__),
    )
    likely, worst = (
        _last_finish([times[steps] for steps in blocks]) / HERTZ / EFFICIENCY + LAUNCH_S
        for times in (overlapped, serial)
    )
    return Estimate(
        max(likely, memory), max(worst, memory), everything["operations"] * warps,
        pipe if likely > memory else "memory",
    )  # fmt: skip


def _own(code: Code, loop: Loop, turns: float, steps: Steps) -> tuple[Clocks, float]:
    """A loop's clocks, less those of the main loop if it holds that."""
    return code.turn(loop) if loop in code.loops else code.around(steps[0][0], loop), turns


def _overlapped(clocks: Clocks) -> float:
    return max(clocks[pipe] for pipe in ("tensor", *_OTHER_PIPES))


def _serial(clocks: Clocks) -> float:
    return clocks["tensor"] + max(clocks[pipe] for pipe in _OTHER_PIPES)


def _last_finish(blocks: Sequence[float]) -> float:
    """Each block goes to the SM that is free first. Blocks that share an SM share its pipes."""
    sms = [0.0] * SMS
    for clocks in blocks:
        heapq.heapreplace(sms, sms[0] + clocks)
    return max(sms)
