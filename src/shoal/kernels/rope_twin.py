"""`rope.py` in PyTorch."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.batch import PAGE_TOKENS, Batch, PagedKV, Projected, Queries, Turns
from shoal.kernels.norm_twin import rms_norm, sum_parts


@cache
def _partners(dim: int, rotated: int, interleaved: bool, device: torch.device) -> Tensor:
    channels = torch.arange(dim, device=device)
    return channels ^ 1 if interleaved else (channels + rotated // 2) % rotated


def turns(
    positions: Tensor, frequencies: Tensor, scale: float, interleaved: bool, head_dim: int
) -> Turns:
    angles = positions[:, None].float() * frequencies
    cos, sin, axis = angles.cos() * scale, angles.sin() * scale, 2 if interleaved else 1
    still = (0, head_dim - 2 * len(frequencies))
    cos = functional.pad(torch.stack([cos, cos], axis).flatten(1), still, value=1.0)
    sin = functional.pad(torch.stack([-sin, sin], axis).flatten(1), still)
    return Turns(torch.stack([cos, sin], 1), 2 * len(frequencies), interleaved)


def rope(projected: Projected, batch: Batch, kv: PagedKV) -> Queries:
    sums, heads, gains, eps, turns = projected
    _, kv_heads, _, _, dim = kv.pool.shape
    summed = sum_parts(sums)
    sizes = [kv_heads * dim, (kv_heads + heads) * dim]
    values, x, gates = summed.split_with_sizes([*sizes, summed.shape[1] - sum(sizes)], 1)
    values, x = values.view(len(x), -1, dim), x.view(len(x), -1, dim)
    if gains is not None:
        x = rms_norm(x, torch.cat([gains[0].expand(kv_heads, -1), gains[1].expand(heads, -1)]), eps)
    cos, sin = turns.factors.chunk(2, 1)
    partners = _partners(dim, turns.rotated, turns.interleaved, x.device)
    x = torch.addcmul(x * cos, x.gather(2, partners.expand_as(x)), sin).to(kv.pool.dtype)

    table, rows, entries = kv.table.cpu().numpy(), [], []
    for row, (position, slot) in enumerate(
        zip(batch.positions.tolist(), batch.slots.tolist(), strict=True)
    ):
        if position >= 0:
            page, offset = divmod(position, PAGE_TOKENS)
            rows.append(row)
            entries.append(int(table[slot, page % table.shape[1]]) * PAGE_TOKENS + offset)
    new = torch.stack([x[:, :kv_heads], values.to(x.dtype)]).transpose(1, 2)
    index = torch.tensor(entries, dtype=torch.int64, device=x.device)
    kv.pool.flatten(2, 3).index_copy_(2, index, new if len(rows) == len(x) else new[:, :, rows])
    return Queries(x[:, kv_heads:], functional.softplus(gates) if gates.shape[1] else None)


def finished(queries: Queries | Projected, batch: Batch, kv: PagedKV) -> Queries:
    return rope(queries, batch, kv) if isinstance(queries, Projected) else queries
