"""The PyTorch reference for rope, attention and page selection."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from shoal.core import PAGE_TOKENS
from shoal.kernels.batch import (
    Activations,
    Batch,
    KVProjection,
    PagedKV,
    Queries,
    RawQKV,
    RopeCosSin,
)
from shoal.kernels.gemm.reference import matmul
from shoal.kernels.kv_quant import reference as kv_quant_reference
from shoal.kernels.kv_quant.layout import (
    NEAR_MISS,
    SAMPLE_STEP,
    ChunkPattern,
    ColdAttentionModes,
    ColdKV,
    PartialAttention,
    SparsePattern,
    tile_queries,
)
from shoal.kernels.norm.reference import rms_norm, sum_parts
from shoal.quant.matrix import cdiv

_PAGES_AT_ONCE = 32  # that prefill dequantises, which bounds its memory


@cache
def _partners(dim: int, rotated: int, interleaved: bool, device: torch.device) -> Tensor:
    channels = torch.arange(dim, device=device)
    return channels ^ 1 if interleaved else (channels + rotated // 2) % rotated


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, scale: float, interleaved: bool, head_dim: int
) -> RopeCosSin:
    angles = positions[:, None].float() * frequencies
    cos, sin, axis = angles.cos() * scale, angles.sin() * scale, 2 if interleaved else 1
    still = (0, head_dim - 2 * len(frequencies))
    cos = functional.pad(torch.stack([cos, cos], axis).flatten(1), still, value=1.0)
    sin = functional.pad(torch.stack([-sin, sin], axis).flatten(1), still)
    return RopeCosSin(torch.stack([cos, sin], 1), 2 * len(frequencies), interleaved)


def rope(qkv: RawQKV, batch: Batch, kv: PagedKV) -> Queries:
    sums, heads, norm_weights, eps, cos_sin, query_scale = qkv
    _, kv_heads, _, _, dim = kv.pool.shape
    summed = sum_parts(sums)
    sizes = [kv_heads * dim, (kv_heads + heads) * dim]
    values, x, gates = summed.split_with_sizes([*sizes, summed.shape[1] - sum(sizes)], 1)
    values, x = values.view(len(x), -1, dim), x.view(len(x), -1, dim)
    if norm_weights is not None:
        x = rms_norm(
            x,
            torch.cat([norm_weights[0].expand(kv_heads, -1), norm_weights[1].expand(heads, -1)]),
            eps,
        )
    cos, sin = cos_sin.factors.chunk(2, 1)
    partners = _partners(dim, cos_sin.rotated, cos_sin.interleaved, x.device)
    x = torch.addcmul(x * cos, x.gather(2, partners.expand_as(x)), sin)
    if query_scale != 1:
        x[:, kv_heads:] *= query_scale
    # PyTorch's attention gives zeros for a row whose scores are all NaN, which would hide a broken
    # weight. So a NaN in a query or a key is passed on through the row's values.
    values = values + 0 * x.sum((1, 2), keepdim=True)
    x = x.to(kv.pool.dtype)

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


def write_kv(layers: Sequence[KVProjection], batch: Batch) -> None:
    for layer in layers:
        rope(layer.raw(matmul(layer.weights, layer.x)), batch, layer.kv)


def finished(queries: Queries | RawQKV, batch: Batch, kv: PagedKV) -> Queries:
    return rope(queries, batch, kv) if isinstance(queries, RawQKV) else queries


def attend(
    queries: Queries | RawQKV, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Activations:
    queries = finished(queries, batch, kv)
    q, device = queries.heads.float(), kv.pool.device
    out, kv_heads, table = torch.zeros_like(q), kv.pool.shape[1], kv.table.cpu().numpy()
    for first_row, rows, start, slot in batch.spans.tolist():
        if rows == 0:
            continue
        oldest, end = max(start - window + 1, 0) if window else 0, start + rows
        numbers = range(oldest // PAGE_TOKENS, cdiv(end, PAGE_TOKENS))
        pages = torch.from_numpy(table[slot].take(numbers, mode="wrap")).to(device)
        entries = kv.pool.index_select(2, pages).flatten(2, 3)
        keys, values = entries.narrow(2, oldest % PAGE_TOKENS, end - oldest).float().chunk(2)
        span = q[first_row : first_row + rows]
        if rows == 1:  # no mask is needed, so a KV head's query heads can be passed as rows
            grouped = span.view(1, kv_heads, -1, span.shape[2])
            result = functional.scaled_dot_product_attention(grouped, keys, values)
            out[first_row] = result.flatten(0, 2)
            continue
        age = torch.arange(start, end, device=device)[:, None] - torch.arange(
            oldest, end, device=device
        )
        visible = (age < (window or end)) & ((age >= 0) | (not causal))
        out[first_row : first_row + rows] = functional.scaled_dot_product_attention(
            span.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
        )[0].transpose(0, 1)
    return gated(queries, out)


def attend_prefill(
    queries: Queries, near: PagedKV, cold: ColdKV, pattern: ChunkPattern, batch: Batch
) -> Activations:
    (_, rows, start, slot), device = batch.spans[0].tolist(), near.pool.device
    q, first_hot = queries.heads[:rows], max(start // PAGE_TOKENS - pattern.tail + 1, 1)
    numbers = torch.tensor([0, *range(first_hot, cdiv(start + rows, PAGE_TOKENS))], device=device)
    positions = (
        numbers[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=device)
    ).flatten()
    positions = positions[positions < start + rows]
    entries = near.pool.index_select(2, near.table[slot, numbers]).flatten(2, 3)
    visible = batch.positions[:rows, None] >= positions
    whole = attend_over(q, entries[:, :, : len(positions)], visible, None)
    physical = cold.table[slot, 1:first_hot].long()
    if pattern.selects:
        picks = pick_for_tiles(q, whole.lse, cold, pattern, batch)
        whole = _attend_by_tile(q, cold, physical[picks - 1], whole)
    elif pattern.pages and len(physical):
        for some in physical[-pattern.pages :].split(_PAGES_AT_ONCE):
            whole = attend_over(q, kv_quant_reference.read(cold, some).flatten(2, 3), None, whole)
    return gated(queries, functional.pad(whole.values[:, :, 0], (0, 0, 0, 0, 0, batch.rows - rows)))


def sampled_queries(shape: torch.Size, kv_heads: int, spans: Tensor) -> Tensor:
    """The queries by which each tile of a chunk picks its pages: [tiles, kv_heads * samples].

    A KV head's queries are numbered by row and then by head, and cut into tiles. Each head gives
    every eighth row, and the heads begin at different rows. The result counts all rows' heads.
    """
    (rows, heads, dim), device = shape, spans.device
    group = heads // kv_heads
    tile = tile_queries(group, dim)
    each = torch.arange(cdiv(rows * group, tile) * tile // SAMPLE_STEP, device=device)
    row = torch.minimum(each * SAMPLE_STEP // group, spans[0, 1] - 1)
    own = (row * heads + each % group).view(-1, 1, tile // SAMPLE_STEP)
    return (own + torch.arange(0, heads, group, device=device)[:, None]).flatten(1)


def pick_for_tiles(
    queries: Tensor, near_lse: Tensor, cold: ColdKV, pattern: ChunkPattern, batch: Batch
) -> Tensor:
    """Page numbers [tiles, kv_heads, pages], for a chunk that has more cold pages than that."""
    (_, _, start, slot), kv_heads = batch.spans[0].tolist(), len(cold.places)
    sample = sampled_queries(queries.shape, kv_heads, batch.spans).unflatten(1, (kv_heads, -1))
    q = queries.flatten(0, 1)[sample].float() / queries.shape[2] ** 0.5
    physical = cold.table[slot, 1 : start // PAGE_TOKENS - pattern.tail + 1].long()
    scores = [
        torch.einsum("nhgd,hptd->nhgpt", q, kv_quant_reference.indexed_keys(cold, some)).amax(4)
        for some in physical.split(_PAGES_AT_ONCE)
    ]
    near = near_lse.flatten(0, 1)[sample] * math.log(2)
    weights = torch.cat([*scores, near], 3).softmax(3)[..., :-1].sum(2)
    ranked = (weights.view(torch.int32) >> 15).sort(dim=2, descending=True, stable=True)
    return ranked.indices[..., : pattern.pages].sort(2).values + 1


def _attend_by_tile(
    queries: Tensor, cold: ColdKV, picks: Tensor, earlier: PartialAttention
) -> PartialAttention:
    """Each tile's attention over its physical pages `picks`, merged with `earlier`."""
    (rows, heads, dim), kv_heads = queries.shape, picks.shape[1]

    def regrouped(x: Tensor) -> tuple[Tensor, ...]:  # as tiles [queries, kv_heads, ...]
        by_kv_head = x.unflatten(1, (kv_heads, -1)).transpose(1, 2).flatten(0, 1)
        return torch.split(by_kv_head, tile_queries(heads // kv_heads, dim))

    tiles = [
        attend_over(
            q, kv_quant_reference.read(cold, own).flatten(2, 3), None, PartialAttention(*rest)
        )
        for own, q, *rest in zip(picks, *map(regrouped, (queries, *earlier)), strict=True)
    ]
    joined = (torch.cat(parts).unflatten(0, (rows, -1)) for parts in zip(*tiles, strict=True))
    return PartialAttention(*(x.transpose(1, 2).flatten(1, 2) for x in joined))


def attend_over(
    queries: Tensor, entries: Tensor, visible: Tensor | None, earlier: PartialAttention | None
) -> PartialAttention:
    """Attention over keys and values [2, kv_heads, tokens, dim], merged with `earlier`."""
    q, (keys, values) = queries.float().transpose(0, 1), entries.float()
    group = len(q) // len(keys)
    keys, values = keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)
    bias = None if visible is None else visible.float().log()
    if q.device.type == "cpu":  # the only operator that returns the lse and keeps no score matrix
        out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[None], keys[None], values[None], attn_mask=bias
        )
        out, sums = out[0], sums[0]
    else:
        scores = q @ keys.mT / q.shape[2] ** 0.5 + (0 if bias is None else bias)
        out, sums = scores.softmax(2) @ values, scores.logsumexp(2)
    new = PartialAttention(out.transpose(0, 1)[:, :, None], sums.T[:, :, None] * math.log2(math.e))
    if earlier is None:
        return new
    share = torch.sigmoid((new.lse - earlier.lse) * math.log(2))[..., None]
    return PartialAttention(earlier.values.lerp(new.values, share), new.lse.logaddexp2(earlier.lse))


def gated(queries: Queries, out: Tensor) -> Activations:
    if queries.gates is not None:
        out = out * queries.gates[..., None]
    return Activations(out.flatten(1))


def pick(
    query: Tensor, hot_keys: Tensor, keys: Tensor, physical: Tensor, count: int, cold: ColdKV
) -> Tensor:
    """One row's picks [kv_heads, count] among the `physical` pages, whose 4-bit keys are `keys`.

    `query` is [kv_heads, group, dim], and `hot_keys` [kv_heads, tokens, dim].
    """
    query = query / query.shape[2] ** 0.5
    scores = torch.einsum("hgd,hptd->hgpt", query, keys).amax(3)
    weights = torch.cat([scores, query @ hot_keys.mT], 2).softmax(2)[..., : len(physical)].sum(1)
    ranked = (weights.view(torch.int32) >> 15).sort(dim=1, descending=True, stable=True)
    picked = ranked.indices[:, :count].sort(1).values
    if cold.paging:
        nearness = weights / (ranked.values[:, count - 1, None] + 1 << 15).view(torch.float32)
        marks = torch.where(nearness >= NEAR_MISS, nearness.clamp(max=0.99), 0.0)
        cold.interest[:, physical] = cold.interest[:, physical].maximum(
            marks.scatter(1, picked, 1.0)
        )
    return physical[picked]


def attend_paged(
    queries: Queries | RawQKV, hot: PagedKV, cold: ColdKV, pattern: SparsePattern,
    modes: ColdAttentionModes, batch: Batch,
) -> Activations:  # fmt: skip
    queries = finished(queries, batch, hot)
    q = queries.heads.float()
    out = torch.zeros_like(q)
    for row, rows, start, slot in batch.spans.tolist():
        for _, same_page in groupby(range(start, start + rows), lambda p: p // PAGE_TOKENS):
            positions = list(same_page)
            expected = modes.selecting if pattern.selects(positions[0]) else modes.sweeping
            assert expected or positions[0] < pattern.cold_from
            part = slice(row + positions[0] - start, row + positions[-1] + 1 - start)
            out[part] = _attend_page(q[part], hot, cold, pattern, slot, positions[-1] + 1)
    return gated(queries, out)


def _attend_page(
    q: Tensor, hot: PagedKV, cold: ColdKV, pattern: SparsePattern, slot: int, end: int
) -> Tensor:
    """For consecutive rows before position `end`. They share a page, and so their hot pages."""
    own = (end - 1) // PAGE_TOKENS
    first_hot = max(own - pattern.tail + 1, 1)
    pages = hot.table[slot].cpu().numpy().take([0, *range(first_hot, own + 1)])
    near = hot.pool.index_select(2, torch.from_numpy(pages).to(q.device)).flatten(2, 3)
    near = near.narrow(2, 0, near.shape[2] - -end % PAGE_TOKENS).float()
    if first_hot == 1:
        return _attend_last(q, near)
    oldest = first_hot - pattern.picks if pattern.recent and own >= pattern.dense else 1
    physical = cold.table[slot, oldest:first_hot].long()
    if not pattern.selects(end - 1):
        if cold.paging:
            cold.interest[:, physical] = 1.0
        return _attend_last(
            q, torch.cat([kv_quant_reference.read(cold, physical).flatten(2, 3), near], 2)
        )

    assert cold.keys is not None
    keys, outs = kv_quant_reference.decode_keys(cold.keys[:, physical], 4, cold), []
    for later, query in zip(reversed(range(len(q))), q, strict=True):
        seen, grouped = near[:, :, : near.shape[2] - later], query.unflatten(0, (len(keys), -1))
        picks = pick(grouped, seen[0], keys, physical, pattern.picks, cold)
        far = kv_quant_reference.read(cold, picks).flatten(2, 3)
        outs.append(_attend_last(query[None], torch.cat([far, seen], 2)))
    return torch.cat(outs)


def _attend_last(q: Tensor, entries: Tensor) -> Tensor:
    """Causal attention for rows whose own keys are the last in [2, kv_heads, tokens, dim]."""
    (rows, _, dim), (keys, values) = q.shape, entries.chunk(2)
    if rows == 1:  # no mask is needed, so a KV head's query heads can be passed as rows
        grouped = q.view(1, entries.shape[1], -1, dim)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(q.shape)
    tokens = entries.shape[2]
    visible = torch.ones(rows, tokens, dtype=torch.bool, device=q.device).tril(tokens - rows)
    return functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
    )[0].transpose(0, 1)
