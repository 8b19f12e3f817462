"""Products of weights and activations, dense and by expert.

Weights are the MMA's A operand and rows of activations its 8-wide B operand, so a weight goes from
a loaded word to the tensor core without leaving its thread. A column of B never meets another,
which makes a row's result independent of the rows beside it.
"""

from itertools import zip_longest
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels import tiling
from shoal.kernels.batch import Counters, Operand, Routing
from shoal.kernels.dequantise import load_weights
from shoal.kernels.launch import launch
from shoal.kernels.matrix import Experts, Linear, Matrix, cdiv
from shoal.kernels.primitives import OUTLIER_SCALE, store_operand


@triton.jit
def _accumulate(
    acc: tl.tensor, bands: tl.tensor, first_band: tl.tensor, plane: tl.tensor, live: tl.tensor,
    begin: tl.tensor, end: tl.tensor, columns: tl.tensor,
    READING: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    TILES: tl.constexpr = acc.shape[0] // 16
    CHUNKS: tl.constexpr = READING[2]
    column = tl.arange(0, 64 * CHUNKS)[:, None]
    for chunk in range(begin, end, CHUNKS):
        w = load_weights(bands, first_band, chunk, columns, READING[0], READING[1], TILES, CHUNKS)
        mask = live & (column + 64 * chunk < columns) if RAGGED else live
        b = tl.load(plane + column + 64 * chunk, mask, 0.0)
        if w.dtype != tl.float16:  # TF32 holds both bfloat16 and float16 exactly
            w, b = w.to(tl.float32), b.to(tl.float32)
        acc = tl.dot(w, b, acc)
    return acc


@triton.jit
def _product(
    bands: tl.tensor, band: tl.tensor, x: tl.tensor, live: tl.tensor, outliers: tl.tensor,
    begin: tl.tensor, end: tl.tensor, columns: tl.tensor,
    READING: tl.constexpr, TILES: tl.constexpr, RAGGED: tl.constexpr, EAGER: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[16 * TILES, tokens] over a range of chunks; `x` [1, tokens] points at each row's planes."""
    zero = tl.zeros((16 * TILES, x.shape[1]), tl.float32)
    if EAGER:  # the weights are on their way before the flag arrives
        acc = _accumulate(
            zero, bands, band, x + columns, live, begin, end, columns, READING, RAGGED
        )
        if outliers != 0:
            large = _accumulate(zero, bands, band, x, live, begin, end, columns, READING, RAGGED)
            acc += OUTLIER_SCALE * large
    else:  # prefill has no registers for a second sum, and experts wait for their ids anyway
        acc = zero
        for plane in range(1 - outliers, 2):
            values, acc = x + plane * columns, acc * OUTLIER_SCALE
            acc = _accumulate(acc, bands, band, values, live, begin, end, columns, READING, RAGGED)
    return acc


@triton.jit
def _store(
    out: tl.tensor, outliers: tl.tensor, acc: tl.tensor, live: tl.tensor, first_band: tl.tensor,
    outputs: tl.tensor,
) -> None:  # fmt: skip
    """`out` [1, tokens] points at each row: of an operand, after SwiGLU, if there is a flag."""
    TILES: tl.constexpr = acc.shape[0] // 16
    if outliers is not None:
        pairs = acc.reshape(TILES, 2, 8, acc.shape[1]).permute(0, 2, 3, 1)
        gate, up = tl.split(pairs.reshape(8 * TILES, acc.shape[1], 2))
        n = 8 * first_band + tl.arange(0, 8 * TILES)[:, None]
        store_operand(
            out + n, outputs, outliers, gate * tl.sigmoid(gate) * up, live & (n < outputs)
        )
    else:
        n = 16 * first_band + tl.arange(0, 16 * TILES)[:, None]
        tl.store(out + n, acc, live & (n < outputs))


@triton.jit(do_not_specialize=["rows", "slab_blocks", "programs"])
def _dense_kernel(
    first: tl.tensor, second: tl.tensor, x: tl.tensor, x_outliers: tl.tensor,
    out: tl.tensor, out_outliers: tl.tensor, rows: tl.tensor, slab_blocks: tl.tensor,
    programs: tl.tensor, columns: tl.tensor, offset: tl.tensor, row_stride: tl.tensor,
    slab_stride: tl.tensor, outputs: tl.tensor, second_outputs: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr, TILES: tl.constexpr, TOKENS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: the first matrix's `programs` and then the second's, slabs, blocks of rows."""
    flag = tl.load(x_outliers)
    ROUND: tl.constexpr = TOKENS <= 16
    program, slab = tl.program_id(0), tl.program_id(1)
    row = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[None, :]
    live = row < rows
    begin = 4 * slab * slab_blocks
    end = tl.minimum(begin + 4 * slab_blocks, tl.cdiv(columns, 64))
    x += row * 2 * columns
    out += row * row_stride + slab * slab_stride + offset
    if second is None or program < programs:
        band = program * TILES
        acc = _product(first, band, x, live, flag, begin, end, columns, FIRST, TILES, RAGGED, ROUND)
        _store(out, out_outliers, acc, live, band, outputs)
    else:
        band = (program - programs) * TILES
        acc = _product(
            second, band, x, live, flag, begin, end, columns, SECOND, TILES, RAGGED, ROUND
        )
        _store(out + outputs, None, acc, live, band, second_outputs)


@triton.jit(do_not_specialize=["rows", "experts"])
def _expert_kernel(
    routed: tl.tensor, shared: tl.tensor, x: tl.tensor, x_outliers: tl.tensor,
    out: tl.tensor, out_outliers: tl.tensor, items: tl.tensor, members: tl.tensor,
    counts: tl.tensor, rows: tl.tensor, experts: tl.tensor, columns: tl.tensor,
    bands_each: tl.tensor, row_stride: tl.tensor, outputs: tl.tensor, FANOUT: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, TILES: tl.constexpr, TOKENS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: programs, work items. FANOUT pairs share each row of `x`."""
    flag = tl.load(x_outliers)
    band, item, lane = tl.program_id(0) * TILES, tl.program_id(1), tl.arange(0, TOKENS)[None, :]
    if members is None:  # a lone row: each of its experts is an item
        expert, pair, live = tl.load(items + item), item + 0 * lane, lane == 0
    else:
        expert, rank = tl.load(items + 2 * item), tl.load(items + 2 * item + 1) + lane
        if item >= tl.load(counts + experts + 1):
            return
        pair = tl.load(members + expert * rows + rank, rank < rows, 0)
        live = rank < tl.load(counts + expert)
    x += pair // FANOUT * 2 * columns
    own, end = expert * bands_each + band, tl.cdiv(columns, 64)
    if FIRST[0] == SECOND[0]:
        bands, own = (
            tl.where(expert < experts, routed, shared),
            tl.where(expert < experts, own, band),
        )
        acc = _product(bands, own, x, live, flag, 0, end, columns, FIRST, TILES, RAGGED)
    elif expert < experts:
        acc = _product(routed, own, x, live, flag, 0, end, columns, FIRST, TILES, RAGGED)
    else:
        acc = _product(shared, band, x, live, flag, 0, end, columns, SECOND, TILES, RAGGED)
    _store(out + pair * row_stride, out_outliers, acc, live, band, outputs)


@triton.jit
def _embed_kernel(
    bands: tl.tensor, tokens: tl.tensor, out: tl.tensor, columns: tl.tensor, READING: tl.constexpr
) -> None:
    row, chunk = tl.program_id(0), 4 * tl.program_id(1)
    token = tl.load(tokens + row)
    band = load_weights(bands, token // 16, chunk, columns, READING[0], READING[1], 1, 4)
    values = tl.sum(tl.where(tl.arange(0, 16)[:, None] == token % 16, band.to(tl.float32), 0.0), 0)
    column = 64 * chunk + tl.arange(0, 256)
    tl.store(out + row * columns + column, values, column < columns)


def _options(shape: tiling.Tiling, first: Matrix, second: Matrix | None) -> dict[str, Any]:
    return {
        "FIRST": shape.reading(first), "SECOND": second and shape.reading(second),
        "TILES": shape.tiles, "TOKENS": shape.tokens, "RAGGED": first.columns % 256 != 0,
        "num_warps": shape.warps, "num_stages": shape.stages,
    }  # fmt: skip


def _launch_dense(
    first: Matrix, second: Matrix | None, x: Operand, out: Operand, offset: int, slabs: int
) -> None:
    rows = len(x.planes)
    shape = tiling.dense_tiling([first, second or first], rows, slabs)
    programs = [cdiv(matrix.bands_each, shape.tiles) for matrix in (first, second) if matrix]
    outputs = first.rows if out.outliers is None else out.planes.shape[-1]
    launch(
        _dense_kernel, (sum(programs), slabs, cdiv(rows, shape.tokens)),
        first.bands, second and second.bands, *x, *out, rows, cdiv(first.columns, 256 * slabs),
        programs[0], first.columns, offset, *out.planes.stride()[:2], outputs,
        second.rows if second else 0, **_options(shape, first, second),
    )  # fmt: skip


def _launch_experts(weights: Experts, x: Operand, out: Operand, routing: Routing) -> None:
    routed, shared, work, rows = weights.routed, weights.shared, routing.work, len(routing.ids)
    shape = tiling.expert_tiling([routed, shared], rows)
    lists = (work.items, work.members, work.counts) if work else (routing.ids[0], None, None)
    launch(
        _expert_kernel, (cdiv(routed.bands_each, shape.tiles), len(lists[0])),
        routed.bands, shared.bands, *x, *out, *lists, rows, routed.experts, routed.columns,
        routed.bands_each, out.planes.stride(0), out.planes.shape[-1],
        FANOUT=len(out.planes) // len(x.planes), **_options(shape, routed, shared),
    )  # fmt: skip


def matmul(weights: Linear, x: Operand, *, split: bool = True) -> Tensor:
    """Partial sums [rows, slabs, outputs] of x @ weights.T, for the next kernel to add in order.

    Slabs give a small matrix enough programs to fill the GPU. One launch serves two encodings,
    since Q4_K_M files keep V in another than Q and K.
    """
    rows, outputs = len(x.planes), sum(matrix.rows for matrix in weights)
    slabs = tiling.slabs(weights, rows) if split else 1
    out = x.planes.new_empty(rows, slabs, 16 * cdiv(outputs, 16), dtype=torch.float32)
    offset = 0
    for first, second in zip_longest(weights[::2], weights[1::2]):
        _launch_dense(first, second, x, Operand(out), offset, slabs)
        offset += first.rows + (second.rows if second else 0)
    return out[..., :outputs]


def swiglu(gate_up: Matrix, x: Operand, width: int, counters: Counters) -> Operand:
    """silu(gate x) * up x, [rows, width], from a matrix of interleaved gate and up rows."""
    out = Operand.empty(len(x.planes), width, counters)
    _launch_dense(gate_up, None, x, out, 0, 1)
    return out


def expert_matmul(weights: Experts, x: Operand, routing: Routing) -> Tensor:
    """Each pair's product [rows, chosen + 1, outputs]; `x` has a row for each row or each pair."""
    out = routing.mix.new_empty(*routing.ids.shape, weights.routed.rows)
    _launch_experts(weights, x, Operand(out.flatten(0, 1)), routing)
    return out


def expert_swiglu(
    gate_up: Experts, x: Operand, width: int, routing: Routing, counters: Counters
) -> Operand:
    """`swiglu` for each pair of a row and one of its experts: [rows * (chosen + 1), width]."""
    out = Operand.empty(routing.ids.numel(), width, counters)
    _launch_experts(gate_up, x, out, routing)
    return out


def embed(table: Matrix, tokens: Tensor) -> Tensor:
    """Rows of the table as float32 [rows, width]."""
    out = tokens.new_empty(len(tokens), table.columns, dtype=torch.float32)
    launch(
        _embed_kernel, (len(tokens), cdiv(table.columns, 256)), table.bands, tokens, out,
        table.columns, READING=tiling.dense_tiling([table], 1).reading(table),
    )  # fmt: skip
    return out
