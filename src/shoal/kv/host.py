"""The prefix cache's host RAM, in blocks, and the copies between it and pages on the device.

On a GPU every copy is queued on the stream that runs the model, and the engine never reads the
bytes itself. So it waits for no copy, and a page or block can be reused once its copy is queued.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.kv import pinned
from shoal.quant.matrix import cdiv

_BATCH_BYTES = 16 * 2**20
# Device memory for copies: one batch of pages, and a buffer to gather them through.
STAGING_BYTES = 2 * _BATCH_BYTES
# While the driver pins memory, no kernel can be launched. A slab this small takes a millisecond.
_SLAB_BYTES = 8 * 2**20
_BYTES_AHEAD = 512 * 2**20  # a few snapshots of Laguna


class Selection(NamedTuple):
    """Pages to copy: the same page numbers in each of several tensors."""

    pools: Sequence[Tensor]  # each with pages as its third axis
    pages: Sequence[int]

    @property
    def page_bytes(self) -> int:
        return sum(pool.nbytes // pool.shape[2] for pool in self.pools)


def upload(values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy integers to the device without waiting for it.

    PyTorch keeps the pinned source alive until the copy has run.
    """
    source = torch.tensor(values, dtype=dtype)
    return (source.pin_memory() if device.type == "cuda" else source).to(device, non_blocking=True)


class HostStore:
    """Equal blocks of host RAM, addressed by number.

    Pinning memory is slow, so a thread allocates it a slab at a time, ahead of need.
    """

    def __init__(self, max_bytes: int, block_bytes: int, device: torch.device) -> None:
        self._block_bytes, self._device = block_bytes, device
        # Only whole slabs are used, so a small limit gets small slabs and wastes little.
        self._slab_blocks = max(min(_SLAB_BYTES, max_bytes // 16) // block_bytes, 1)
        self._slab_bytes = self._slab_blocks * block_bytes
        self.blocks = max_bytes // self._slab_bytes * self._slab_blocks
        self._allocator = ThreadPoolExecutor(1, "host store")
        self._slabs: list[Future[Tensor]] = []
        self._growing = threading.Lock()
        if self.blocks:
            # Allocated now, so that no later copy can run out of device memory.
            size = max(_BATCH_BYTES, block_bytes)
            self._staging = torch.empty(2, size, dtype=torch.uint8, device=device)
            self._slab(0)
            wait(self._slabs)

    def blocks_for(self, selections: Sequence[Selection]) -> int:
        return sum(count for _, count in self._batches(selections))

    def save(self, selections: Sequence[Selection], blocks: Sequence[int]) -> None:
        for batch, count in self._batches(selections):
            self._save(batch, blocks[:count])
            blocks = blocks[count:]

    def load(self, selections: Sequence[Selection], blocks: Sequence[int]) -> None:
        for batch, count in self._batches(selections):
            self._load(batch, blocks[:count])
            blocks = blocks[count:]

    def copy(self, sources: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy blocks to other blocks, through the device, to keep in order with queued copies."""
        batch_blocks = self._staging.shape[1] // self._block_bytes
        for first in range(0, len(blocks), batch_blocks):
            part = slice(first, first + batch_blocks)
            staged = self._staging[0, : len(blocks[part]) * self._block_bytes]
            for on_device, on_host in self._runs(staged, sources[part]):
                on_device.copy_(on_host, non_blocking=True)
            for on_device, on_host in self._runs(staged, blocks[part]):
                on_host.copy_(on_device, non_blocking=True)

    def view(self, block: int) -> memoryview:
        """A block's bytes. Wait for queued copies before using them."""
        slab, place = divmod(block, self._slab_blocks)
        first = place * self._block_bytes
        return self._slab(slab).numpy().data[first : first + self._block_bytes]

    def close(self) -> None:
        self._allocator.shutdown(cancel_futures=True)
        self._slabs.clear()
        self._staging = torch.empty(0)

    def _batches(self, selections: Sequence[Selection]) -> Iterator[tuple[Selection, int]]:
        """Split selections into batches that fit the staging buffer, each with its block count."""
        for selection in selections:
            if page_bytes := selection.page_bytes:
                size = max(1, _BATCH_BYTES // page_bytes)
                for first in range(0, len(selection.pages), size):
                    pages = selection.pages[first : first + size]
                    blocks = cdiv(len(pages) * page_bytes, self._block_bytes)
                    yield Selection(selection.pools, pages), blocks

    def _save(self, batch: Selection, blocks: Sequence[int]) -> None:
        staged, pages = self._staged(batch), upload(batch.pages, torch.int64, self._device)
        for pool, part in _pool_parts(batch, staged):
            gathered = self._staging[1, : part.nbytes].view(part.dtype).view(part.shape)
            part.copy_(torch.index_select(pool, 2, pages, out=gathered))
        for on_device, on_host in self._runs(staged, blocks):
            on_host.copy_(on_device, non_blocking=True)

    def _load(self, batch: Selection, blocks: Sequence[int]) -> None:
        staged, pages = self._staged(batch), upload(batch.pages, torch.int64, self._device)
        for on_device, on_host in self._runs(staged, blocks):
            on_device.copy_(on_host, non_blocking=True)
        for pool, part in _pool_parts(batch, staged):
            pool.index_copy_(2, pages, part)

    def _staged(self, batch: Selection) -> Tensor:
        """The staging buffer as int64 [pages, n], in which each page's bytes are contiguous."""
        staged = self._staging[0, : len(batch.pages) * batch.page_bytes]
        return staged.view(torch.int64).view(len(batch.pages), -1)

    def _runs(self, staged: Tensor, blocks: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of staged bytes and their host memory, one pair for each run of adjacent blocks."""
        data, size, first = staged.view(-1).view(torch.uint8), self._block_bytes, 0
        for end in range(1, len(blocks) + 1):
            slab, offset = divmod(blocks[first], self._slab_blocks)
            adjacent = end < len(blocks) and blocks[end] == blocks[end - 1] + 1
            if not adjacent or offset + end - first == self._slab_blocks:
                part = data[first * size : end * size]
                yield part, self._slab(slab)[offset * size : offset * size + len(part)]
                first = end

    def _slab(self, number: int) -> Tensor:
        wanted = min(
            number + 1 + cdiv(_BYTES_AHEAD, self._slab_bytes), self.blocks // self._slab_blocks
        )
        with self._growing:  # the disk tier's threads call this too
            while len(self._slabs) < wanted:
                slab = self._allocator.submit(pinned.copy_buffer, self._slab_bytes, self._device)
                self._slabs.append(slab)
        return self._slabs[number].result()


def _pool_parts(batch: Selection, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of a pool and its part of the staging buffer, as int64 views with the same axes."""
    pools = [pool.flatten(3).view(torch.int64) for pool in batch.pools]
    parts = staged.split([pool.numel() // pool.shape[2] for pool in pools], 1)
    for pool, part in zip(pools, parts, strict=True):
        yield pool, part.unflatten(1, (*pool.shape[:2], -1)).movedim(0, 2)
