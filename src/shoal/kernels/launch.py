"""Launching Triton kernels, or only noting the launches so that they can be compiled ahead."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import triton
from torch import Tensor

from shoal.progress import Progress

# The tile layout suits mma.sync, which is all that RTX cards have. This keeps Hopper on it too.
os.environ.setdefault("DISABLE_MMA_V3", "1")


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


_noted: ContextVar[list[Launch] | None] = ContextVar("noted", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    noted = _noted.get()
    if noted is None:
        kernel[grid](*args, **options)
    else:  # a tensor stands as its type, so that noting keeps no memory alive
        types = tuple(arg.dtype if isinstance(arg, Tensor) else arg for arg in args)
        noted.append(Launch(kernel, types, options))


@contextmanager
def noting() -> Iterator[list[Launch]]:
    """Collect launches instead of running them. Their outputs stay unwritten."""
    launches: list[Launch] = []
    token = _noted.set(launches)
    try:
        yield launches
    finally:
        _noted.reset(token)


def only_noting() -> bool:
    return _noted.get() is not None


def compile_ahead(launches: Sequence[Launch], progress: Progress) -> list[Any]:
    """Compile on every core, or find in Triton's cache, each kernel that the launches need."""
    distinct = {repr(each): each for each in launches}.values()
    threads = min(16, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool) as compiling:
        for kernel, args, options in distinct:
            kernel.warmup(*args, grid=(1,), **options)
        for done, _ in enumerate(as_completed(compiling.raw_futures), 1):
            progress("Compiling kernels", done, len(compiling.raw_futures))
    return [future.result() for future in compiling.raw_futures]
