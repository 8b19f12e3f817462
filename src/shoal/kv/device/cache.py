"""The KV cache of one model, which hands each layer its part for a pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shoal.checkpoint.spec import ModelSpec
from shoal.core import MAX_SPAN_ROWS, PAGE_TOKENS
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch
from shoal.kernels.kv_quant.layout import ChunkPattern, ColdAttentionModes
from shoal.kv.config import CacheConfig
from shoal.kv.device.full import FullLayers
from shoal.kv.device.layer import LayerCache
from shoal.kv.device.rings import Rings
from shoal.kv.host import Selection, upload


class KVCache:
    """Pages for a target's full-attention layers, and rings for its sliding-window layers.

    All of a drafter's layers use rings. One without a window gets a ring as long as the context.
    """

    def __init__(
        self, spec: ModelSpec, config: CacheConfig, ops: Backend, device: torch.device,
        zeroed: bool = False,
    ) -> None:  # fmt: skip
        """With `zeroed`, positions that were never written read as zeros on the CPU too.

        The kernel check needs that, because it runs rounds at positions that it has not prefilled.
        """

        def new_pool(pages: int) -> Tensor:
            # GPU kernels read whole pages, so unwritten positions must hold finite numbers. The
            # PyTorch reference reads only written ones, so the OS can commit memory as it is used.
            allocate = torch.zeros if zeroed or ops.kv_type != torch.float32 else torch.empty
            shape = (2, spec.kv_heads, pages, PAGE_TOKENS, spec.head_dim)
            return allocate(shape, dtype=ops.kv_type, device=device)

        is_drafter = spec.architecture == "dflash"
        # Each layer's ring length in tokens, or 0 for a paged layer.
        self.windows = [
            min(layer.window or config.context, config.context) if is_drafter or layer.window else 0
            for layer in spec.layers
        ]
        scratch = 0 if is_drafter else config.chunk_tokens
        # A round writes up to a span past the sequence's end, and a drafter its block after that.
        spare_tokens = 2 * MAX_SPAN_ROWS if is_drafter else MAX_SPAN_ROWS
        self._rings = {
            window: Rings(layers, config.slots, window, spare_tokens, scratch, new_pool)
            for window, layers in Counter(self.windows).items()
            if window
        }
        self.full = FullLayers(self.windows.count(0), spec, config, ops, new_pool, device)
        self.layers = self.for_round(ColdAttentionModes())
        self.config = config

    @property
    def ring_tokens(self) -> int:
        """How far back from a sequence's end attention or a snapshot may read the longest ring."""
        return max(self.windows) + 2 * PAGE_TOKENS  # a snapshot can end over a page back

    @property
    def ring_bytes(self) -> int:
        return sum(rings.pool.nbytes for rings in self._rings.values())

    def assign(self, slot: int, physical_pages: Sequence[int], first: int = 0) -> None:
        """Fill a slot's page table from entry `first` on.

        It is written in place, because captured CUDA graphs hold its address.
        """
        table = self.full.cold.all.table
        pages = upload(physical_pages, torch.int32, table.device)
        table[slot, first : first + len(pages)] = pages

    def clear_nonfinite(self) -> None:
        """Zero every NaN and infinity that a failed pass wrote, and change nothing else.

        Kernels read whole pages and mask by multiplying, so a stale NaN would spoil a later reply.
        """
        for rings in self._rings.values():
            rings.pool.nan_to_num_(0, 0, 0)
        self.full.clear_nonfinite()

    def snapshot_pages(self, slot: int, pages: int) -> list[Selection]:
        """The slot's own pages that must be saved to resume a sequence after its first `pages`."""
        sliding = [rings.snapshot_pages(slot, pages) for rings in self._rings.values()]
        return sliding + self.full.snapshot_pages(slot, pages)

    def for_round(self, modes: ColdAttentionModes) -> list[LayerCache]:
        """Each layer's cache for a decode round."""
        sliding = {window: rings.layers for window, rings in self._rings.items()}
        return self._in_layer_order({0: self.full.for_round(modes), **sliding})

    def for_prefill(self, batch: Batch, pattern: ChunkPattern) -> list[LayerCache]:
        """Each layer's cache for a chunk of one sequence.

        The chunk's place is read on the device, so that a CUDA graph can be replayed at another.
        """
        sliding = {window: rings.for_prefill(batch) for window, rings in self._rings.items()}
        return self._in_layer_order({0: self.full.for_prefill(batch, pattern), **sliding})

    def _in_layer_order(self, by_window: Mapping[int, Sequence[LayerCache]]) -> list[LayerCache]:
        layers = {window: iter(caches) for window, caches in by_window.items()}
        return [next(layers[window]) for window in self.windows]
