"""Ring buffers of keys and values, for sliding-window layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import LayerSpec
from shoal.core import PAGE_TOKENS
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV, Ring
from shoal.kv.host import Selection
from shoal.quant.matrix import cdiv

NewPool = Callable[[int], Tensor]
"""Allocates a pool with this many pages."""


def copy_along(source: Tensor, to: Tensor, places: Tensor) -> None:
    """Copy entries `places[0]` of the source's third axis to entries `places[1]` of the other's."""
    # PyTorch moves one element a thread, so wide elements go quicker.
    to.view(torch.int64).index_copy_(
        2, places[1], source.view(torch.int64).index_select(2, places[0])
    )


class RingCache(NamedTuple):
    """A sliding-window layer's cache for one pass."""

    kv: PagedKV
    # In prefill, [2, pages]: pages of the scratch, and the ring pages to copy them to.
    copy_back: Tensor | None = None

    def attend(
        self, ops: Backend, queries: Queries | RawQKV, spec: LayerSpec, batch: Batch
    ) -> Activations:
        attended = ops.attend(queries, self.kv, spec.window, spec.causal, batch)
        self.settle()
        return attended

    def settle(self) -> None:
        """After a prefill chunk, copy its last pages from the shared scratch into the ring."""
        if self.copy_back is not None:
            copy_along(self.kv.pool, self.kv.pool, self.copy_back)


class Rings:
    """A ring for each layer and slot, and one scratch that all of them share in prefill.

    A ring holds the window, one more page, and the `spare_tokens` that a round may write past the
    sequence's end. So rejected drafts overwrite no key that is still in view, and need no rollback.
    The window that ends with the last whole page also stays intact, so it can be saved while a
    round is running.
    """

    def __init__(
        self, layers: int, slots: int, window: int, spare_tokens: int, scratch_tokens: int,
        new_pool: NewPool,
    ) -> None:  # fmt: skip
        self._window_pages = cdiv(window, PAGE_TOKENS)
        self.ring_pages = self._window_pages + 1 + cdiv(spare_tokens, PAGE_TOKENS)
        self._first_scratch = layers * slots * self.ring_pages
        self.pool = new_pool(self._first_scratch + cdiv(scratch_tokens, PAGE_TOKENS))
        self._tables = torch.arange(self._first_scratch, dtype=torch.int32).view(layers, slots, -1)
        tables = self._device_tables = self._tables.to(self.pool.device)
        rings = (Ring(layer * slots * self.ring_pages, self.ring_pages) for layer in range(layers))
        self.layers = [
            RingCache(PagedKV(self.pool, *each)) for each in zip(tables, rings, strict=True)
        ]

    def snapshot_pages(self, slot: int, pages: int) -> Selection:
        """The pages of every layer's window that ends with the sequence's first `pages` pages."""
        numbers = torch.arange(max(0, pages - self._window_pages), pages) % self.ring_pages
        return Selection([self.pool], self._tables[:, slot, numbers].flatten().tolist())

    def for_prefill(self, batch: Batch) -> list[RingCache]:
        """Each layer's cache for a prefill chunk, which may be longer than the ring.

        The page tables list the ring's pages up to the chunk's first, and scratch pages after it.
        """
        _, rows, start, slot = batch.spans.unbind(1)
        first, last = start // PAGE_TOKENS, (start + rows - 1) // PAGE_TOKENS
        new_pages, oldest = cdiv(batch.rows, PAGE_TOKENS), first - self.ring_pages + 1
        columns = torch.arange(self.ring_pages + new_pages, dtype=torch.int32, device=start.device)
        numbers = oldest + (columns - oldest) % len(columns)
        in_ring = self._device_tables[:, :, numbers % self.ring_pages]
        tables = torch.where(numbers > first, self._first_scratch + numbers - first - 1, in_ring)
        # Where the chunk has fewer new pages, its first page is copied onto itself.
        kept = (last - columns[: min(new_pages, self.ring_pages)]).maximum(first) % len(columns)
        copies = torch.stack([tables[:, slot, kept], in_ring[:, slot, kept]], 1).long()
        return [
            RingCache(PagedKV(self.pool, table), copy_back)
            for table, copy_back in zip(tables.contiguous(), copies, strict=True)
        ]
