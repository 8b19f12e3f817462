"""The size and format of the KV cache."""

from __future__ import annotations

from typing import NamedTuple

from shoal.config import Attend
from shoal.core import PAGE_TOKENS
from shoal.kernels.kv_quant.layout import ChunkPattern, SparsePattern

# Even a fast prefill gives this many tokens at the end of a prompt full attention.
EXACT_TOKENS = 2048
_MAX_TAIL_PAGES = 9  # the most pages at the end of a sequence that are kept unquantised
_UNLIMITED_PAGES = 1 << 24
_FAST_PREFILL = Attend(32768, 8192)  # stands in for `--attend all`


class KVConfig(NamedTuple):
    """How full-attention layers store and attend to earlier tokens. The default is exact."""

    bits: int = 16
    attend: Attend | None = None
    fast_prefill: bool = False
    # How many physical pages fit on the GPU, if not all do. The others are read from host RAM.
    resident_pages: int | None = None
    # Choose the resident pages by how often rows read or nearly read them, instead of by LRU.
    look_ahead: bool = True

    @property
    def pattern(self) -> SparsePattern:
        """The `attend` setting, counted in pages."""
        if self.attend is None:
            return SparsePattern(_MAX_TAIL_PAGES, _UNLIMITED_PAGES, 0)
        dense, budget = self.attend.dense // PAGE_TOKENS, self.attend.budget // PAGE_TOKENS
        tail = min(max(budget // 4, 2), _MAX_TAIL_PAGES)
        return SparsePattern(tail, dense, budget - 1 - tail, self.attend.recent)

    def is_indexed(self, context: int) -> bool:
        """Whether there is a 4-bit key index: for selection, or as the only copy of the keys."""
        return self.bits == 4 or self.pattern.selects(context - 1)

    @property
    def fast_tokens(self) -> int:
        """How many tokens before its own chunk a token attends to in a fast prefill.

        About 32 tokens share their picks, so they need more pages than one row does: half of
        `attend.dense`, if that is more than `attend.budget`.
        """
        attend = self.attend or _FAST_PREFILL
        return max(attend.budget, attend.dense // 2)

    def chunk_pattern(self, start: int | None, fast: bool = False) -> ChunkPattern:
        """For a chunk from position `start`. None gives one that reads all, from any start."""
        tail, attend = self.pattern.tail, self.attend or _FAST_PREFILL
        if start is not None and start < self.pattern.cold_from:
            return ChunkPattern(tail, 0)
        if start is None or not fast or start < max(attend.dense, self.fast_tokens + PAGE_TOKENS):
            return ChunkPattern(tail, _UNLIMITED_PAGES)
        return ChunkPattern(tail, self.fast_tokens // PAGE_TOKENS - tail, not attend.recent)

    def skips_pages(self, start: int) -> bool:
        """Whether a fast chunk from position `start` reads less than an exact one."""
        return self.chunk_pattern(start, fast=True) != self.chunk_pattern(start)

    def cut_chunk(self, start: int, end: int, prompt_tokens: int) -> tuple[int, bool]:
        """Where a chunk ends, and whether it is fast. One that is stops before the exact tokens."""
        exact_from = (prompt_tokens - 1 - EXACT_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
        fast = self.fast_prefill and start < exact_from and self.skips_pages(start)
        return min(end, exact_from) if fast else end, fast


class CacheConfig(NamedTuple):
    """The sizes that the memory plan chose for the cache."""

    slots: int  # sequences at once
    context: int  # tokens in one sequence
    pool_pages: int  # physical pages, which all sequences share
    chunk_tokens: int  # tokens in a prefill chunk: whole pages, unless it is the whole context
    host_bytes: int = 0  # host RAM for the prefix cache: snapshots and evicted pages
    kv: KVConfig = KVConfig()
