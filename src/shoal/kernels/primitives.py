"""Small device functions that several kernels share.

Those on pairs of float16 held in a uint32 are one PTX instruction on a GPU, and plain Triton in
the interpreter, which cannot run inline assembly.
"""

import triton
import triton.language as tl

from shoal.kernels import batch

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
PAGE_TOKENS = tl.constexpr(batch.PAGE_TOKENS)
OUTLIER_FROM = tl.constexpr(batch.OUTLIER_FROM)
OUTLIER_SCALE = tl.constexpr(batch.OUTLIER_SCALE)


@triton.jit
def word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint32)


@triton.jit
def halves(v: tl.tensor) -> tl.tensor:
    """A word's low and high float16, along a new last axis."""
    if COMPILED:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0,$1},$2;", "=h,=h,r", [v], (tl.float16, tl.float16), True, 1
        )
    else:
        low = v.to(tl.uint16).to(tl.float16, bitcast=True)
        high = (v >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.join(low, high)


@triton.jit
def fma2(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if COMPILED:
        result = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0,$1,$2,$3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
        )
    else:
        exact = halves(a).to(tl.float32) * halves(b).to(tl.float32) + halves(c).to(tl.float32)
        low, high = tl.split(exact.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32))
        result = low | high << 16
    return result


@triton.jit
def and_or(a: tl.tensor, mask: tl.constexpr, b: tl.tensor) -> tl.tensor:
    if COMPILED:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0,$1,$2,$3,0xEA;", "=r,r,r,r", [a, word(mask), b], tl.uint32, True, 1
        )
    else:
        result = a & mask | b
    return result


@triton.jit
def spread(v: tl.tensor) -> tl.tensor:
    """(low, high) -> (low, low), (high, high); free, as an operand swizzle of the next FMA."""
    if COMPILED:
        low, high = tl.inline_asm_elementwise(
            "{.reg .f16 l,h; mov.b32 {l,h},$2; mov.b32 $0,{l,l}; mov.b32 $1,{h,h};}",
            "=r,=r,r", [v], (tl.uint32, tl.uint32), True, 1,
        )  # fmt: skip
    else:
        low, high = (v & 0xFFFF) * 0x10001, (v >> 16) * 0x10001
    return low, high


@triton.jit
def dot_bf16(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if not COMPILED:  # NumPy has no bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def sum_parts(
    first: tl.tensor, stride: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Add a split matmul's partial sums, always in the same order."""
    total = tl.load(first, mask, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(first + part * stride, mask, 0.0)
    return total


@triton.jit
def store_operand(
    to: tl.tensor, width: tl.tensor, outliers: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Write float32 values as an `Operand`; `to` points into plane 0."""
    large = (tl.abs(values) >= OUTLIER_FROM) & mask
    tl.store(to, tl.where(large, values * (1 / OUTLIER_SCALE), 0.0), mask)
    tl.store(to + width, tl.where(large, 0.0, values), mask)
    tl.store(outliers, 1, tl.max(large.to(tl.int32)) > 0)
