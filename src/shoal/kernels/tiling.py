"""Launch shapes for the matmuls, from sweeps on an H100 within an RTX card's shared memory.

Only the number of slabs changes the order of summation, and so a result's bits. Throughout
decoding it depends on the weights alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shoal.checkpoint.tensors import Encoding
from shoal.kernels.batch import MAX_ROUND_ROWS
from shoal.kernels.matrix import Linear, Matrix, cdiv
from shoal.kernels.tiles import TILE_COLUMNS, tile_words

_MAX_SLABS = 8
_WARPS_WANTED = 2048  # to keep a large GPU's memory busy


class Tiling(NamedTuple):
    tiles: int  # bands of 16 weight rows in a program
    chunks: int  # chunks of 64 columns in a loop step
    tokens: int  # rows of activations in a program
    warps: int
    stages: int

    def reading(self, matrix: Matrix) -> tuple[int, int, int]:
        """How a program reads a matrix: its encoding, words in a tile (0 for floats), chunks."""
        if matrix.encoding.quantised:
            return matrix.encoding.number, tile_words(matrix.encoding), self.chunks
        return matrix.encoding.number, 0, min(self.chunks, 2)


def item_size(rows: int) -> int:
    """Rows that share one read of an expert's weights."""
    return 8 if rows <= MAX_ROUND_ROWS else 64


def slabs(weights: Linear, rows: int) -> int:
    """Into how many ranges of columns a product is cut, each with its own partial sum."""
    if rows > MAX_ROUND_ROWS:
        return 1
    blocks = cdiv(weights[0].columns, TILE_COLUMNS)
    wanted = min(_MAX_SLABS, cdiv(_WARPS_WANTED, sum(matrix.bands_each for matrix in weights)))
    return cdiv(blocks, cdiv(blocks, wanted))


def dense_tiling(matrices: Sequence[Matrix], rows: int, slabs: int = 1) -> Tiling:
    if rows > MAX_ROUND_ROWS:
        return _prefill_tiling(matrices)
    if rows <= 8:
        steps = cdiv(matrices[0].columns, TILE_COLUMNS * slabs)
        return Tiling(2, 4, 8, 2, 2 if steps == 2 else 3)
    if all(matrix.encoding.quantised for matrix in matrices):
        return Tiling(4, 4, 16, 4, 3)
    return Tiling(2, 4, 16, 2, 3)


def expert_tiling(matrices: Sequence[Matrix], rows: int) -> Tiling:
    if rows > MAX_ROUND_ROWS:
        return _prefill_tiling(matrices)
    narrow = matrices[0].columns <= 1024  # then a program needs more bands to be worth starting
    tiles = 4 if rows > 1 and narrow and all(m.encoding.quantised for m in matrices) else 2
    return Tiling(tiles, 4, 8, tiles, 3)


def _prefill_tiling(matrices: Sequence[Matrix]) -> Tiling:
    encodings = {matrix.encoding for matrix in matrices}
    if all(encoding.quantised for encoding in encodings):
        return Tiling(16, 1, 64, 4, 3)
    return Tiling(4 if Encoding.F32 in encodings else 8, 1, 64, 4, 3)
