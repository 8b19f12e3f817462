"""Launch shapes for the gemm kernels, within an RTX card's limits.

All of a problem's candidates give the same bits. The first is the best guess, from an H100, and
`autotune.py` replaces it with the quickest on the card at hand.

A band is 16 rows of a weight matrix, and a piece is 256 columns of a band (64 in float32).
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from shoal.core import MAX_ROUND_ROWS
from shoal.kernels.batch import uses_decode_kernels
from shoal.kernels.runtime.nvrtc import MAX_SHARED_BYTES
from shoal.kernels.runtime.sms import multiprocessors
from shoal.quant import codebooks
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import cdiv

SHORT_CHUNK_ROWS = 1024
# Passes share a launch shape if the same one of these is the first to reach their number of rows.
ROW_CLASSES = (1, 8, MAX_ROUND_ROWS, SHORT_CHUNK_ROWS, 1 << 30)
_FEW_BANDS, _MAX_PARTS = 32, 8


class GemmProblem(NamedTuple):
    """What a launch shape may depend on."""

    encodings: tuple[Encoding, Encoding]
    bands: int  # of one expert, or of the stacked matrices
    columns: int
    max_rows: int  # one of ROW_CLASSES
    routed: bool
    parts: int  # see `split_k`
    norms: bool  # the kernel finishes its input's RMS norm
    tf32: bool  # some of the weights are multiplied as TF32
    float16_sums: bool
    combined: int = 0  # how many experts of a single row the launch adds up, if it is combine.cu's

    @property
    def pieces(self) -> int:
        """The most pieces of a band that fall in one part."""
        return cdiv(cdiv(self.columns, 64 if Encoding.F32 in self.encodings else 256), self.parts)


class DecodeShape(NamedTuple):
    bands: int  # in a block
    warps: int  # in a block; they take turns at its pieces
    groups: int  # of 8 tokens in a block
    resident: int  # blocks that must fit in a multiprocessor's registers
    eager: bool  # a piece's activations are loaded with its weights, and not as they are needed

    def blocks(self, bands: int) -> int:
        return cdiv(bands, self.bands)

    def shared_bytes(self, problem: GemmProblem) -> int:
        sums = self.bands * (problem.pieces if self.warps > 1 else 1) * 20
        squares = 4 * cdiv(problem.columns, 64) if problem.norms else 0
        return 4 * 8 * self.groups * (sums + squares)


class PrefillShape(NamedTuple):
    bands: int  # for each warp
    warps: int
    groups: int  # of 8 tokens in a block
    resident: int  # blocks that must fit in a multiprocessor's registers
    stages: int = 2  # of the pipeline that copies activations to shared memory
    late: bool = True  # the next weights are loaded only once the present ones are unpacked
    step: int = 2  # an expert's rows are padded to a multiple of this many groups
    prefetches: bool = False  # L2 is asked for each tile of weights a tile ahead

    def blocks(self, bands: int) -> int:
        return cdiv(bands, self.bands * self.warps)

    def shared_bytes(self, problem: GemmProblem) -> int:
        """The tokens' offsets, and then the stages, whose room the epilogue reuses."""
        stages = 1024 * self.groups * self.stages
        return 2048 + max(stages, 64 * self.warps * (16 * self.bands + 4))


class CombineShape(NamedTuple):
    warps: int  # in a block; for a single row, they take turns at the pieces of all its experts
    resident: int  # blocks that must fit in a multiprocessor's registers


LaunchShape = DecodeShape | PrefillShape | CombineShape

SUM_ONLY_SHAPE = CombineShape(8, 1)  # for several rows, whose matmuls are another launch

chosen: dict[GemmProblem, LaunchShape] = {}  # by the autotuner


def shape_for(problem: GemmProblem) -> LaunchShape:
    return chosen.get(problem) or candidates(problem)[0]


@cache
def candidates(problem: GemmProblem) -> list[LaunchShape]:
    if not uses_decode_kernels(problem.max_rows):
        return [*_for_prefill(problem)]
    if problem.combined:
        return [*_for_combine(problem)]
    groups = 1 if problem.routed or problem.max_rows <= 8 else 2
    shapes = [
        DecodeShape(bands, warps, groups, max(1, min(resident_warps // warps, 16)), eager)
        for bands, max_warps, resident_warps, eager in _for_decode(problem)
        for warps in [_fewest_warps(problem.pieces, max_warps)]
    ]
    room = MAX_SHARED_BYTES - codebooks.shared_bytes(*problem.encodings)
    fitting = [shape for shape in shapes if shape.shared_bytes(problem) <= room]
    return [*dict.fromkeys(fitting)] or [DecodeShape(1, 1, groups, 8, False)]


def _for_decode(problem: GemmProblem) -> list[tuple[int, int, int, bool]]:
    """Each is (bands in a block, most warps in a block, warps in a multiprocessor, eager)."""
    first, second = (encoding.quantised for encoding in problem.encodings)
    if problem.routed and not (first and second):
        return [(1, 4, 16, False), (1, 1, 16, False), (1, 6, 12, False)]
    if not first:
        return [(1, 6, 12, False), (1, 4, 12, True), (1, 4, 16, False)]
    if problem.bands <= 2 * multiprocessors() and not problem.routed:
        alone = [(1, 16, 16, False), (1, 16, 16, True), (1, 32, 32, False)]
        in_pairs = [(1, 8, 16, False), (1, 12, 24, False)]  # so that no block waits for an SM
        return alone if problem.bands <= multiprocessors() else [*in_pairs, *alone]
    single = [(1, 4, 20, False), (1, 4, 24, False)]
    if problem.routed:
        return [*single, (1, 4, 20, True), (2, 4, 16, False), (2, 4, 20, False), (1, 4, 28, False)]
    double = [(2, 4, 12, False), (2, 4, 16, False), (2, 8, 16, False)]
    return [*single, *double] if second else [*single, (1, 4, 16, False), (1, 4, 12, False)]


def _for_prefill(problem: GemmProblem) -> list[PrefillShape]:
    short = problem.max_rows <= SHORT_CHUNK_ROWS
    if not problem.routed and problem.bands * min(problem.max_rows, 4096) <= 128 * 1024:
        return [PrefillShape(1, 4, 8, 2, 4, late=False)]  # larger blocks would not fill a GPU
    # Four bands a warp halve the reads of shared memory, but floats would take too many registers.
    four_fit = problem.encodings[0].quantised and not (problem.tf32 or problem.float16_sums)
    if problem.routed and short:  # an expert has few rows, so the weights' latency counts most
        two = PrefillShape(2, 4, 4, 3, late=False, prefetches=True)
        return [PrefillShape(4, 4, 4, 3), two] if four_fit else [two]
    groups = 12 if problem.float16_sums else 16  # the most whose sums fit in registers
    square = PrefillShape(2, 4, groups, 2, step=4)
    if problem.routed:
        return [PrefillShape(4, 4, 8, 2), square] if four_fit else [square]
    return [square, PrefillShape(2, 4, 8, 2) if short else PrefillShape(2, 8, groups, 1)]


def _for_combine(problem: GemmProblem) -> list[CombineShape]:
    """A block has one band. Large blocks are quicker only if each has an SM to itself."""
    pieces = problem.combined * problem.pieces
    large = CombineShape(_fewest_warps(pieces, 18), 1)
    small = CombineShape(_fewest_warps(pieces, 8), 2)
    return [large, small] if problem.bands <= multiprocessors() else [small, large]


def _fewest_warps(pieces: int, max_warps: int) -> int:
    """The fewest warps that get through the pieces in as few turns as `max_warps` would."""
    return cdiv(pieces, cdiv(pieces, max_warps))


def split_k(bands: int, columns: int, rows: int) -> int:
    """Into how many parts to cut the columns, so that a small matrix has enough blocks.

    Each part gives a partial sum. That changes the order of additions, so among the decode kernels
    it depends on the weights alone, and never on the number of rows.
    """
    if not uses_decode_kernels(rows) or bands > _FEW_BANDS:
        return 1
    return max(n for n in range(1, _MAX_PARTS + 1) if cdiv(columns, 256) % n == 0)
