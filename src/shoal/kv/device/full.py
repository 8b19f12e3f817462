"""The cache of full-attention layers: each slot's hot pages, over the shared cold pages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.checkpoint.spec import LayerSpec, ModelSpec
from shoal.core import PAGE_TOKENS
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Activations, Batch, PagedKV, Queries, RawQKV, Ring
from shoal.kernels.kv_quant.layout import ChunkPattern, ColdAttentionModes, ColdKV, SparsePattern
from shoal.kv.config import CacheConfig
from shoal.kv.device.cold import ColdStore
from shoal.kv.device.rings import NewPool, copy_along
from shoal.kv.host import Selection
from shoal.quant.matrix import cdiv


class PagedRoundCache(NamedTuple):
    """A full-attention layer's cache for a decode round."""

    kv: PagedKV
    cold: ColdKV
    pattern: SparsePattern
    modes: ColdAttentionModes

    def attend(
        self, ops: Backend, queries: Queries | RawQKV, spec: LayerSpec, batch: Batch
    ) -> Activations:
        return ops.attend_paged(queries, self.kv, self.cold, self.pattern, self.modes, batch)


@dataclass(frozen=True)
class PagedPrefillCache:
    """A full-attention layer's cache for a prefill chunk.

    The chunk writes its keys and values to a scratch that all layers share, and the slot's hot
    pages join them there. After attention, the chunk's whole pages are quantised from the scratch,
    and its last pages are copied to the hot ones.
    """

    kv: PagedKV
    hot: PagedKV
    cold: ColdKV
    pattern: ChunkPattern
    copy_in: Tensor  # [2, tokens]: tokens of the hot pool, and their places in the scratch
    copy_back: Tensor  # [2, pages]: pages of the scratch, and the hot pages to copy them to

    def attend(
        self, ops: Backend, queries: Queries | RawQKV, spec: LayerSpec, batch: Batch
    ) -> Activations:
        scratch, hot = self.kv, self.hot
        if isinstance(queries, RawQKV):
            queries = ops.rope(queries, batch, scratch)
        copy_along(hot.pool.flatten(2, 3), scratch.pool.flatten(2, 3), self.copy_in)
        attended = ops.attend_prefill(queries, scratch, self.cold, self.pattern, batch)
        ops.quantise_chunk(scratch, self.cold, batch)
        copy_along(scratch.pool, hot.pool, self.copy_back)
        return attended


class FullLayers:
    """The hot and cold pages of all full-attention layers.

    A slot's hot pages are the sequence's first page and a ring. The ring holds the latest
    `pattern.tail` pages, and one more for a round that crosses a page boundary.

    A page is quantised as soon as it is full, though attention reads the hot copy for a while
    longer. So other sequences can share it at once.
    """

    def __init__(
        self, layers: int, spec: ModelSpec, config: CacheConfig, ops: Backend, new_pool: NewPool,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._ops, self._kv, self._device = ops, config.kv, device
        self._pattern = self._kv.pattern
        self.cold = ColdStore(layers, spec.kv_heads, spec.head_dim, config, ops, device)
        table_pages, ring = cdiv(config.context, PAGE_TOKENS), self._pattern.tail + 1
        pages = [0, *(1 + number % ring for number in range(1, table_pages))]
        slots = torch.arange(config.slots, dtype=torch.int32)[:, None]
        table = (slots * (1 + ring) + torch.tensor(pages, dtype=torch.int32)).to(device)
        pools = new_pool(layers * config.slots * (1 + ring))
        shape = (layers, 2, spec.kv_heads, config.slots * (1 + ring), PAGE_TOKENS, spec.head_dim)
        self._hot = PagedKV(pools.view(shape), table)
        self._layers = [PagedKV(pool, table, Ring(0, ring, True)) for pool in self._hot.pool]
        # The scratch has page 0, a ring for the other hot pages and a chunk, and one spare page.
        near = self._pattern.tail + cdiv(config.chunk_tokens, PAGE_TOKENS)
        near_pages = [0, *(1 + number % near for number in range(1, table_pages))]
        near_table = torch.tensor(near_pages, dtype=torch.int32).repeat(config.slots, 1)
        self._scratch = PagedKV(new_pool(near + 2 if layers else 0), near_table.to(device))

    @property
    def hot_bytes(self) -> int:
        return self._hot.pool.nbytes + self._scratch.pool.nbytes

    def for_round(self, modes: ColdAttentionModes) -> list[PagedRoundCache]:
        layers = zip(self._layers, self.cold.layers, strict=True)
        return [PagedRoundCache(hot, cold, self._pattern, modes) for hot, cold in layers]

    def for_prefill(self, batch: Batch, pattern: ChunkPattern) -> list[PagedPrefillCache]:
        if not self._layers:
            return []
        _, rows, start, slot = batch.spans.long().unbind(1)
        tables = torch.stack([self._hot.table[slot][0], self._scratch.table[0]]).long()
        first, last = start // PAGE_TOKENS, (start + rows - 1) // PAGE_TOKENS
        back = torch.arange(pattern.tail + 1, device=self._device)

        # The chunk's first page may hold its own keys already, so only earlier tokens are copied
        # in. The others go to the spare page, which keeps the list's length the same at any start.
        numbers = pad((first - back[:-1]).clamp(min=0), (1, 0))[:, None]
        offsets = torch.arange(PAGE_TOKENS, device=self._device)
        hot, near = tables[:, numbers]
        spare = self._scratch.pool.shape[2] - 1
        near = torch.where(numbers * PAGE_TOKENS + offsets < start, near, spare)
        copy_in = (torch.stack([hot.expand_as(near), near]) * PAGE_TOKENS + offsets).flatten(1)
        copy_back = tables[:, pad((last - back).maximum(first), (1, 0))].flip(0)
        return [
            PagedPrefillCache(self._scratch, hot, cold, pattern, copy_in, copy_back)
            for hot, cold in zip(self._layers, self.cold.layers, strict=True)
        ]

    def quantise_pages(self, slot: int, first: int, count: int) -> None:
        """Write `count` of a slot's hot pages, from number `first`, to their physical pages."""
        if self._layers:
            self._ops.quantise_pages(self._hot, self.cold.all, slot, first, count)

    def clear_nonfinite(self) -> None:
        for pages in (self._hot, self._scratch):
            pages.pool.nan_to_num_(0, 0, 0)
        self.cold.clear_nonfinite()

    def snapshot_pages(self, slot: int, pages: int) -> list[Selection]:
        """The hot pages to save, so that a sequence can resume after its first `pages` pages.

        At 16 bits there are none, because `restore_hot_pages` can rebuild them.
        """
        if self._kv.bits == 16 or not self._layers:
            return []
        pools = [hot.pool for hot in self._layers]
        return [Selection(pools, self._hot_pages(slot, self._hot_numbers(pages)))]

    def restore_hot_pages(self, slot: int, pages: int) -> None:
        """At 16 bits, refill a slot's hot pages from the cold ones, which are exact copies."""
        if self._kv.bits == 16 and self._layers:
            cold, numbers = self.cold.all, self._hot_numbers(pages)
            for number, page in zip(numbers, self._hot_pages(slot, numbers), strict=True):
                to = self._hot.pool[:, :, :, page].transpose(1, 2)
                physical = cold.table[slot, number : number + 1]
                to.copy_(cold.home.view(to.dtype).index_select(1, physical).view(to.shape))

    def _hot_numbers(self, pages: int) -> list[int]:
        """The existing pages that are hot for the token that follows the first `pages` pages."""
        return [0, *range(max(1, pages - self._pattern.tail + 1), pages)]

    def _hot_pages(self, slot: int, numbers: Sequence[int]) -> list[int]:
        """Where these pages of a slot's sequence lie in the pool of hot pages."""
        ring = self._pattern.tail + 1
        return [slot * (1 + ring) + (number and 1 + number % ring) for number in numbers]
