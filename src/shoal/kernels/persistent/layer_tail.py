"""For a single row, all that lies between two layers' attention, as one launch: `layer_tail.cu`."""

from __future__ import annotations

from itertools import count

import torch
from torch import Tensor

from shoal.kernels.batch import Activations, Batch, Counters, Routing, TailResults, TailWeights
from shoal.kernels.gemm.launch_shapes import split_k
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.kernels.runtime.sms import multiprocessors
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Matrix, cdiv

# The mixes for which the kernel was found quicker than separate launches: a GGUF's Q4_K_M, and the
# INT4 checkpoints. Each gives the encodings of the router, the routed experts and the rest.
_K_QUANTS = {Encoding.Q4_K, Encoding.Q6_K}
_MIXES = (
    (Encoding.F32, _K_QUANTS, _K_QUANTS),
    (Encoding.BF16, {Encoding.INT4_G32}, {Encoding.BF16}),
)
_EXPERT_COUNTS = (32, 64, 128, 256, 512)  # whole warps rank them, with a thread for each
_LEAST_HIDDEN_SIZE = 2048  # a narrower stream has too few bands to occupy the blocks
_LEAST_SMS = 64  # with fewer, a step's time goes into reading weights and not into launches
_PREFETCH_BYTES = 3 * 2**20  # at once, by all blocks together


def takes_layer_tail(weights: TailWeights) -> bool:
    output, _, router, _, spec, gate_up, down, _, qkv = weights
    if not (gate_up.shared and down.shared) or len(qkv) > 2 or nvrtc.is_overlap_asked():
        return False
    routed, others = (gate_up.routed, down.routed), (output, gate_up.shared, down.shared, *qkv)
    in_routed, in_others = ({matrix.encoding for matrix in each} for each in (routed, others))
    return (
        any(router.encoding is r and in_routed <= e and in_others <= o for r, e, o in _MIXES)
        and not any(matrix.columns % 256 or matrix.offload for matrix in (*routed, *others))
        and not any(matrix.rows % 16 for matrix in qkv[:-1])
        and split_k(sum(matrix.bands_each for matrix in qkv), output.rows, 1) == 1
        and spec.count in _EXPERT_COUNTS
        and spec.per_token <= 32
        and output.rows >= _LEAST_HIDDEN_SIZE
        and multiprocessors() >= _LEAST_SMS
        and _shared_bytes(weights, multiprocessors()) <= nvrtc.MAX_SHARED_BYTES
    )


def layer_tail(
    stream: Tensor, attended: Activations, weights: TailWeights, eps: float, batch: Batch,
    counters: Counters,
) -> TailResults:  # fmt: skip
    output, mlp_norm, router, bias, spec, gate_up, down, next_norm, qkv = weights
    assert gate_up.shared and down.shared and len(stream) == 1
    matrices = {
        "OUTPUT": output, "ROUTER": router, "GATE_UP": gate_up.routed,
        "SHARED_GATE_UP": gate_up.shared, "DOWN": down.routed, "SHARED_DOWN": down.shared,
        "QKV_FIRST": qkv[0], "QKV_SECOND": qkv[-1],
    }  # fmt: skip
    blocks, bands = multiprocessors(), [matrix.bands_each for matrix in qkv]
    warps = 24 if output.encoding.quantised else 16  # a piece of BF16 takes 64 registers
    mail, shared_bytes = counters.take(_mail_words(weights)), _shared_bytes(weights, blocks)
    kernel = nvrtc.kernel(
        "layer_tail", 32 * warps, **{name: m.encoding.name for name, m in matrices.items()},
        BLOCKS=blocks, WARPS=warps, MAIL_WORDS=len(mail), SHARED_ROOM=shared_bytes,
        HIDDEN=output.rows, ATTENDED=output.columns, EXPERT_WIDTH=down.routed.columns,
        QKV_FIRST_BANDS=bands[0], QKV_SECOND_BANDS=sum(bands[1:]),
        QKV_EACH=_qkv_each(weights, blocks), ROUTER_PARTS=_parts(router), LOGIT_PARTS=1,
        EXPERTS=spec.count, TOP_K=spec.top_k, PER_TOKEN=spec.per_token,
        SOFTMAX=spec.router.scoring == "softmax", BIASED=bias is not None,
        NORMALISED=spec.router.normalised,
    )._replace(cooperative=True)  # fmt: skip
    summed, next_mail = torch.empty_like(stream), torch.empty_like(mail)
    sums, topk_weights = (
        stream.new_empty(1, 1, 16 * sum(bands)),
        stream.new_empty(1, spec.per_token),
    )
    routing = Routing(torch.empty_like(topk_weights, dtype=torch.int32), topk_weights, spec.top_k)
    launch(
        kernel, (blocks,),
        *(field for m in matrices.values() for field in (m.bands, m.headroom, float(m.scale))),
        attended.planes, attended.outliers, batch.positions, stream, mlp_norm, next_norm, bias,
        summed, sums, routing.ids, topk_weights, mail, next_mail, float(eps), float(spec.scale),
        _prefetch_bytes(stream.device) // blocks // 128, shared_bytes=shared_bytes,
    )  # fmt: skip
    outputs = sum(matrix.rows for matrix in qkv)
    return TailResults(summed, routing, sums[..., :outputs], Counters.over(next_mail))


def _mail_words(weights: TailWeights) -> int:
    """The size of a launch's messages: see `Message` in messages.cuh."""

    def words(width: int, notes: int) -> int:
        return 32 * cdiv(width // 2 + notes + width, 32)

    hidden, spec = weights.output.rows, weights.spec
    activated = words(spec.per_token * weights.down.routed.columns, 0)
    return 2 * words(hidden, hidden // 16 + 16) + activated + _parts(weights.router) * spec.count


def _qkv_each(weights: TailWeights, blocks: int) -> int:
    """A block's bands of QKV, which all come from the same one of its matrices."""
    bands = [matrix.bands_each for matrix in weights.next_qkv]
    return next(each for each in count(1) if sum(cdiv(n, each) for n in bands) <= blocks)


def _prefetch_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _PREFETCH_BYTES
    return min(_PREFETCH_BYTES, int(torch.cuda.get_device_properties(device).L2_cache_size) // 2)


def _parts(router: Matrix) -> int:
    return split_k(router.bands_each, router.columns, 1)


def _shared_bytes(weights: TailWeights, blocks: int) -> int:
    """At least the size of `Shared`, which the kernel asserts."""

    def pieces(matrix: Matrix, bands: int) -> int:
        return bands * matrix.columns // (64 if matrix.encoding is Encoding.F32 else 256)

    output, _, router, _, spec, gate_up, down, _, qkv = weights
    own, width = cdiv(output.bands_each, blocks), down.routed.columns
    turns = max(
        pieces(output, own), pieces(router, cdiv(router.bands_each, blocks)),
        pieces(gate_up.routed, cdiv(spec.top_k * width // 8, blocks)),
        pieces(down.routed, own * (spec.top_k + 2)), pieces(qkv[0], _qkv_each(weights, blocks)),
    ) + pieces(gate_up.routed, cdiv(width // 8, blocks))  # fmt: skip
    inputs = max(output.columns, output.rows, spec.per_token * width)
    return 4 * inputs + 128 * turns + 4 * (output.bands_each + 48 * own + 3 * spec.count) + 1024
