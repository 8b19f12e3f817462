"""`selection.py` in PyTorch."""

import torch
from torch import Tensor

from shoal.kernels.cold import NEAR_MISS, ColdKV


def pick(
    query: Tensor, hot_keys: Tensor, keys: Tensor, frames: Tensor, count: int, cold: ColdKV
) -> Tensor:
    """One row's frames [kv_heads, count], among `frames`, whose indexed keys are `keys`.

    `query` is [kv_heads, group, dim], and `hot_keys` [kv_heads, tokens, dim].
    """
    query = query / query.shape[2] ** 0.5
    scores = torch.einsum("hgd,hptd->hgpt", query, keys).amax(3)
    weights = torch.cat([scores, query @ hot_keys.mT], 2).softmax(2)[..., : len(frames)].sum(1)
    ranked = (weights.view(torch.int32) >> 15).sort(dim=1, descending=True, stable=True)
    picked = ranked.indices[:, :count].sort(1).values
    if cold.paging:
        nearness = weights / (ranked.values[:, count - 1, None] + 1 << 15).view(torch.float32)
        marks = torch.where(nearness >= NEAR_MISS, nearness.clamp(max=0.99), 0.0)
        cold.interest[:, frames] = cold.interest[:, frames].maximum(marks.scatter(1, picked, 1.0))
    return frames[picked]
