"""Choosing each row's experts, and grouping the rows by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels import tiling
from shoal.kernels.batch import Batch, Routing, WorkList
from shoal.kernels.launch import launch
from shoal.kernels.primitives import sum_parts


@triton.jit(do_not_specialize=["rows", "item_size"])
def _route_kernel(
    logits: tl.tensor, bias: tl.tensor, positions: tl.tensor, ids: tl.tensor, mix: tl.tensor,
    items: tl.tensor, members: tl.tensor, counts: tl.tensor, rows: tl.tensor,
    item_size: tl.tensor, part_stride: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    row, e, slot = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, SLOTS)
    alive, first = tl.load(positions + row) >= 0, logits + row * PARTS * part_stride
    scores = tl.sigmoid(sum_parts(first + e, part_stride, e < EXPERTS, PARTS))
    # Integers in the floats' order, because a warp finds their maximum in one instruction.
    keys = (scores + tl.load(bias + e, e < EXPERTS, 0.0)).to(tl.int32, bitcast=True)
    keys = tl.where(e < EXPERTS, keys ^ (keys >> 31 & 0x7FFFFFFF), -0x7FFFFFFF)
    chosen, weights = tl.full((SLOTS,), EXPERTS, tl.int32), tl.zeros((SLOTS,), tl.float32)
    total = 0.0
    for i in tl.static_range(CHOSEN):
        best = tl.min(tl.where(keys == tl.max(keys), e, EXPERTS - 1))
        bits = tl.max(tl.where(e == best, scores.to(tl.int32, bitcast=True), 0))
        score = bits.to(tl.float32, bitcast=True)
        chosen, weights = tl.where(slot == i, best, chosen), tl.where(slot == i, score, weights)
        keys, total = tl.where(e == best, -0x7FFFFFFF, keys), total + score
    weights = tl.where(slot < CHOSEN, weights * (scale / tl.maximum(total, 1e-30)), 1.0)
    pair, live = row * (CHOSEN + 1) + slot, slot <= CHOSEN
    tl.store(ids + pair, chosen, live)
    tl.store(mix + pair, tl.where(alive, weights, 0.0), live)
    if counts is not None:
        live &= alive
        rank = tl.atomic_add(counts + chosen, 1, live, sem="relaxed")
        tl.store(members + chosen * rows + rank, pair, live)
        leads = live & (rank % item_size == 0)
        item = tl.atomic_add(counts + EXPERTS + 1 + 0 * slot, 1, leads, sem="relaxed")
        tl.store(items + 2 * item, chosen, leads)
        tl.store(items + 2 * item + 1, rank, leads)


def route(logits: Tensor, bias: Tensor, chosen: int, scale: float, batch: Batch) -> Routing:
    """Sigmoid routing from partial sums [rows, parts, experts]; ties go to the lower expert.

    Rows join an expert's list by atomics, which needs no sort and no second launch. Their order
    varies from run to run, but a row's product is the same at any place in an item.
    """
    rows, parts, experts = logits.shape
    ids = logits.new_empty(rows, chosen + 1, dtype=torch.int32)
    mix, size, work = logits.new_empty(rows, chosen + 1), tiling.item_size(rows), None
    if rows > 1:
        most = min(ids.numel(), ids.numel() // size + experts + 1)
        lists = ids.new_empty(most, 2), ids.new_empty(experts + 1, rows)
        work = WorkList(size, *lists, batch.counters.take(experts + 2))
    launch(
        _route_kernel, (rows,), logits, bias, batch.positions, ids, mix,
        *(work[1:] if work else [None] * 3), rows, size, logits.stride(1), scale,
        EXPERTS=experts, CHOSEN=chosen, PARTS=parts, BLOCK=triton.next_power_of_2(experts),
        SLOTS=max(32, triton.next_power_of_2(chosen + 1)), num_warps=1,
    )  # fmt: skip
    return Routing(ids, mix, work)
