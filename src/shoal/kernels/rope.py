"""From the attention projection to queries and cached keys: head norms, rope and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.batch import Batch, PagedKV, Queries, Turns
from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv
from shoal.kernels.primitives import PAGE_TOKENS, sum_parts

_HEADS_A_PROGRAM = 4


@triton.jit
def _turns_kernel(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0), tl.arange(0, BLOCK)
    if INTERLEAVED:
        pair, leads = d // 2, d % 2 == 0
    else:
        pair, leads = d % (ROTATED // 2), d < ROTATED // 2
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, d < ROTATED, 0.0)
    out += row * 2 * DIM + d
    tl.store(out, tl.where(d < ROTATED, tl.cos(angle) * scale, 1.0), d < DIM)
    tl.store(out + DIM, tl.sin(angle) * tl.where(leads, -scale, scale), d < DIM)


@triton.jit(do_not_specialize=["table", "pages", "table_width"])
def _rope_kernel(
    projected: tl.tensor, gains: tl.tensor, factors: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, pool: tl.tensor, table: tl.tensor, queries: tl.tensor, gates: tl.tensor,
    pages: tl.tensor, table_width: tl.tensor, part_stride: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr, PARTS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]  # values, keys, queries
    position, slot = tl.load(positions + row), tl.load(slots + row)
    query = head - 2 * KV_HEADS
    live = (query < HEADS) & (d < DIM)
    if INTERLEAVED:
        partner = d ^ 1
    else:
        partner = tl.where(d < ROTATED // 2, d + ROTATED // 2, d - ROTATED // 2)
    projected += row * PARTS * part_stride
    x = sum_parts(projected + head * DIM + d, part_stride, live, PARTS)
    y = sum_parts(projected + head * DIM + partner, part_stride, live, PARTS)
    cos = tl.load(factors + row * 2 * DIM + d + 0 * head, live, 0.0)
    sin = tl.load(factors + (row * 2 + 1) * DIM + d + 0 * head, live, 0.0)
    if gains is not None:
        gains += tl.where(query < 0, 0, DIM)
        cos, sin = cos * tl.load(gains + d, live, 0.0), sin * tl.load(gains + partner, live, 0.0)
    if gates is not None:
        gated = (query >= 0) & (query < HEADS)
        z = sum_parts(projected + (2 * KV_HEADS + HEADS) * DIM + query, part_stride, gated, PARTS)
    page_number = tl.maximum(position, 0) // PAGE_TOKENS
    page = tl.load(table + slot * table_width + page_number % table_width)

    turned = x * cos + y * sin
    if gains is not None:
        turned *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    # Attention multiplies stale entries by zero, so one NaN would outlive its sequence.
    kept = tl.where(head < KV_HEADS, x, turned)
    kept = tl.where(tl.abs(kept) < 1e38, kept, 0.0)
    plane = (head + KV_HEADS) % (2 * KV_HEADS)
    entry = (plane.to(tl.int64) * pages + page) * PAGE_TOKENS + position % PAGE_TOKENS
    tl.store(pool + entry * DIM + d, kept, live & (query < 0) & (position >= 0))
    if HEADS > 0:
        tl.store(queries + (row * HEADS + query) * DIM + d, kept, live & (query >= 0))
    if gates is not None:
        small = tl.exp(-tl.abs(z))
        log1p = tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
        tl.store(gates + row * HEADS + query, tl.maximum(z, 0.0) + log1p, gated)


def turns(
    positions: Tensor, frequencies: Tensor, scale: float, interleaved: bool, head_dim: int
) -> Turns:
    """Rotary factors for a pass, computed once for all the layers that share a rope."""
    out, rotated = frequencies.new_empty(len(positions), 2, head_dim), 2 * len(frequencies)
    launch(
        _turns_kernel, (len(positions),), positions, frequencies, out, scale, DIM=head_dim,
        ROTATED=rotated, INTERLEAVED=interleaved, BLOCK=triton.next_power_of_2(head_dim),
    )  # fmt: skip
    return Turns(out, rotated, interleaved)


def rope(
    projected: Tensor, heads: int, gains: Tensor | None, eps: float, turns: Turns, batch: Batch,
    kv: PagedKV,
) -> Queries:  # fmt: skip
    """Cache each live row's keys and values, and return its queries.

    `projected` [rows, parts, outputs] holds the values, the keys, `heads` queries, and then their
    gates if there are any. `gains` [2, head_dim] are the head norms of keys and queries.
    """
    rows, parts, outputs = projected.shape
    _, kv_heads, pages, _, dim = kv.pool.shape
    queries = kv.pool.new_empty(rows, heads, dim)
    gated = outputs > (2 * kv_heads + heads) * dim
    gates = projected.new_empty(rows, heads, dtype=torch.float32) if gated else None
    launch(
        _rope_kernel, (rows, cdiv(2 * kv_heads + heads, _HEADS_A_PROGRAM)),
        projected, gains, turns.factors, batch.positions, batch.slots, *kv,
        queries if heads else None, gates, pages, kv.table.shape[1], projected.stride(1), eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, ROTATED=turns.rotated,
        INTERLEAVED=turns.interleaved, PARTS=parts, BLOCK_H=_HEADS_A_PROGRAM,
        BLOCK_D=triton.next_power_of_2(dim),
    )  # fmt: skip
    return Queries(queries, gates)
