"""`attention.py` in PyTorch."""

import torch
from torch.nn import functional

from shoal.kernels.batch import PAGE_TOKENS, Batch, Operand, PagedKV, Queries
from shoal.kernels.matrix import cdiv


def attend(
    queries: Queries, kv: PagedKV, window: int | None, causal: bool, batch: Batch
) -> Operand:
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
    if queries.gates is not None:
        out *= queries.gates[..., None]
    return Operand(out.flatten(1))
