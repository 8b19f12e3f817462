"""The cold (quantised) pages of all full-attention layers, and their GPU pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.core import PAGE_TOKENS
from shoal.kernels.backend import Backend
from shoal.kernels.kv_quant.layout import ColdKV, Moves, PageFormat
from shoal.kv import pinned
from shoal.kv.config import CacheConfig
from shoal.kv.host import Selection, upload
from shoal.quant.matrix import cdiv


class PoolTraffic(NamedTuple):
    """Counts of pages, each of one layer and KV head, since start-up.

    A page counts once a round, and only if the pool is too small to hold every page.
    """

    reads: int
    misses: int  # of the reads, those served from host RAM
    fetched: int  # copied from host RAM into the pool


class ColdStore:
    """Holds every physical page in `home`, and those that the GPU has room for in `pool`.

    If all fit, the two are one tensor. Otherwise `home` is pinned host RAM, and `pool` a cache of
    it.
    """

    def __init__(
        self, layers: int, kv_heads: int, dim: int, config: CacheConfig, ops: Backend,
        device: torch.device,
    ) -> None:  # fmt: skip
        def blocks(count: int, size: int) -> Tensor:
            return torch.empty(heads, count, size, dtype=torch.uint8, device=device)

        kv, pages, heads = config.kv, config.pool_pages, layers * kv_heads
        resident = min(kv.resident_pages or pages, pages)
        page_format = PageFormat(kv.bits, dim, ops.kv_type.itemsize)
        home = pool = blocks(resident, page_format.record_bytes)
        if resident < pages:
            home = pinned.host_bytes((heads, pages, page_format.record_bytes), device)
        places = torch.arange(pages, dtype=torch.int32)
        places[resident:] = -1
        table_pages = cdiv(config.context, PAGE_TOKENS)
        self.all = ColdKV(
            page_format,
            torch.zeros(config.slots, table_pages, dtype=torch.int32, device=device),
            blocks(pages, page_format.key_bytes(4)) if kv.is_indexed(config.context) else None,
            home,
            pool,
            places.repeat(heads, 1).to(device),
            torch.zeros(heads, pages, device=device),
            torch.ones(heads, dim).to(device),
        )
        self.layers = [_slice_heads(self.all, i * kv_heads, kv_heads) for i in range(layers)]
        self._ops, self._look_ahead = ops, kv.look_ahead
        self._scores = torch.zeros(heads, pages, device=device)
        self._traffic = torch.zeros(3, dtype=torch.int64, device=device)
        sizes = (heads, resident), (heads, resident), (heads,)
        self._moves = Moves(*(torch.zeros(s, dtype=torch.int32, device=device) for s in sizes))

    @property
    def table_bytes(self) -> int:
        tables = self.all.table, self.all.places, self.all.interest, self._scores, *self._moves
        return sum(table.nbytes for table in tables)

    def traffic(self) -> PoolTraffic:
        return PoolTraffic(*self._traffic.tolist())

    def clear_nonfinite(self) -> None:
        """Only the scores: a cold page is always written whole before it is read."""
        for scores in (self.all.interest, self._scores):
            scores.nan_to_num_(0, 0, 0)

    def select(self, pages: Sequence[int]) -> Selection:
        """These physical pages, as a unit to copy to or from the prefix cache."""
        parts = (self.all.keys, self.all.home)
        return Selection([part[None] for part in parts if part is not None and len(part)], pages)

    def refresh(self, pages: Sequence[int]) -> None:
        """After these physical pages were written in `home`, update their copies in the pool."""
        if self.layers and self.all.paging:
            places = self.all.places
            numbers = upload(pages, torch.int32, places.device)
            counts = torch.full_like(places[:, 0], len(pages))
            moves = Moves(numbers.repeat(len(places), 1), places.index_select(1, numbers), counts)
            self._ops.fetch(self.all, moves)

    def update_pool(self) -> None:
        """After a round, queue copies into the pool of the pages that it most wanted.

        The copies run on the GPU while the host prepares the next round.
        """
        if self.layers and self.all.paging:
            self._ops.admit(self.all, self._scores, self._look_ahead, self._traffic, self._moves)
            self._ops.fetch(self.all, self._moves)


def _slice_heads(cold: ColdKV, first: int, count: int) -> ColdKV:
    """A view of `count` consecutive KV heads: one layer's."""
    part = slice(first, first + count)
    return ColdKV(
        cold.coding, cold.table, None if cold.keys is None else cold.keys[part], cold.home[part],
        cold.pool[part], cold.places[part], cold.interest[part], cold.balance[part],
    )  # fmt: skip
