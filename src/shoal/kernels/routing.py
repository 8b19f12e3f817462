"""Choosing each row's experts, and grouping the rows by expert."""

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import nvrtc, tiling
from shoal.kernels.batch import Batch, Routing, Scores, WorkList
from shoal.kernels.launch import launch

_MOST_CHOSEN = 31  # with the shared expert, one for each lane


def route(scores: Scores, batch: Batch) -> Routing:
    """Sigmoid routing. Ties go to the lower expert."""
    routing, (rows, _, experts) = empty_routing(scores), scores.logits.shape
    pairs, size, work = routing.ids.numel(), tiling.item_size(rows), None
    places = min(pairs, pairs // size + experts + 1)
    if rows > 1:
        items, counts = batch.counters.take(2 * places), batch.counters.take(experts + 2)
        work = WorkList(size, items.view(-1, 2), items.new_empty(experts + 1, rows), counts)
    # Where every pair can have a place of its own, an item needs no second atomic to find one.
    constants = {**router_constants(scores), "ITEM_SIZE": size, "PACKED": places < pairs}
    launch(
        nvrtc.kernel("route", 256, **constants), (rows,),
        *router_fields(scores, batch.positions, routing), *(work[1:] if work else [None] * 3),
    )  # fmt: skip
    return routing._replace(work=work)


def empty_routing(scores: Scores) -> Routing:
    if scores.chosen > _MOST_CHOSEN:
        raise ShoalError(
            f"This model gives each token {scores.chosen} experts, and the GPU kernels at most "
            f"{_MOST_CHOSEN}. Run it with --device cpu."
        )
    mix = scores.logits.new_empty(len(scores.logits), scores.chosen + 1)
    return Routing(torch.empty_like(mix, dtype=torch.int32), mix)


def router_constants(scores: Scores) -> dict[str, nvrtc.Constant]:
    _, parts, experts = scores.logits.shape
    return {"EXPERTS": experts, "CHOSEN": scores.chosen, "LOGIT_PARTS": parts}


def router_fields(scores: Scores, positions: Tensor, routing: Routing) -> list[nvrtc.Argument]:
    """`Router` in routing.cuh."""
    logits, bias, _, scale = scores
    return [logits, bias, positions, routing.ids, routing.mix, logits.stride(1), float(scale)]
