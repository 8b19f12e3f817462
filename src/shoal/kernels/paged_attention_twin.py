"""`paged_attention.py` in PyTorch."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels import codes_twin, selection_twin
from shoal.kernels.attention_twin import gated
from shoal.kernels.batch import PAGE_TOKENS, Batch, Operand, PagedKV, Projected, Queries
from shoal.kernels.cold import ColdKV, Kinds, Reach
from shoal.kernels.rope_twin import finished


def attend_paged(
    queries: Queries | Projected, hot: PagedKV, cold: ColdKV, reach: Reach, kinds: Kinds,
    batch: Batch,
) -> Operand:  # fmt: skip
    queries = finished(queries, batch, hot)
    q = queries.heads.float()
    out = torch.zeros_like(q)
    for row, rows, start, slot in batch.spans.tolist():
        for _, same_page in groupby(range(start, start + rows), lambda p: p // PAGE_TOKENS):
            positions = list(same_page)
            expected = kinds.selecting if reach.selects(positions[0]) else kinds.sweeping
            assert expected or positions[0] < reach.cold_from
            part = slice(row + positions[0] - start, row + positions[-1] + 1 - start)
            out[part] = _attend_page(q[part], hot, cold, reach, slot, positions[-1] + 1)
    return gated(queries, out)


def _attend_page(
    q: Tensor, hot: PagedKV, cold: ColdKV, reach: Reach, slot: int, end: int
) -> Tensor:
    """Rows that end at position `end` and lie in one page, so that the same pages are hot."""
    own = (end - 1) // PAGE_TOKENS
    first_hot = max(own - reach.tail + 1, 1)
    pages = hot.table[slot].cpu().numpy().take([0, *range(first_hot, own + 1)])
    near = hot.pool.index_select(2, torch.from_numpy(pages).to(q.device)).flatten(2, 3)
    near = near.narrow(2, 0, near.shape[2] - -end % PAGE_TOKENS).float()
    if first_hot == 1:
        return _attend_last(q, near)
    oldest = first_hot - reach.picks if reach.recent and own >= reach.dense else 1
    frames = cold.table[slot, oldest:first_hot].long()
    if not reach.selects(end - 1):
        if cold.paging:
            cold.interest[:, frames] = 1.0
        return _attend_last(q, torch.cat([codes_twin.read(cold, frames).flatten(2, 3), near], 2))

    assert cold.keys is not None
    keys, outs = codes_twin.decode_keys(cold.keys[:, frames], 4, cold), []
    for later, query in zip(reversed(range(len(q))), q, strict=True):
        seen, grouped = near[:, :, : near.shape[2] - later], query.unflatten(0, (len(keys), -1))
        picks = selection_twin.pick(grouped, seen[0], keys, frames, reach.picks, cold)
        far = codes_twin.read(cold, picks).flatten(2, 3)
        outs.append(_attend_last(query[None], torch.cat([far, seen], 2)))
    return torch.cat(outs)


def _attend_last(q: Tensor, entries: Tensor) -> Tensor:
    """Causal attention of the rows whose keys end the entries [2, kv_heads, tokens, dim]."""
    (rows, _, dim), (keys, values) = q.shape, entries.chunk(2)
    if rows == 1:  # it sees every key, so a group's heads can stand as rows of their KV head
        grouped = q.view(1, entries.shape[1], -1, dim)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(q.shape)
    tokens = entries.shape[2]
    visible = torch.ones(rows, tokens, dtype=torch.bool, device=q.device).tril(tokens - rows)
    return functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
    )[0].transpose(0, 1)
