"""For a single row, all that lies between two layers' attention, as one launch: `layer_tail.cu`."""

from __future__ import annotations

from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.spec import ExpertsSpec
from shoal.kernels.batch import Activations, Batch
from shoal.kernels.gemm.launch_shapes import split_k
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant import codebooks
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Experts, Linear, Matrix, cdiv

NEVER, AT_START, AFTER_OUTPUT, AFTER_CHOICE, AFTER_GATE_UP, AFTER_DOWN, AT_END = range(7)


class TailWeights(NamedTuple):
    output: Matrix
    mlp_norm: Tensor
    router: Matrix
    bias: Tensor | None
    spec: ExpertsSpec
    gate_up: Experts
    down: Experts
    next_norm: Tensor
    qkv: Linear  # the next layer's
    next_output: Matrix  # only prefetched


class TailShape(NamedTuple):
    blocks: int  # no more than the card has multiprocessors
    warps: int = 32
    depth: int = 1  # pieces of weights that a warp holds
    early: bool = False  # the next weights are requested before a phase's results are sent
    rereads: bool = False  # see gpu_scope.cuh
    clocked: bool = False
    patience: int = 1 << 15  # polls, after which a block gives up


class Prefetches(NamedTuple):
    """When L2 is asked for which weights, and for how many."""

    qkv_at: int = AT_START
    down_at: int = AFTER_CHOICE
    next_at: int = AFTER_DOWN
    small_at: int = AT_START  # the router, and the shared expert's gate and up
    most_bytes: int = 16 << 20  # of QKV, and of down
    later_bytes: int = 16 << 20  # of the matrix at hand, beyond what the registers hold
    next_bytes: int = 10 << 20
    step_bytes: int = 128
    pause_ns: int = 0


def mail_words(weights: TailWeights) -> int:
    """The size of a launch's messages: see `Message` in messages.cuh."""

    def words(width: int, notes: int) -> int:
        return 32 * cdiv(width // 2 + notes + width, 32)

    hidden, spec = weights.output.rows, weights.spec
    activated = words(spec.per_token * weights.down.routed.columns, 0)
    return 2 * words(hidden, hidden // 16 + 16) + activated + _parts(weights.router) * spec.count


def layer_tail(
    stream: Tensor, attended: Activations, weights: TailWeights, eps: float, batch: Batch,
    mail: Tensor, late: Tensor, shape: TailShape, prefetches: Prefetches,
    clocks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The stream after the layer, the next layer's QKV sums, and the next launch's `mail`.

    `mail` is `mail_words` zeroed int32s. `late` is set if the blocks did not all run together.
    """
    output, mlp_norm, router, bias, spec, gate_up, down, next_norm, qkv, following = weights
    assert gate_up.shared and down.shared and len(qkv) <= 2 and len(stream) == 1
    matrices = {
        "OUTPUT": output, "ROUTER": router, "GATE_UP": gate_up.routed,
        "SHARED_GATE_UP": gate_up.shared, "DOWN": down.routed, "SHARED_DOWN": down.shared,
        "QKV_FIRST": qkv[0], "QKV_SECOND": qkv[-1],
    }  # fmt: skip
    assert not any(m.columns % 256 or m.offload for m in matrices.values())
    assert not codebooks.shared_bytes(*(m.encoding for m in matrices.values()))
    bands = [matrix.bands_each for matrix in qkv]
    each = next(n for n in count(1) if sum(cdiv(b, n) for b in bands) <= shape.blocks)
    shared_bytes = _shared_bytes(weights, shape.blocks, each)
    kernel = nvrtc.kernel(
        "layer_tail", 32 * shape.warps, **{k: m.encoding.name for k, m in matrices.items()},
        **{k.upper(): v for k, v in shape._asdict().items()},
        HIDDEN=output.rows, ATTENDED=output.columns, EXPERT_WIDTH=down.routed.columns,
        QKV_FIRST_BANDS=bands[0], QKV_SECOND_BANDS=sum(bands[1:]), QKV_EACH=each,
        EXPERTS=spec.count, TOP_K=spec.top_k, PER_TOKEN=spec.per_token, LOGIT_PARTS=1,
        ROUTER_PARTS=_parts(router), SOFTMAX=spec.router.scoring == "softmax",
        BIASED=bias is not None, NORMALISED=spec.router.normalised,
        MAIL_WORDS=mail_words(weights), SHARED_ROOM=shared_bytes,
    )  # fmt: skip
    summed, next_mail = torch.empty_like(stream), torch.empty_like(mail)
    sums, p = stream.new_empty(1, 1, 16 * sum(bands)), prefetches
    band_bytes = following.bands.stride(0) * following.bands.itemsize
    launch(
        kernel, (shape.blocks,),
        *(field for m in matrices.values() for field in (m.bands, m.headroom, float(m.scale))),
        attended.planes, attended.outliers, batch.positions, stream, mlp_norm, next_norm, bias,
        summed, sums, mail, next_mail, late, following.bands, clocks,
        band_bytes, min(p.next_bytes // following.bands_each, band_bytes) // 128,
        float(eps), float(spec.scale), *p[:4], p.most_bytes // shape.blocks // 128,
        p.later_bytes // shape.blocks // 128, p.step_bytes, p.pause_ns, shared_bytes=shared_bytes,
    )  # fmt: skip
    return summed, sums[..., : sum(matrix.rows for matrix in qkv)], next_mail


def _parts(router: Matrix) -> int:
    return split_k(router.bands_each, router.columns, 1)


def _shared_bytes(weights: TailWeights, blocks: int, qkv_each: int) -> int:
    """At least the size of `Shared`, which the kernel asserts."""

    def pieces(matrix: Matrix, bands: int) -> int:
        return bands * matrix.columns // (64 if matrix.encoding is Encoding.F32 else 256)

    output, _, router, _, spec, gate_up, down, _, qkv, _ = weights
    own, width = cdiv(output.bands_each, blocks), down.routed.columns
    turns = max(
        pieces(output, own), pieces(router, cdiv(router.bands_each, blocks)),
        pieces(gate_up.routed, cdiv(spec.top_k * width // 8, blocks)),
        pieces(down.routed, own * (spec.top_k + 2)), pieces(qkv[0], qkv_each),
    ) + pieces(gate_up.routed, cdiv(width // 8, blocks))  # fmt: skip
    inputs = max(output.columns, output.rows, spec.per_token * width)
    return 4 * inputs + 128 * turns + 4 * (output.bands_each + 48 * own + 3 * spec.count) + 1024
