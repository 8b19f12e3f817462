"""Products of weights and activations, dense and by expert. The kernels are in `cuda/`."""

import torch
from torch import Tensor

from shoal.kernels import nvrtc, tiling
from shoal.kernels.batch import (
    MAX_ROUND_ROWS,
    Addend,
    Batch,
    Counters,
    Operand,
    Projection,
    Routing,
    Scores,
)
from shoal.kernels.launch import launch
from shoal.kernels.matrix import Experts, Linear, Matrix, cdiv
from shoal.kernels.norm import add_norm
from shoal.kernels.products import Ending, Product, mix, multiply
from shoal.kernels.routing import empty_routing


def matmul(weights: Linear, x: Operand, *, split: bool = True) -> Tensor:
    """Partial sums [rows, parts, outputs] of x @ weights.T, for the next kernel to add in order.

    In a round one launch serves two encodings, since Q4_K_M files keep V in another than Q and K.
    """
    rows, outputs = len(x.planes), sum(matrix.rows for matrix in weights)
    parts = tiling.parts(cdiv(outputs, 16), weights[0].columns, rows) if split else 1
    out = x.planes.new_empty(rows, parts, 16 * cdiv(outputs, 16), dtype=torch.float32)
    step = 2 if rows <= MAX_ROUND_ROWS else 1
    for i in range(0, len(weights), step):
        first, second, *_ = *weights[i : i + step], None
        own = out[..., sum(matrix.rows for matrix in weights[:i]) :]
        multiply(Product(first, second, x, None, Ending("FLOATS", own)))
    return out[..., :outputs]


def swiglu(gate_up: Matrix, x: Operand, width: int, counters: Counters) -> Operand:
    """silu(gate x) * up x, [rows, width], from a matrix of interleaved gate and up rows."""
    out = Operand.empty(len(x.planes), width, counters, paired=True)
    multiply(Product(gate_up, None, x, None, Ending("SWIGLU", None, out)))
    return out


def expert_matmul(weights: Experts, x: Operand, routing: Routing) -> Tensor:
    """Each pair's product [rows, chosen + 1, outputs]; `x` has a row for each row or each pair."""
    out = routing.mix.new_empty(routing.ids.numel(), 1, weights.routed.rows)
    multiply(Product(weights.routed, weights.shared, x, routing, Ending("FLOATS", out)))
    return out.view(*routing.ids.shape, -1)


def expert_swiglu(
    gate_up: Experts, x: Operand, width: int, routing: Routing, counters: Counters
) -> Operand:
    """`swiglu` for each pair of a row and one of its experts: [rows * (chosen + 1), width]."""
    out = Operand.empty(routing.ids.numel(), width, counters)
    multiply(Product(gate_up.routed, gate_up.shared, x, routing, Ending("SWIGLU", None, out)))
    return out


def route_swiglu(
    gate_up: Experts, x: Operand, width: int, scores: Scores, batch: Batch
) -> tuple[Operand, Routing]:
    """`route` and `expert_swiglu` for a lone row, in one kernel."""
    routing = empty_routing(scores)
    out = Operand.empty(routing.ids.numel(), width, batch.counters)
    ending, router = Ending("SWIGLU", None, out), (scores, batch.positions)
    multiply(Product(gate_up.routed, gate_up.shared, x, routing, ending, router))
    return out, routing


def project(projection: Projection) -> Addend:
    weights, x, routing = projection
    if isinstance(weights, Matrix):
        return Addend(matmul([weights], x, split=False))
    assert routing
    routed, shared = weights.routed, weights.shared
    if len(routing.ids) <= MAX_ROUND_ROWS:
        out = routing.mix.new_empty(len(routing.ids), 1, routed.rows)
        _mix(weights, x, routing, Ending("FLOATS", out))
        return Addend(out)
    # In float32 these would be a chunk's largest tensor, and set the size of the workspace.
    parts = routing.mix.new_empty(*routing.ids.shape, routed.rows, dtype=torch.bfloat16)
    multiply(Product(routed, shared, x, routing, Ending("BFLOAT16S", parts)))
    return Addend(parts, routing.mix)


def project_onto(
    stream: Tensor, projection: Projection, gain: Tensor, eps: float, counters: Counters
) -> tuple[Tensor, Operand]:
    """`add_norm` of `project`. A round leaves the norm unfinished, which saves a launch."""
    (weights, x, routing), (rows, width) = projection, stream.shape
    if rows > MAX_ROUND_ROWS:
        return add_norm(stream, project(projection), gain, eps, counters)
    summed, squares = torch.empty_like(stream), stream.new_empty(rows, cdiv(width, 16))
    normed = Operand.empty(rows, width, counters, paired=True)._replace(squares=squares)
    ending = Ending("STREAM", summed, normed, stream, gain, eps)
    if isinstance(weights, Matrix):
        multiply(Product(weights, None, x, None, ending))
    else:
        assert routing
        _mix(weights, x, routing, ending)
    return summed, normed


def _mix(weights: Experts, x: Operand, routing: Routing, ending: Ending) -> None:
    products = expert_matmul(weights, x, routing) if len(routing.ids) > 1 else None
    mix(Product(weights.routed, weights.shared, x, routing, ending), products)


def embed(table: Matrix, tokens: Tensor) -> Tensor:
    """Rows of the table as float32 [rows, width]."""
    out = tokens.new_empty(len(tokens), table.columns, dtype=torch.float32)
    launch(
        nvrtc.kernel("embed", 128, FIRST=table.encoding.name, COLUMNS=table.columns),
        (len(tokens), cdiv(table.columns, 256)), table.bands, table.headroom, tokens, out,
    )  # fmt: skip
    return out
