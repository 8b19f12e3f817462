"""Launching kernels, or only noting the launches so that they can be compiled ahead."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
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


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    noted = _noted.get()
    if noted is not None:  # a tensor stands as its type, so that noting keeps no memory alive
        types = tuple(arg.dtype if isinstance(arg, Tensor) else arg for arg in args)
        noted.append(Launch(kernel, types, options))
    elif isinstance(kernel, nvrtc.Kernel):
        nvrtc.run(kernel, grid, options.get("shared_bytes", 0), args)
    else:
        kernel[grid](*args, **_TRITON_OPTIONS | options)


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
