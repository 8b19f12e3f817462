"""`matmul.py` in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from shoal.checkpoint.tensors import Encoding
from shoal.kernels.batch import Addend, Batch, Counters, Operand, Projection, Routing, Scores
from shoal.kernels.matrix import Experts, Linear, Matrix
from shoal.kernels.norm_twin import add_norm
from shoal.kernels.routing_twin import route
from shoal.kernels.tiles import TILE_ROWS


def _product(matrix: Matrix, x: Tensor, expert: int = 0) -> Tensor:
    if matrix.encoding is Encoding.F32 and matrix.experts == 1:
        return functional.linear(x, matrix.floats)
    weights = matrix.read(expert * matrix.bands_each, matrix.bands_each)
    return functional.linear(x, weights[: matrix.rows])


def _gated(interleaved: Tensor, width: int) -> Operand:
    gate, up = interleaved.view(len(interleaved), -1, 2, 8).unbind(2)
    return Operand((functional.silu(gate) * up).flatten(1)[:, :width])


def matmul(weights: Linear, x: Operand, *, split: bool = True) -> Tensor:
    products = [_product(matrix, x.values()) for matrix in weights]
    return (torch.cat(products, 1) if len(products) > 1 else products[0]).unsqueeze(1)


def swiglu(gate_up: Matrix, x: Operand, width: int, counters: Counters) -> Operand:
    return _gated(_product(gate_up, x.values()), width)


def expert_matmul(weights: Experts, x: Operand, routing: Routing) -> Tensor:
    ids, values = routing.ids.flatten(), x.values()
    out = values.new_zeros(len(ids), weights.routed.rows)
    for expert in set(ids.tolist()):
        pairs = (ids == expert).nonzero()[:, 0]
        inputs = values[pairs // (len(ids) // len(values))]
        if expert < weights.routed.experts:
            out[pairs] = _product(weights.routed, inputs, expert)
        else:
            out[pairs] = _product(weights.shared, inputs)
    return out.view(*routing.ids.shape, -1)


def expert_swiglu(
    gate_up: Experts, x: Operand, width: int, routing: Routing, counters: Counters
) -> Operand:
    return _gated(expert_matmul(gate_up, x, routing).flatten(0, 1), width)


def route_swiglu(
    gate_up: Experts, x: Operand, width: int, scores: Scores, batch: Batch
) -> tuple[Operand, Routing]:
    routing = route(scores, batch)
    return expert_swiglu(gate_up, x, width, routing, batch.counters), routing


def project(projection: Projection) -> Addend:
    weights, x, routing = projection
    if isinstance(weights, Matrix):
        return Addend(matmul([weights], x))
    assert routing
    return Addend(expert_matmul(weights, x, routing), routing.mix)


def project_onto(
    stream: Tensor, projection: Projection, gain: Tensor, eps: float, counters: Counters
) -> tuple[Tensor, Operand]:
    return add_norm(stream, project(projection), gain, eps, counters)


def embed(table: Matrix, tokens: Tensor) -> Tensor:
    return torch.stack([table.read(t // TILE_ROWS, 1)[t % TILE_ROWS] for t in tokens.tolist()])
