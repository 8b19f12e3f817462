"""From the QKV projection to queries and cached keys: head norms, rope and the gate."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels.batch import (
    Batch,
    KVProjection,
    PagedKV,
    Queries,
    RawQKV,
    RopeCosSin,
    uses_decode_kernels,
)
from shoal.kernels.gemm.matmul import matmul
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch, together


@triton.jit
def _turns_kernel(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0), tl.arange(0, BLOCK)
    if INTERLEAVED:
        pair, leads = d // 2, d % 2 == 0
    else:
        pair, leads = d % (ROTATED // 2), d < ROTATED // 2
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, d < ROTATED, 0.0)
    out += row * 2 * DIM + d
    tl.store(out, tl.where(d < ROTATED, tl.cos(angle) * scale, 1.0), d < DIM)
    tl.store(out + DIM, tl.sin(angle) * tl.where(leads, -scale, scale), d < DIM)


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, scale: float, interleaved: bool, head_dim: int
) -> RopeCosSin:
    out, rotated = frequencies.new_empty(len(positions), 2, head_dim), 2 * len(frequencies)
    launch(
        _turns_kernel, (len(positions),), positions, frequencies, out, scale, DIM=head_dim,
        ROTATED=rotated, INTERLEAVED=interleaved, BLOCK=triton.next_power_of_2(head_dim),
    )  # fmt: skip
    return RopeCosSin(out, rotated, interleaved)


def rope(qkv: RawQKV, batch: Batch, kv: PagedKV) -> Queries:
    queries, group = empty_queries(qkv, kv), qkv.heads // kv.pool.shape[1]
    warps = decode_warps(group) if uses_decode_kernels(batch.rows) else 1
    launch(
        nvrtc.kernel("rope", 32 * warps, **rope_constants(qkv, kv), WARPS=warps),
        (kv.pool.shape[1], batch.rows), *kv_fields(kv), *queries, *rope_fields(qkv, batch),
    )  # fmt: skip
    return queries


def write_kv(layers: Sequence[KVProjection], batch: Batch) -> None:
    """A round takes two launches for all the layers. A chunk's sums would take too much memory."""
    if not uses_decode_kernels(batch.rows):
        for layer in layers:
            rope(layer.raw(matmul(layer.weights, layer.x)), batch, layer.kv)
        return
    with together():
        raw = [layer.raw(matmul(layer.weights, layer.x)) for layer in layers]
    with together():
        for qkv, layer in zip(raw, layers, strict=True):
            rope(qkv, batch, layer.kv)


def decode_warps(group: int) -> int:
    """A warp for the value, the key and each query: with few rows, only latency matters."""
    return min(group + 2, 12)


def empty_queries(qkv: RawQKV, kv: PagedKV) -> Queries:
    (rows, _, outputs), heads = qkv.sums.shape, qkv.heads
    _, kv_heads, _, _, dim = kv.pool.shape
    if dim % 8 or dim > 256 or heads > 32 * kv_heads:
        raise ShoalError(
            f"This model has heads {dim} wide, {heads // kv_heads} to a KV head. The GPU kernels "
            "need a multiple of 8 up to 256, and at most 32. Run it with --device cpu."
        )
    gated = outputs > (2 * kv_heads + heads) * dim
    gates = qkv.sums.new_empty(rows, heads) if gated else None
    return Queries(kv.pool.new_empty(rows, heads, dim), gates)


def rope_constants(qkv: RawQKV, kv: PagedKV) -> dict[str, nvrtc.Constant]:
    """The macros that rope.cuh needs."""
    sums, heads, norm_weights, _, (_, rotated, interleaved), query_scale = qkv
    return {
        **kv_constants(kv), "HEADS": heads,
        "SUM_PARTS": sums.shape[1], "NORMED": norm_weights is not None, "ROTATED": rotated,
        "INTERLEAVED": interleaved, "QUERY_SCALE": query_scale,
    }  # fmt: skip


def kv_constants(kv: PagedKV) -> dict[str, nvrtc.Constant]:
    """The macros that paged.cuh needs."""
    (_, kv_heads, _, _, dim), (_, size, keeps_first) = kv.pool.shape, kv.ring or (0, 0, False)
    return {"KV_HEADS": kv_heads, "DIM": dim, "RING": size, "KEEPS_FIRST": keeps_first}


def kv_fields(kv: PagedKV) -> list[nvrtc.Argument]:
    """The fields of `PagedKV` in paged.cuh."""
    first = kv.ring.first if kv.ring else 0
    return [kv.pool, kv.table, kv.pool.shape[2], kv.table.shape[1], first]


def rope_fields(qkv: RawQKV, batch: Batch) -> list[nvrtc.Argument]:
    """The fields of `Rope` in rope.cuh."""
    sums, _, norm_weights, eps, cos_sin, _ = qkv
    return [
        sums,
        norm_weights,
        cos_sin.factors,
        batch.positions,
        batch.slots,
        sums.stride(1),
        float(eps),
    ]
