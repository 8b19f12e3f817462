"""Which number formats a matmul multiplies and sums in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from shoal.kernels.batch import uses_decode_kernels
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Matrix

# Prefill scales BF16 weights to under 2 to these powers. Float16 sums need room above them.
_UNDER_FLOAT32_SUMS, _UNDER_FLOAT16_SUMS = 15, 3

_plain: ContextVar[bool] = ContextVar("plain", default=False)


class Operand(NamedTuple):
    """How a kernel reads a matrix."""

    unpacker: str  # a template in weights.cuh
    headroom: int


class Arithmetic(NamedTuple):
    first: Operand
    second: Operand
    float16_sums: bool = False

    @property
    def uses_tf32(self) -> bool:
        return bool({self.first.unpacker, self.second.unpacker} & {"BF16", "F32"})


def arithmetic_for(first: Matrix, second: Matrix, rows: int) -> Arithmetic:
    """Rounds sum in float32, with BF16 weights as TF32. Prefill takes the quickest that is safe."""
    if uses_decode_kernels(rows) or _plain.get():
        return Arithmetic(_as_stored(first), _as_stored(second))
    if first.float16_sums:
        under = _UNDER_FLOAT16_SUMS
        quickest = Arithmetic(_narrowed(first, under), _narrowed(second, under), float16_sums=True)
        if not quickest.uses_tf32:
            return quickest
    return Arithmetic(_narrowed(first, _UNDER_FLOAT32_SUMS), _narrowed(second, _UNDER_FLOAT32_SUMS))


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Prefill in the number formats of a round, for a pass whose bits must never change."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def _as_stored(matrix: Matrix) -> Operand:
    return Operand(matrix.encoding.name, matrix.headroom)


def _narrowed(matrix: Matrix, under: int) -> Operand:
    """BF16 weights become float16s under 2**under, if their range allows it."""
    headroom = matrix.headroom_under(under) if matrix.encoding is Encoding.BF16 else None
    return _as_stored(matrix) if headroom is None else Operand("NARROW_BF16", headroom)
