"""The matmul operations of the CUDA back end, dense and by expert. `backend.py` describes each."""

import torch
from torch import Tensor

from shoal.kernels.batch import (
    Activations,
    Addend,
    Batch,
    Counters,
    DeferredMatmul,
    RouterLogits,
    Routing,
    uses_decode_kernels,
)
from shoal.kernels.gemm import launch_shapes
from shoal.kernels.gemm.launcher import Epilogue, Gemm, launch_combine, launch_gemm
from shoal.kernels.moe.routing import empty_routing
from shoal.kernels.norm.rms_norm import add_norm
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant import codebooks
from shoal.quant.matrix import Experts, Linear, Matrix, cdiv


def matmul(weights: Linear, x: Activations, *, split: bool = True) -> Tensor:
    rows, outputs = len(x.planes), sum(matrix.rows for matrix in weights)
    parts = launch_shapes.split_k(cdiv(outputs, 16), weights[0].columns, rows) if split else 1
    out = x.planes.new_empty(rows, parts, 16 * cdiv(outputs, 16), dtype=torch.float32)
    # A decode launch serves two encodings, since Q4_K_M files keep V in another than Q and K.
    step = 2 if uses_decode_kernels(rows) else 1
    for i in range(0, len(weights), step):
        first, second, *_ = *weights[i : i + step], None
        own = out[..., sum(matrix.rows for matrix in weights[:i]) :]
        launch_gemm(Gemm(first, second, x, None, Epilogue("FLOATS", own)))
    return out[..., :outputs]


def swiglu(gate_up: Matrix, x: Activations, width: int, counters: Counters) -> Activations:
    out = Activations.empty(len(x.planes), width, counters, paired=True)
    launch_gemm(Gemm(gate_up, None, x, None, Epilogue("SWIGLU", None, out)))
    return out


def expert_matmul(weights: Experts, x: Activations, routing: Routing) -> Tensor:
    out = routing.topk_weights.new_empty(routing.ids.numel(), 1, weights.routed.rows)
    launch_gemm(Gemm(weights.routed, weights.shared, x, routing, Epilogue("FLOATS", out)))
    return out.view(*routing.ids.shape, -1)


def expert_swiglu(
    gate_up: Experts, x: Activations, width: int, routing: Routing, counters: Counters
) -> Activations:
    out = Activations.empty(routing.ids.numel(), width, counters)
    launch_gemm(Gemm(gate_up.routed, gate_up.shared, x, routing, Epilogue("SWIGLU", None, out)))
    return out


def route_swiglu(
    gate_up: Experts, x: Activations, width: int, router: RouterLogits, batch: Batch
) -> tuple[Activations, Routing]:
    routing = empty_routing(router)
    out = Activations.empty(routing.ids.numel(), width, batch.counters)
    epilogue, fused = Epilogue("SWIGLU", None, out), (router, batch.positions)
    launch_gemm(Gemm(gate_up.routed, gate_up.shared, x, routing, epilogue, fused))
    return out, routing


def project(deferred: DeferredMatmul) -> Addend:
    weights, x, routing = deferred
    if isinstance(weights, Matrix):
        return Addend(matmul([weights], x, split=False))
    assert routing
    routed, shared = weights.routed, weights.shared
    if uses_decode_kernels(len(routing.ids)):
        out = routing.topk_weights.new_empty(len(routing.ids), 1, routed.rows)
        _combine_experts(weights, x, routing, Epilogue("FLOATS", out))
        return Addend(out)
    # In float32 these would be a chunk's largest tensor, and set the size of the workspace.
    parts = routing.topk_weights.new_empty(*routing.ids.shape, routed.rows, dtype=torch.bfloat16)
    launch_gemm(Gemm(routed, shared, x, routing, Epilogue("BFLOAT16S", parts)))
    return Addend(parts, routing.topk_weights)


def project_onto(
    stream: Tensor, deferred: DeferredMatmul, norm_weight: Tensor, eps: float, counters: Counters
) -> tuple[Tensor, Activations]:
    """The decode kernels leave the norm for the next matmul to finish, which saves a launch."""
    (weights, x, routing), (rows, width) = deferred, stream.shape
    if not uses_decode_kernels(rows):
        return add_norm(stream, project(deferred), norm_weight, eps, counters)
    summed, squares = torch.empty_like(stream), stream.new_empty(rows, cdiv(width, 16))
    normed = Activations.empty(rows, width, counters, paired=True)._replace(squares=squares)
    epilogue = Epilogue("RESIDUAL", summed, normed, stream, norm_weight, eps)
    if isinstance(weights, Matrix):
        launch_gemm(Gemm(weights, None, x, None, epilogue))
    else:
        assert routing
        _combine_experts(weights, x, routing, epilogue)
    return summed, normed


def _combine_experts(
    weights: Experts, x: Activations, routing: Routing, epilogue: Epilogue
) -> None:
    gemm = Gemm(weights.routed, weights.shared, x, routing, epilogue)
    if gemm.rows == 1:
        launch_gemm(gemm._replace(combines=True))
    else:
        launch_combine(gemm, expert_matmul(weights, x, routing), launch_shapes.SUM_ONLY_SHAPE)


def embed(table: Matrix, tokens: Tensor) -> Tensor:
    out = tokens.new_empty(len(tokens), table.columns, dtype=torch.float32)
    kernel = nvrtc.kernel(
        "embed", 128, FIRST=table.encoding.name, COLUMNS=table.columns, WEIGHT_SCALE=table.scale,
        **codebooks.macros(table.encoding),
    )  # fmt: skip
    launch(
        kernel, (len(tokens), cdiv(table.columns, 256)), table.bands, table.headroom, tokens, out
    )
    return out
