"""A prefill chunk's attention to earlier pages, a slab of them at a time.

Every query sees the whole slab, which is what cuDNN is fastest at.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn import functional

from shoal.kernels.attention_twin import attend_over
from shoal.kernels.cold import Partial
from shoal.kernels.launch import launch, only_noting
from shoal.kernels.matrix import cdiv

_LOG2_E = tl.constexpr(math.log2(math.e))
ROW_BUCKETS = (256, 640, 1024, 2048, 3072, 4096)  # cuDNN takes 50 ms to plan for each shape
_BLOCK = 16


@triton.jit(
    do_not_specialize=["count", "row_stride", "head_stride", "sums_row_stride", "sums_head_stride"]
)
def _fold_kernel(
    new: tl.tensor, sums: tl.tensor, values: tl.tensor, masses: tl.tensor, count: tl.tensor,
    row_stride: tl.tensor, head_stride: tl.tensor, sums_row_stride: tl.tensor,
    sums_head_stride: tl.tensor, FIRST: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Strides of `new` count vectors. `sums` are natural logarithms."""
    index, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
    row, head, live = index // HEADS, index % HEADS, index < count
    at, mask = values + index[:, None] * DIM + d, live[:, None] & (d < DIM)
    x = tl.load(new + (row * row_stride + head * head_stride)[:, None] * DIM + d, mask)
    mass = tl.load(sums + row * sums_row_stride + head * sums_head_stride, live, 0.0) * _LOG2_E
    if not FIRST:
        old, old_mass = tl.load(at, mask), tl.load(masses + index, live, 0.0)
        peak = tl.maximum(mass, old_mass)
        weight, old_weight = tl.exp2(mass - peak), tl.exp2(old_mass - peak)
        x = old + (x.to(tl.float32) - old) * (weight / (weight + old_weight))[:, None]
        mass = peak + tl.log2(weight + old_weight)
        tl.debug_barrier()  # several warps read each mass
    tl.store(at, x, mask)
    tl.store(masses + index, mass, live)


def _attend(queries: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs [heads, rows, dim], and log-sums [heads, rows]. There may be rows to spare."""
    rows, heads, _ = queries.shape
    if only_noting():
        return queries.transpose(0, 1), queries.new_empty(heads, rows, dtype=torch.float32)
    if not queries.is_cuda:  # in Triton's interpreter
        values, masses = attend_over(queries, entries, None, None)
        return values[:, :, 0].transpose(0, 1), masses[:, :, 0].T * math.log(2)
    padded = next((bucket for bucket in ROW_BUCKETS if bucket >= rows), rows)
    if padded > rows:
        queries = functional.pad(queries, (0, 0, 0, 0, 0, padded - rows))
    q, (keys, values) = queries.transpose(0, 1)[None], entries.chunk(2)
    if can_use_cudnn_attention(SDPAParams(q, keys, values, None, 0.0, False, True)):
        results = torch.ops.aten._scaled_dot_product_cudnn_attention(q, keys, values, None, True)
    else:
        results = torch.ops.aten._scaled_dot_product_flash_attention(q, keys, values)
    return results[0][0], results[1].view(heads, padded)


def attend_slab(queries: Tensor, slab: Tensor, earlier: Partial | None) -> Partial:
    """Fold a pool [2, kv_heads, pages, 64, dim] into `earlier`, which is overwritten."""
    rows, heads, dim = queries.shape
    new, sums = _attend(queries, slab.flatten(2, 3))
    whole = earlier or Partial(sums.new_empty(rows, heads, 1, dim), sums.new_empty(rows, heads, 1))
    launch(
        _fold_kernel, (cdiv(rows * heads, _BLOCK),), new, sums, *whole, rows * heads,
        new.stride(1) // dim, new.stride(0) // dim, sums.stride(1), sums.stride(0),
        FIRST=earlier is None, HEADS=heads, DIM=dim, BLOCK=_BLOCK,
        BLOCK_D=triton.next_power_of_2(dim),
    )  # fmt: skip
    return whole
