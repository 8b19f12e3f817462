"""Reference counts of pages, and their eviction to host RAM. It holds no tensors."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

_BATCH_PAGES = 12  # pages are evicted this many at a time, so that copies are few and large
# Pages are loaded this many at a time. Those evicted for the next batch then take the blocks that
# the last one left, and no fresh RAM has to be pinned for them while streams wait.
_SWAP_PAGES = 96


class Storage(Protocol):
    """Moves keys and values between physical pages, the slots' rings and blocks of host RAM.

    A block holds one page. Copies and model passes take effect in the order of the calls.
    """

    host_blocks: int

    def map_pages(self, slot: int, first: int, physical: Sequence[int]) -> None:
        """Fill a slot's page table from entry `first` on."""

    def quantise_pages(self, slot: int, first: int, count: int) -> None:
        """Write hot pages that rounds have filled to their physical pages.

        Prefill does that for the pages that it fills.
        """

    def restore_hot_pages(self, slot: int, pages: int) -> None:
        """Prepare a slot to resume after its first `pages` pages. Map them first."""

    def save_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy physical pages to host blocks."""

    def load_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy host blocks to physical pages."""

    def ring_blocks(self, pages: int, drafter: bool) -> int:
        """How many blocks a snapshot takes after `pages` pages, with the drafter's rings or not."""

    def save_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        """Take a snapshot of a slot after its first `pages` pages."""

    def load_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        """Restore a snapshot. One that has the drafter's rings may be loaded without them."""


@dataclass(eq=False, slots=True)
class Page:
    """The keys and values of 64 tokens in every full-attention layer.

    It is in a physical page or in a host block, and the other number is -1.
    """

    physical: int = -1
    block: int = -1
    holders: int = 1  # the sequences and cached prefixes that include it
    pins: int = 1  # sequences whose page tables point at it


class FreeList:
    """Unused numbers below `size`. The lowest go first, so memory is touched only when needed."""

    def __init__(self, size: int) -> None:
        self.size, self._unused = size, 0
        self._returned: list[int] = []

    def __len__(self) -> int:
        return self.size - self._unused + len(self._returned)

    def take(self, count: int) -> list[int]:
        assert count <= len(self)
        taken = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._unused = self._unused, self._unused + count - len(taken)
        return [*taken, *range(first, self._unused)]

    def give(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heapq.heappush(self._returned, number)


class PageAllocator:
    """A page exists while something holds it, and cannot be evicted while a sequence pins it."""

    def __init__(self, physical_pages: int, storage: Storage, reclaim: Callable[[], bool]) -> None:
        """`reclaim` drops one cached prefix to free memory, and returns False if none is left."""
        self.free_pages, self.blocks = FreeList(physical_pages), FreeList(storage.host_blocks)
        self._storage, self._reclaim = storage, reclaim
        # Pages that can be evicted: in a physical page but not pinned. The oldest is first.
        self._idle: OrderedDict[Page, None] = OrderedDict()
        self.host_blocks = storage.host_blocks  # less those given to `reserve_blocks`
        self._batch = max(1, min(_BATCH_PAGES, physical_pages // 8, storage.host_blocks // 8))

    @property
    def capacity(self) -> int:
        """The most pages that sequences may hold.

        One host block stays free, so that a physical page can be evicted to make room for another.
        """
        return self.free_pages.size + max(0, self.host_blocks - 1)

    @property
    def room(self) -> int:
        """How many more pages can be pinned."""
        return len(self.free_pages) + len(self._idle)

    def new(self, count: int) -> list[Page]:
        """Allocate physical pages, each held and pinned once."""
        pages: list[Page] = []
        while len(pages) < count:
            pages += map(Page, self._take_physical(count - len(pages)))
        return pages

    def new_on_host(self, count: int) -> list[Page]:
        """Allocate pages in free host blocks, each held once. The caller fills the blocks."""
        return [Page(block=block, pins=0) for block in self.blocks.take(count)]

    def reserve_blocks(self, count: int) -> list[int]:
        """Take host blocks out of the cache for good. The disk tier buffers its writes in them."""
        self.host_blocks -= count
        return self.blocks.take(count)

    def offload(self) -> None:
        """Evict all unpinned pages to the host, as far as it has free blocks."""
        if self._idle and self.blocks:
            self._evict(len(self.blocks))

    def hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders += 1

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders -= 1
            if page.holders:
                continue
            if page.physical < 0:
                self.blocks.give([page.block])
            else:
                del self._idle[page]
                self.free_pages.give([page.physical])

    def pin(self, pages: Sequence[Page]) -> None:
        """Keep these held pages from eviction, and load those that are on the host."""
        for page in pages:
            page.pins += 1
            self._idle.pop(page, None)
        on_host = [page for page in pages if page.physical < 0]
        while on_host:
            physical = self._take_physical(min(len(on_host), _SWAP_PAGES))
            batch, on_host = on_host[: len(physical)], on_host[len(physical) :]
            blocks = [page.block for page in batch]
            self._storage.load_pages(physical, blocks)
            self.blocks.give(blocks)
            for page, number in zip(batch, physical, strict=True):
                page.physical, page.block = number, -1

    def unpin(self, pages: Sequence[Page]) -> None:
        # A text's later pages are evicted first, since fewer prompts share them.
        for page in reversed(pages):
            page.pins -= 1
            if not page.pins:
                self._idle[page] = None

    def _take_physical(self, wanted: int) -> list[int]:
        """Take from 1 to `wanted` physical pages, evicting or dropping others if none is free."""
        while not self.free_pages:
            if len(self.blocks) >= min(wanted, self._batch) or not self._reclaim():
                self._evict(min(max(wanted, self._batch), len(self.blocks)))
        return self.free_pages.take(min(wanted, len(self.free_pages)))

    def _evict(self, limit: int) -> None:
        pages = list(islice(self._idle, limit))
        assert pages, "more pages are pinned than there is room for, or held than the capacity"
        physical, blocks = [page.physical for page in pages], self.blocks.take(len(pages))
        self._storage.save_pages(physical, blocks)
        self.free_pages.give(physical)
        for page, block in zip(pages, blocks, strict=True):
            del self._idle[page]
            page.physical, page.block = -1, block
