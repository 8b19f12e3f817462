"""The PyTorch reference for `shares.py` and `mailbox.py`."""

import torch
from torch import Tensor

from shoal.kernels.batch import Activations, Addend, Counters
from shoal.kernels.norm.reference import add_norm


def sum_in_order(shares: Tensor) -> Tensor:
    """[ranks, ...] added in float32 from rank 0 up, then rounded to the shares' own type."""
    total = shares[0].to(torch.float32, copy=True)
    for share in shares[1:]:
        total += share
    return total.to(shares.dtype)


def add_shares(
    stream: Tensor, shares: Tensor, norm_weight: Tensor, eps: float, counters: Counters
) -> tuple[Tensor, Activations]:
    return add_norm(stream, Addend(sum_in_order(shares)[:, None]), norm_weight, eps, counters)
