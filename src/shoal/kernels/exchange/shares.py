"""Adding shares that NCCL or Gloo has gathered. The kernel is `add_shares.cu`."""

import torch
from torch import Tensor

from shoal.kernels.batch import Activations, Counters
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant.matrix import cdiv

WARPS, PIECE_COLUMNS = 4, 256  # as in shares.cuh


def add_shares(
    stream: Tensor, shares: Tensor, norm_weight: Tensor, eps: float, counters: Counters
) -> tuple[Tensor, Activations]:
    ranks, rows, width = shares.shape
    summed, normed = residual_outputs(stream, counters)
    launch(
        nvrtc.kernel("add_shares", 32 * WARPS, RANKS=ranks, WIDTH=width),
        (cdiv(rows * cdiv(width, PIECE_COLUMNS), WARPS),),
        shares, rows, stream, norm_weight, summed, *normed, float(eps),
    )  # fmt: skip
    return summed, normed


def residual_outputs(stream: Tensor, counters: Counters) -> tuple[Tensor, Activations]:
    """Room for the new stream, and for its norm, which the next matmul will finish."""
    rows, width = stream.shape
    normed = Activations.empty(rows, width, counters, paired=True)
    squares = stream.new_empty(rows, cdiv(width, 16))
    return torch.empty_like(stream), normed._replace(squares=squares)
