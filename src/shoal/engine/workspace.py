"""The one block of GPU memory in which rounds and prefill passes take turns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shoal.garbage import uncollected


class Workspace:
    """Graphs keep addresses in it, so nothing made in it may be needed after another pass starts.

    PyTorch carves the tensors of one pool and stream out of the block, which stays whole between
    passes. Left to itself it would keep a block for each size it had met.

    PyTorch aborts the process if a pool is destroyed while any is in use, or during a capture. So
    no garbage is collected then: it may hold the workspace of a model that was never closed.

    Graphs are captured on its stream. When a pinned tensor is freed, PyTorch records an event on
    each stream that has copied it. During a capture that event is invalid, and a later pinned
    allocation fails with "invalid argument". So what is pinned and copied here must be freed at
    once, not left to another thread that may hold it through a traceback or a stack frame.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._pool, self.stream = torch.cuda.MemPool(), torch.cuda.Stream(device)
        self.handle: Any = self._pool.id
        with self.entered():
            torch.empty(nbytes, dtype=torch.uint8, device=device)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The work inside keeps its place in the order of the current stream's."""
        outer = torch.cuda.current_stream()
        self.stream.wait_stream(outer)
        try:
            with uncollected(), torch.cuda.use_mem_pool(self._pool), torch.cuda.stream(self.stream):
                yield
        finally:
            outer.wait_stream(self.stream)
