"""Connects the prefix cache, which holds no tensors, to a loaded model's KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from shoal.kv.device.cache import KVCache
from shoal.kv.host import HostStore, Selection


def block_bytes(cache: KVCache) -> int:
    """A block holds one page. If every layer has a window there are none, and any size will do."""
    return cache.full.cold.select([]).page_bytes or 2**16


class TensorStorage:
    """Implements `pages.Storage` and the disk tier's `BlockStorage`, which describe its methods."""

    def __init__(
        self, target: KVCache, drafter: KVCache | None, host_bytes: int, device: torch.device
    ) -> None:
        self._target, self._drafter, self._cold = target, drafter, target.full.cold
        self.block_bytes, self._device = block_bytes(target), device
        self._host = HostStore(host_bytes, self.block_bytes, device)
        self.host_blocks = self._host.blocks

    def map_pages(self, slot: int, first: int, physical: Sequence[int]) -> None:
        self._target.assign(slot, physical, first)

    def quantise_pages(self, slot: int, first: int, count: int) -> None:
        self._target.full.quantise_pages(slot, first, count)

    def restore_hot_pages(self, slot: int, pages: int) -> None:
        self._target.full.restore_hot_pages(slot, pages)

    def save_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._host.save([self._cold.select(physical)], blocks)

    def load_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._host.load([self._cold.select(physical)], blocks)
        self._cold.refresh(physical)

    def ring_blocks(self, pages: int, drafter: bool) -> int:
        return self._host.blocks_for(self._snapshot_pages(0, pages, drafter))

    def save_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._host.save(self._snapshot_pages(slot, pages, drafter), blocks)

    def load_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._host.load(self._snapshot_pages(slot, pages, drafter), blocks)

    def copy_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self.save_pages(physical, blocks)

    def copy_blocks(self, sources: Sequence[int], blocks: Sequence[int]) -> None:
        self._host.copy(sources, blocks)

    def fence(self) -> Callable[[], None]:
        if self._device.type != "cuda":
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))

        def wait() -> None:
            with torch.cuda.device(self._device):  # a new thread's current device is GPU 0
                event.synchronize()

        return wait

    def view(self, block: int) -> memoryview:
        return self._host.view(block)

    def close(self) -> None:
        self._host.close()
        del self._target, self._drafter, self._cold

    def _snapshot_pages(self, slot: int, pages: int, drafter: bool) -> list[Selection]:
        """The drafter's pages come last, so that a load can leave them out."""
        caches = [self._target, self._drafter] if drafter and self._drafter else [self._target]
        return [selection for cache in caches for selection in cache.snapshot_pages(slot, pages)]
