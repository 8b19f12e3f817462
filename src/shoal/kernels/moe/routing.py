"""Choosing each row's experts, and grouping the rows by expert. The kernel is `route.cu`."""

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels.batch import (
    Batch,
    RouterLogits,
    Routing,
    WorkList,
    uses_decode_kernels,
)
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch

_MAX_TOP_K = 31  # one warp writes a row's experts, a lane each, and one may be the shared expert
_ITEM_ROWS = 8  # that share one read of an expert's weights in a round


def route(router: RouterLogits, batch: Batch) -> Routing:
    routing, (rows, _, experts) = empty_routing(router), router.logits.shape
    # Prefill gets no items, since its gemm cuts the lists up itself, to suit its launch shape.
    pairs, size, work = routing.ids.numel(), _ITEM_ROWS * uses_decode_kernels(rows), None
    max_items = size and min(pairs, pairs // size + experts + router.spec.shared)
    if rows > 1:
        items, counts = batch.counters.take(2 * max_items), batch.counters.take(experts + 2)
        work = WorkList(size, items.view(-1, 2), items.new_empty(experts + 1, rows), counts)
    # With room for an item for every pair, an item goes at its first pair's number. Otherwise they
    # are PACKED, which takes a second atomic.
    constants = {**router_constants(router), "ITEM_SIZE": size, "PACKED": max_items < pairs}
    launch(
        nvrtc.kernel("route", 256, **constants), (rows,),
        *router_fields(router, batch.positions, routing), *(work[1:] if work else [None] * 3),
    )  # fmt: skip
    return routing._replace(work=work)


def empty_routing(router: RouterLogits) -> Routing:
    spec = router.spec
    if spec.top_k > _MAX_TOP_K:
        raise ShoalError(
            f"This model gives each token {spec.top_k} experts, and the GPU kernels at most "
            f"{_MAX_TOP_K}. Run it with --device cpu."
        )
    weights = router.logits.new_empty(len(router.logits), spec.per_token)
    return Routing(torch.empty_like(weights, dtype=torch.int32), weights, spec.top_k)


def router_constants(router: RouterLogits) -> dict[str, nvrtc.Constant]:
    """The macros that routing.cuh needs."""
    (_, parts, experts), spec = router.logits.shape, router.spec
    return {
        "EXPERTS": experts, "TOP_K": spec.top_k, "PER_TOKEN": spec.per_token, "LOGIT_PARTS": parts,
        "SOFTMAX": spec.router.scoring == "softmax", "BIASED": router.bias is not None,
        "NORMALISED": spec.router.normalised,
    }  # fmt: skip


def router_fields(
    router: RouterLogits, positions: Tensor, routing: Routing
) -> list[nvrtc.Argument]:
    """The fields of `Router` in routing.cuh."""
    logits, bias, spec = router
    outputs = routing.ids, routing.topk_weights
    return [logits, bias, positions, *outputs, logits.stride(1), float(spec.scale)]
