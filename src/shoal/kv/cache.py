"""All of one model's keys and values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import ModelSpec
from shoal.kernels.batch import PAGE_TOKENS, PagedKV
from shoal.kernels.matrix import cdiv
from shoal.kv.rings import LayerCache, Rings


class Capacity(NamedTuple):
    slots: int  # sequences at once
    context: int  # tokens in one sequence
    pool_pages: int  # pages that all sequences share, in each full-attention layer
    chunk_tokens: int  # rows in a prefill pass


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
        self._rings = {
            window: Rings(layers, capacity.slots, window, scratch, new_pool)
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
        """How far back the longest ring sees."""
        return max(self._windows)

    @property
    def ring_bytes(self) -> int:
        return sum(rings.pool.nbytes for rings in self._rings.values())

    @property
    def pool_bytes(self) -> int:
        return sum(layer.kv.pool.nbytes for layer in self._paged)

    def assign(self, slot: int, pages: Sequence[int]) -> None:
        self._table[slot, : len(pages)] = torch.tensor(pages, dtype=torch.int32)

    def for_prefill(self, slot: int, start: int, end: int) -> list[LayerCache]:
        return self._in_order(
            {w: rings.through_scratch(slot, start, end) for w, rings in self._rings.items()}
        )

    def _in_order(self, by_window: Mapping[int, list[LayerCache]]) -> list[LayerCache]:
        layers = {window: iter(caches) for window, caches in {0: self._paged, **by_window}.items()}
        return [next(layers[window]) for window in self._windows]
