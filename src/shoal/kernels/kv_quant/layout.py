"""How a full-attention layer's past is stored, and which of it a row reads.

A row reads the sequence's first page and its own latest few just as they were written: those are
hot. Every other page is cold. It is read from the copy that was made when the page filled, which is
quantised unless --kv-bits is 16.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.core import PAGE_TOKENS

SCALE_BYTES = 2 * PAGE_TOKENS  # a bfloat16 for each token of a page
STEP = 0.335  # between 4-bit levels, in RMS: the least squared error for a normal distribution

# For choosing which pages the GPU pool keeps: see `Backend.admit`.
DECAY = 0.9  # multiplies a page's score each round
NEAR_MISS = 0.25  # an unpicked page earns some score if its weight is this share of the last pick's
NEWCOMER = 0.5  # multiplies the score of a page in RAM, so that equal pages do not keep swapping
AGEING = 0.99  # takes DECAY's place under LRU, where a read sets the score back to 1

# A fast prefill's tile of queries picks its pages by one query in this many: see `sampled_queries`.
SAMPLE_STEP = 8
SCAN_BYTES = 64 * 2**20  # of those queries' scores at once
_STAGING_BYTES = 72 * 2**20  # of records that prefill copies from host RAM at once, if a head's fit
# A chunk's cold pages are divided among the most splits that keep queries times splits within this.
COLD_SPLITS, MAX_SPLIT_QUERIES = (8, 4, 2), 1 << 18


def tile_queries(group: int, dim: int) -> int:
    """How many of a KV head's queries read the same pages in prefill: those of about 32 tokens."""
    return 128 if group >= 4 and dim <= 128 else 64


def cold_splits(rows: int, heads: int) -> int:
    """Among how many blocks a chunk's cold pages are divided.

    A short chunk gets more, or its last wave of blocks would leave much of the card idle.
    """
    return next((n for n in COLD_SPLITS if n * rows * heads <= MAX_SPLIT_QUERIES), 1)


def staged_heads(coding: PageFormat, kv_heads: int, pages: int) -> int:
    """How many KV heads' records, of so many pages each, prefill copies from host RAM at once."""
    return min(max(_STAGING_BYTES // (pages * coding.record_bytes), 1), kv_heads)


def padded_width(dim: int) -> int:
    """The channels of a head as the kernels hold it: a power of two, for the Hadamard transform."""
    return max(64, 1 << (dim - 1).bit_length())


class SparsePattern(NamedTuple):
    """Which pages a row reads. It depends on the row's position alone. All counts are of pages."""

    tail: int  # hot pages, ending with the row's own
    dense: int  # a row within this many pages of the start reads every page
    picks: int  # cold pages that a later row reads
    recent: bool = False  # those are the latest, and not the highest scoring

    @property
    def cold_from(self) -> int:
        """The first position for which some page is cold."""
        return (self.tail + 1) * PAGE_TOKENS

    def selects(self, position: int) -> bool:
        """Whether a row here picks its cold pages by their scores."""
        return not self.recent and position // PAGE_TOKENS >= self.dense


class ChunkPattern(NamedTuple):
    """Which pages a prefill chunk reads besides its own. Its first row decides which are cold."""

    tail: int  # hot pages, ending with the first row's own
    pages: int  # the most cold pages that a query reads
    selects: bool = False  # each tile picks those by their scores; otherwise they are the latest


class ColdAttentionModes(NamedTuple):
    """How a round's rows read cold pages. Kernels are launched only for the modes that are set."""

    sweeping: bool = True  # some row reads a run of consecutive pages: all, or the latest
    selecting: bool = False  # some row picks pages by their scores


class PageFormat(NamedTuple):
    """The bytes of one cold page of one KV head.

    A block is 64 rows of integer levels, then a bfloat16 scale for each row and, for keys, their
    bfloat16 mean. At 4 bits, channel j is the low half of a byte and j + width / 2 the high half.

    A record is what the pool stores for the page. At 4 bits it is a block of values, since the key
    index has the keys. At 8 it is a block of keys and one of values. At 16 it is both, unquantised.
    """

    bits: int
    dim: int
    plain_bytes: int  # of a number that is not quantised

    @property
    def width(self) -> int:
        return padded_width(self.dim)

    def value_bytes(self, bits: int) -> int:
        return PAGE_TOKENS * self.width * bits // 8 + SCALE_BYTES

    def key_bytes(self, bits: int) -> int:
        return self.value_bytes(bits) + 2 * self.width

    @property
    def record_bytes(self) -> int:
        if self.bits == 16:
            return 2 * PAGE_TOKENS * self.dim * self.plain_bytes
        return self.value_bytes(self.bits) + (self.key_bytes(8) if self.bits == 8 else 0)


class ColdKV(NamedTuple):
    """Cold pages. `heads` are one layer's KV heads, or those of all layers in order.

    `pages` are physical pages, which sequences share. `home` holds them all. If the GPU has room
    for that, `pool` is the same tensor; otherwise `home` is in host RAM, and `pool` caches it.
    """

    coding: PageFormat
    table: Tensor  # int32 [slots, pages of a sequence]: the physical page of each
    keys: Tensor | None  # uint8 [heads, pages, bytes]: the key index, 4-bit and always on the GPU
    home: Tensor  # uint8 [heads, pages, record bytes]
    pool: Tensor  # uint8 [heads, places, record bytes]
    places: Tensor  # int32 [heads, pages]: where each is in the pool, or -1
    interest: Tensor  # float32 [heads, pages]: 1 if read in this round, less if nearly picked
    balance: Tensor  # float32 [heads, dim]: divides keys and multiplies queries, before rotation

    @property
    def paging(self) -> bool:
        return self.pool.shape[1] < self.home.shape[1]


class QuantisedQueries(NamedTuple):
    levels: Tensor  # int8 [rows, heads, width]: balanced and rotated, as the keys are
    scales: Tensor  # float32 [rows, heads]

    @staticmethod
    def empty(queries: Tensor) -> QuantisedQueries:
        rows, heads, dim = queries.shape
        levels = queries.new_empty(rows, heads, padded_width(dim), dtype=torch.int8)
        return QuantisedQueries(levels, queries.new_empty(rows, heads, dtype=torch.float32))


class Moves(NamedTuple):
    """Pages to copy from `home` into the pool, listed for each head."""

    pages: Tensor  # int32 [heads, capacity]: physical pages
    places: Tensor  # int32 [heads, capacity]: where each goes; -1 skips one
    counts: Tensor  # int32 [heads]: the lengths of the lists


class PartialAttention(NamedTuple):
    """Attention over some of the keys, to be merged with that over the others."""

    values: Tensor  # [rows, heads, splits, channels], each split normalised by itself
    lse: Tensor  # float32 [rows, heads, splits]: the log-sum-exp of its scores, in base 2
