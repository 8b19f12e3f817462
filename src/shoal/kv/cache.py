"""All of one model's keys and values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import ModelSpec
from shoal.kernels.batch import MAX_SPAN_ROWS, PAGE_TOKENS, PagedKV
from shoal.kernels.matrix import cdiv
from shoal.kv.host import Selection, upload
from shoal.kv.rings import LayerCache, Rings


class Capacity(NamedTuple):
    slots: int  # sequences at once
    context: int  # tokens in one sequence
    pool_pages: int  # pages that all sequences share, in each full-attention layer
    chunk_tokens: int  # rows in a prefill pass
    host_bytes: int = 0  # for snapshots, and for pages that have left the pool


class KVCache:
    """A target's full-attention layers are paged. A drafter's are rings as long as the context."""

    def __init__(
        self, spec: ModelSpec, capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        def new_pool(pages: int) -> Tensor:
            # Kernels read whole pages, so these must be finite. The twins read only what was
            # written, which lets the system commit memory as it is used.
            allocate = torch.empty if dtype == torch.float32 else torch.zeros
            shape = (2, spec.kv_heads, pages, PAGE_TOKENS, spec.head_dim)
            return allocate(shape, dtype=dtype, device=device)

        drafter = spec.architecture == "dflash"
        self._windows = [
            min(layer.window or capacity.context, capacity.context)
            if drafter or layer.window
            else 0
            for layer in spec.layers
        ]
        scratch = 0 if drafter else capacity.chunk_tokens
        ahead = 2 * MAX_SPAN_ROWS if drafter else MAX_SPAN_ROWS  # a drafter's block follows a span
        self._rings = {
            window: Rings(layers, capacity.slots, window, ahead, scratch, new_pool)
            for window, layers in Counter(self._windows).items()
            if window
        }
        width = cdiv(capacity.context, PAGE_TOKENS)
        self._table = torch.zeros(capacity.slots, width, dtype=torch.int32, device=device)
        self._paged = [
            LayerCache(PagedKV(new_pool(capacity.pool_pages), self._table))
            for _ in range(self._windows.count(0))
        ]
        self.layers = self._in_order({w: rings.layers for w, rings in self._rings.items()})

    @property
    def reach(self) -> int:
        """How many of a sequence's last positions its longest ring may be asked for."""
        return max(self._windows) + 2 * PAGE_TOKENS  # a snapshot can lie over a page back

    @property
    def ring_bytes(self) -> int:
        return sum(rings.pool.nbytes for rings in self._rings.values())

    @property
    def pool_bytes(self) -> int:
        return sum(layer.kv.pool.nbytes for layer in self._paged)

    def assign(self, slot: int, frames: Sequence[int], first: int = 0) -> None:
        """Fill a slot's page table from entry `first` on: in place, since graphs point at it."""
        entries = upload(frames, torch.int32, self._table.device)
        self._table[slot, first : first + len(frames)] = entries

    def in_pool(self, frames: Sequence[int]) -> Selection:
        return Selection([layer.kv.pool for layer in self._paged], frames)

    def in_rings(self, slot: int, pages: int) -> list[Selection]:
        return [rings.window(slot, pages) for rings in self._rings.values()]

    def for_prefill(self, slot: int, start: int, end: int) -> list[LayerCache]:
        return self._in_order(
            {w: rings.through_scratch(slot, start, end) for w, rings in self._rings.items()}
        )

    def _in_order(self, by_window: Mapping[int, list[LayerCache]]) -> list[LayerCache]:
        layers = {window: iter(caches) for window, caches in {0: self._paged, **by_window}.items()}
        return [next(layers[window]) for window in self._windows]
