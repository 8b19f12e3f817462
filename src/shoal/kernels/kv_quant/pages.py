"""Quantising full pages of keys and values.

The page's mean is subtracted from its keys, and each key channel is divided by `balance`, which the
queries are multiplied by. Keys and values then get a Hadamard rotation, which leaves every channel
close to normally distributed, and are rounded to evenly spaced levels.

A token's scale is chosen so that the original vector's dot product with the quantised one equals
that with itself. A least-squares scale would shrink the score of the key that best matches a query.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch, PagedKV
from shoal.kernels.kv_quant import layout
from shoal.kernels.kv_quant.layout import ColdKV
from shoal.kernels.runtime.launch import launch
from shoal.kernels.runtime.primitives import PAGE_TOKENS
from shoal.quant.matrix import cdiv

SCALE_BYTES, STEP = tl.constexpr(layout.SCALE_BYTES), tl.constexpr(layout.STEP)


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    """The orthonormal Hadamard transform of each row, which is its own inverse."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    second = (tl.arange(0, 2) == 1)[None, :, None]
    for stage in tl.static_range(10):
        if WIDTH >> stage > 1:
            pairs = x.reshape(ROWS * WIDTH >> stage + 1, 2, 1 << stage)
            x = (tl.sum(pairs, 1, keep_dims=True) - tl.where(second, 2 * pairs, 0.0)).reshape(
                ROWS, WIDTH
            )
    return x * WIDTH**-0.5


@triton.jit
def as_bf16(bytes_at: tl.tensor) -> tl.tensor:
    return bytes_at.to(tl.pointer_type(tl.bfloat16))


@triton.jit
def scales_of(block: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Points at a block's 64 scales. The keys' mean follows them."""
    return as_bf16(block + PAGE_TOKENS * WIDTH * BITS // 8)


@triton.jit
def record_at(
    home: tl.tensor, pool: tl.tensor, head: tl.tensor, page: tl.tensor, place: tl.tensor,
    n_pages: tl.tensor, pool_places: tl.tensor, RECORD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Points at a page's record: in the pool if it is there, and otherwise in host RAM."""
    number = tl.where(place < 0, head * n_pages + page, head * pool_places + place)
    return tl.where(place < 0, home, pool) + number.to(tl.int64) * RECORD


@triton.jit
def _halves(x: tl.tensor) -> tl.tensor:
    return tl.split(x.reshape(PAGE_TOKENS, 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _store_block(block: tl.tensor, x: tl.tensor, mean: tl.tensor, BITS: tl.constexpr) -> None:
    """Quantise rotated vectors [64, width] into a block."""
    WIDTH: tl.constexpr = x.shape[1]
    t, d, energy = tl.arange(0, PAGE_TOKENS), tl.arange(0, WIDTH), tl.sum(x * x, 1)
    codes = block.to(tl.pointer_type(tl.int8)) + t[:, None] * (WIDTH * BITS // 8)
    if BITS == 4:
        step = tl.maximum(STEP * tl.sqrt(energy / WIDTH), 1e-30)
        steps = tl.minimum(tl.maximum(tl.floor(x / step[:, None]), -8.0), 7.0)
        levels = 16 * steps + 8
        low, high = _halves(steps.to(tl.int32))
        tl.store(codes + tl.arange(0, WIDTH // 2), (low & 15 | high << 4).to(tl.int8))
    else:
        levels = tl.floor(x * 127 / tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None] + 0.5)
        tl.store(codes + d, levels.to(tl.int8))
    scales = scales_of(block, BITS, WIDTH)
    tl.store(scales + t, energy / tl.maximum(tl.sum(x * levels, 1), 1e-30))
    if mean is not None:
        tl.store(scales + PAGE_TOKENS + d, mean)


@triton.jit
def _centred(keys: tl.tensor, balance: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A page's keys as they are quantised, and the mean that was taken from them."""
    d, mean = (
        tl.arange(0, keys.shape[1]),
        (tl.sum(keys.to(tl.float32), 0) / PAGE_TOKENS).to(tl.bfloat16),
    )
    return rotate(
        (keys.to(tl.float32) - mean.to(tl.float32)) / tl.load(balance + d, d < DIM, 1.0)
    ), mean


@triton.jit(
    do_not_specialize=[
        "source_table", "table", "places", "source_pages", "source_width", "n_pages", "pool_places",
        "first", "width",
    ]
)  # fmt: skip
def _quantise_kernel(
    source: tl.tensor, source_table: tl.tensor, table: tl.tensor, index: tl.tensor,
    home: tl.tensor, pool: tl.tensor, places: tl.tensor, balance: tl.tensor,
    source_pages: tl.tensor, source_width: tl.tensor, n_pages: tl.tensor, pool_places: tl.tensor,
    span: tl.tensor, first: tl.tensor, width: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, ENTRY: tl.constexpr, RECORD: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise pages from number `first` on or, with a `span`, those that its rows filled."""
    number, head = first + tl.program_id(0), tl.program_id(1)
    if span is not None:
        rows, start, slot = tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
        number += start // PAGE_TOKENS
        if number >= (start + rows) // PAGE_TOKENS:
            return
        source_table += slot * source_width
        table += slot * width
    d, page = tl.arange(0, WIDTH), tl.load(table + number)
    at = tl.arange(0, PAGE_TOKENS)[:, None] * DIM + d
    plane = source_pages.to(tl.int64) * (PAGE_TOKENS * DIM)
    source += (head + head // KV_HEADS * KV_HEADS) * plane
    source += tl.load(source_table + number % source_width) * (PAGE_TOKENS * DIM)
    keys = tl.load(source + at, d[None, :] < DIM, 0.0)
    values = tl.load(source + KV_HEADS * plane + at, d[None, :] < DIM, 0.0)

    centred, mean = _centred(keys, balance + head * DIM, DIM)
    if index is not None:
        _store_block(index + (head * n_pages + page).to(tl.int64) * ENTRY, centred, mean, 4)
    place = tl.load(places + head * n_pages + page)
    # Write the record in `home`, and a second time if the pool has its own copy of the page.
    for copy in range(1 + ((place >= 0) & (pool_places < n_pages)).to(tl.int32)):
        where = tl.where(copy == 0, -1, place)
        record = record_at(home, pool, head, page, where, n_pages, pool_places, RECORD)
        if BITS == 16:
            tl.store(as_bf16(record) + at, keys, d[None, :] < DIM)
            tl.store(as_bf16(record) + PAGE_TOKENS * DIM + at, values, d[None, :] < DIM)
        else:
            if BITS == 8:
                _store_block(record, centred, mean, 8)
            record += RECORD - PAGE_TOKENS * WIDTH * BITS // 8 - SCALE_BYTES
            _store_block(record, rotate(values.to(tl.float32)), None, BITS)


@triton.jit(do_not_specialize=["places", "width", "n_pages", "pool_places", "tail"])
def _index_kernel(
    span: tl.tensor, table: tl.tensor, home: tl.tensor, pool: tl.tensor, places: tl.tensor,
    balance: tl.tensor, out: tl.tensor, width: tl.tensor, n_pages: tl.tensor,
    pool_places: tl.tensor, tail: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
    BITS: tl.constexpr, ENTRY: tl.constexpr, RECORD: tl.constexpr,
) -> None:  # fmt: skip
    number, head = tl.program_id(0), tl.program_id(1)
    if number > tl.load(span + 2) // PAGE_TOKENS - tail:
        return
    page = tl.load(table + tl.load(span + 3) * width + number)
    place = tl.load(places + head * n_pages + page)
    record = record_at(home, pool, head, page, place, n_pages, pool_places, RECORD)
    t, d = tl.arange(0, PAGE_TOKENS)[:, None], tl.arange(0, WIDTH)
    if BITS == 16:
        keys = tl.load(as_bf16(record) + t * DIM + d, d[None, :] < DIM, 0.0)
        centred, mean = _centred(keys, balance + head * DIM, DIM)
    else:
        scales = scales_of(record, BITS, WIDTH)
        levels = tl.load(record.to(tl.pointer_type(tl.int8)) + t * WIDTH + d).to(tl.float32)
        centred, mean = (
            levels * tl.load(scales + t).to(tl.float32),
            tl.load(scales + PAGE_TOKENS + d),
        )
    _store_block(out + (head * width + number).to(tl.int64) * ENTRY, centred, mean, 4)


def sizes_of(cold: ColdKV) -> dict[str, int]:
    coding = cold.coding
    return {
        "DIM": coding.dim, "WIDTH": coding.width, "BITS": coding.bits,
        "ENTRY": coding.key_bytes(4), "RECORD": coding.record_bytes,
    }  # fmt: skip


def quantise_pages(source: PagedKV, cold: ColdKV, slot: int, first: int, count: int) -> None:
    _quantise(source, source.table[slot], cold, cold.table[slot], None, first, count)


def quantise_chunk(source: PagedKV, cold: ColdKV, batch: Batch) -> None:
    count = cdiv(batch.rows, PAGE_TOKENS.value)
    _quantise(source, source.table, cold, cold.table, batch.spans, 0, count)


def _quantise(
    source: PagedKV, source_table: Tensor, cold: ColdKV, table: Tensor, span: Tensor | None,
    first: int, count: int,
) -> None:  # fmt: skip
    kv_heads, pages = source.pool.shape[-4:-2]
    heads, n_pages = cold.places.shape
    launch(
        _quantise_kernel, (count, heads), source.pool, source_table, table, cold.keys, cold.home,
        cold.pool, cold.places, cold.balance, pages, source.table.shape[1], n_pages,
        cold.pool.shape[1], span, first, cold.table.shape[1], KV_HEADS=kv_heads, **sizes_of(cold),
        num_warps=8,
    )  # fmt: skip


def index_keys(cold: ColdKV, tail: int, batch: Batch) -> Tensor:
    """A key index of a chunk's cold pages, by page number, for a cache that keeps none."""
    (heads, n_pages), width = cold.places.shape, cold.table.shape[1]
    index = cold.pool.new_empty(heads, width, cold.coding.key_bytes(4))
    launch(
        _index_kernel, (width, heads), batch.spans, cold.table, cold.home, cold.pool, cold.places,
        cold.balance, index, width, n_pages, cold.pool.shape[1], tail, **sizes_of(cold),
        num_warps=8,
    )  # fmt: skip
    return index
