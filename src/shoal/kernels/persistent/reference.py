"""The PyTorch reference for `layer_tail.py`: the separate operations, one after another."""

from torch import Tensor

from shoal.kernels.batch import (
    Activations,
    Batch,
    Counters,
    DeferredMatmul,
    RouterLogits,
    TailResults,
    TailWeights,
)
from shoal.kernels.gemm.reference import matmul, project_onto, route_swiglu


def takes_layer_tail(weights: TailWeights) -> bool:
    return False  # there are no launches to save


def layer_tail(
    stream: Tensor, attended: Activations, weights: TailWeights, eps: float, batch: Batch,
    counters: Counters,
) -> TailResults:  # fmt: skip
    output, mlp_norm, router, bias, spec, gate_up, down, next_norm, next_qkv = weights
    stream, x = project_onto(stream, DeferredMatmul(output, attended), mlp_norm, eps, counters)
    logits = RouterLogits(matmul([router], x), bias, spec)
    hidden, routing = route_swiglu(gate_up, x, down.routed.columns, logits, batch)
    experts = DeferredMatmul(down, hidden, routing)
    stream, x = project_onto(stream, experts, next_norm, eps, counters)
    return TailResults(stream, routing, matmul(next_qkv, x), counters)
