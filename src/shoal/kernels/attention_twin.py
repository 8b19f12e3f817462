"""`attention.py` in PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.batch import PAGE_TOKENS, Batch, Operand, PagedKV, Projected, Queries
from shoal.kernels.cold import Partial
from shoal.kernels.matrix import cdiv
from shoal.kernels.rope_twin import finished


def attend(
    queries: Queries | Projected, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Operand:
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
        if rows == 1:  # it sees every key, so a group's heads can stand as rows of their KV head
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


def attend_onward(
    queries: Queries, kv: PagedKV, first_page: int, earlier: Partial | None, batch: Batch
) -> Operand:
    (_, rows, start, slot), device = batch.spans[0].tolist(), kv.pool.device
    oldest, end = first_page * PAGE_TOKENS, start + rows
    numbers = torch.arange(first_page, cdiv(end, PAGE_TOKENS), device=device)
    entries = kv.pool.index_select(2, kv.table[slot, numbers % kv.table.shape[1]]).flatten(2, 3)
    visible = torch.arange(start, end, device=device)[:, None] >= torch.arange(
        oldest, end, device=device
    )
    whole = attend_over(queries.heads, entries[:, :, : end - oldest], visible, earlier)
    return gated(queries, whole.values[:, :, 0])


def attend_over(
    queries: Tensor, entries: Tensor, visible: Tensor | None, earlier: Partial | None
) -> Partial:
    """Attention over entries [2, kv_heads, tokens, dim], folded into that over earlier ones."""
    q, (keys, values) = queries.float().transpose(0, 1), entries.float()
    group = len(q) // len(keys)
    keys, values = keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)
    bias = None if visible is None else visible.float().log()
    if q.device.type == "cpu":  # only this operator gives the sums as well, and holds no scores
        out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[None], keys[None], values[None], attn_mask=bias
        )
        out, sums = out[0], sums[0]
    else:
        scores = q @ keys.mT / q.shape[2] ** 0.5 + (0 if bias is None else bias)
        out, sums = scores.softmax(2) @ values, scores.logsumexp(2)
    new = Partial(out.transpose(0, 1)[:, :, None], sums.T[:, :, None] * math.log2(math.e))
    if earlier is None:
        return new
    share = torch.sigmoid((new.masses - earlier.masses) * math.log(2))[..., None]
    return Partial(earlier.values.lerp(new.values, share), new.masses.logaddexp2(earlier.masses))


def gated(queries: Queries, out: Tensor) -> Operand:
    if queries.gates is not None:
        out = out * queries.gates[..., None]
    return Operand(out.flatten(1))
