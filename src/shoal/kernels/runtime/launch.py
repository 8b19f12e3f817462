"""Launching kernels, or only noting the launches so that they can be compiled ahead."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple

import triton
from torch import Tensor

from shoal.garbage import uncollected
from shoal.kernels.runtime import nvrtc
from shoal.progress import Progress

# RTX cards multiply with mma.sync. Triton would use wgmma on Hopper; this keeps one code path.
os.environ.setdefault("DISABLE_MMA_V3", "1")


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        """As a profiler shows it."""
        kernel = self.kernel
        return str(kernel.name if isinstance(kernel, nvrtc.Kernel) else kernel.__name__)


# Fusing a multiply and an add changes the last bit, and Triton's default for it is changing.
_TRITON_OPTIONS = {"enable_fp_fusion": True}
_noted: ContextVar[list[Launch] | None] = ContextVar("noted", default=None)
# The arguments of the launches that wait for `together` to end, by kernel, grid and shared bytes.
_Gathered = defaultdict[tuple[nvrtc.Kernel, tuple[int, ...], int], list[tuple[Any, ...]]]
_gathered: ContextVar[_Gathered | None] = ContextVar("gathered", default=None)
_MOST_TOGETHER = 8  # a kernel's arguments may take 4 KB


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    noted, gathered = _noted.get(), _gathered.get()
    if gathered is not None:
        gathered[kernel, grid, options.get("shared_bytes", 0)].append(args)
    elif noted is not None:  # a tensor stands as its type, so that noting keeps no memory alive
        types = tuple(arg.dtype if isinstance(arg, Tensor) else arg for arg in args)
        noted.append(Launch(kernel, types, options))
    elif isinstance(kernel, nvrtc.Kernel):
        nvrtc.run(kernel, grid, options.get("shared_bytes", 0), args)
    else:
        kernel[grid](*args, **_TRITON_OPTIONS | options)


@contextmanager
def together() -> Iterator[None]:
    """Run the launches inside as it ends, and those that differ only in their arguments as one.

    None may read what another writes, and their kernels must include `together.cuh`.
    """
    gathered: _Gathered = defaultdict(list)
    token = _gathered.set(gathered)
    try:
        yield
    finally:
        _gathered.reset(token)
    for (kernel, grid, shared_bytes), launches in gathered.items():
        x, y, z = (*grid, 1, 1)[:3]
        for first in range(0, len(launches), _MOST_TOGETHER):
            some = launches[first : first + _MOST_TOGETHER]
            joint = kernel._replace(constants=(*kernel.constants, ("TOGETHER", len(some))))
            launch(joint, (x, y, z * len(some)), *chain(*some), shared_bytes=shared_bytes)


@contextmanager
def noting() -> Iterator[list[Launch]]:
    """Collect launches instead of running them. Their outputs stay unwritten."""
    launches: list[Launch] = []
    token = _noted.set(launches)
    try:
        yield launches
    finally:
        _noted.reset(token)


@uncollected()  # in Python 3.11.7, a garbage collection can break a thread's `ast.parse`
def compile_ahead(launches: Sequence[Launch], progress: Progress) -> list[Any]:
    """Compile on every core, or find in Triton's cache, each kernel that the launches need.

    Gives Triton's compiled kernels.
    """
    cuda = dict.fromkeys(each.kernel for each in launches if isinstance(each.kernel, nvrtc.Kernel))
    distinct = {repr(e): e for e in launches if not isinstance(e.kernel, nvrtc.Kernel)}.values()
    threads = min(16, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool) as compiling:
        for kernel, args, options in distinct:
            kernel.warmup(*args, grid=(1,), **_TRITON_OPTIONS | options)
        futures = [pool.submit(nvrtc.cubin, kernel, nvrtc.current_arch()) for kernel in cuda]
        in_triton = list(compiling.raw_futures)  # Triton 3.9 empties its list on leaving the mode
        futures += in_triton
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress("Compiling kernels", done, len(futures))
    return [future.result() for future in in_triton]
