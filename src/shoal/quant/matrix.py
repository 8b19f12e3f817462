"""Weight matrices as the kernels hold them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.quant.encoding import Encoding
from shoal.quant.registry import CODECS, repack, unpack
from shoal.quant.tiles import TILE_COLUMNS, TILE_ROWS, tile_words

_LINE_BYTES = 128
_MAX_BLOCK_BANDS = 16  # that one block of a kernel reads
_HEADROOMS = range(-14, 100)  # that NARROW_BF16 in floats.cuh can apply
_LEAST_PEAK = 2.0**-11  # that kernel rounds tiny weights by up to 2**-22, a 2,048th of this
FLOAT_TYPES = {
    Encoding.F32: torch.float32,
    Encoding.F16: torch.float16,
    Encoding.BF16: torch.bfloat16,
}


def cdiv(a: int, b: int) -> int:
    """a / b, rounded up."""
    return -(-a // b)


def aligned(nbytes: int) -> int:
    """Rounded up to whole cache lines, at which matrices start."""
    return _LINE_BYTES * cdiv(nbytes, _LINE_BYTES)


class Offload(NamedTuple):
    """Where a matrix's experts are under an expert cache. See `CachedExperts` in the kernels."""

    slots: int  # the matrix's own bands hold this many
    places: Tensor
    staging: Tensor  # bands
    home: Tensor  # bands in RAM, which end with the last expert's


@dataclass(frozen=True)
class Matrix:
    """A matrix [rows, columns], or one for each expert, in bands of 16 rows.

    A quantised band is [columns / 256, words] of tiles; a float band is [16, columns]. Spare bands
    at the end let the last block of a launch read past the last row with no bounds check.
    """

    bands: Tensor
    encoding: Encoding
    rows: int
    columns: int
    experts: int = 1
    # Once a quantised matrix is written, one item: its largest block scale; in BF16, its largest
    # weight. It is a list so that copies made by `replace` before the loading see it too.
    largest_scales: list[float] = field(default_factory=list)
    # What a forward pass reads after this matrix. The kernel prefetches some of it as it ends.
    prefetch_next: Matrix | Tensor | None = field(default=None, repr=False)
    scale: float = 1.0  # matmuls and the embedding multiply their results by this
    offload: Offload | None = field(default=None, repr=False)
    # In BF16, likewise one item: the least peak, other than zero, of any row or column of a band.
    least_peaks: list[float] = field(default_factory=list)
    float16_sums: bool = False  # prefill may use them: see prefill_gemm.cu

    @staticmethod
    def zeros(
        encoding: Encoding, rows: int, columns: int, experts: int, device: torch.device
    ) -> Matrix:
        bands = cdiv(rows, TILE_ROWS)
        count = experts * bands + -bands % _MAX_BLOCK_BANDS
        if encoding.quantised:
            shape, dtype = (cdiv(columns, TILE_COLUMNS), tile_words(encoding)), torch.int32
        else:
            shape, dtype = (TILE_ROWS, columns), FLOAT_TYPES[encoding]
        data = torch.zeros(count, *shape, dtype=dtype, device=device)
        return Matrix(data, encoding, rows, columns, experts)

    @staticmethod
    def widened(rows: int, columns: int, device: torch.device) -> Matrix:
        """Float32 for the CPU back end. It is stored by columns, which BLAS reads faster."""
        data = torch.zeros(columns, cdiv(rows, TILE_ROWS), TILE_ROWS, device=device)
        return Matrix(data.permute(1, 2, 0), Encoding.F32, rows, columns)

    def with_room_for(self, experts: int) -> Matrix:
        """The same matrix on the meta device, with bands for only so many of its experts."""
        meta = torch.device("meta")
        return replace(
            self, bands=Matrix.zeros(self.encoding, self.rows, self.columns, experts, meta).bands
        )

    @cached_property
    def floats(self) -> Tensor:
        """A view [rows, columns] of a single matrix that is not quantised."""
        return self.bands.flatten(0, 1)[: self.rows]

    @property
    def headroom(self) -> int:
        """Kernels multiply the scales by 2 to this power, which leaves the largest just under 1."""
        return min(max(-math.frexp(max(self.largest_scales, default=0))[1], -14), 15)

    def headroom_under(self, power: int) -> int | None:
        """The power of two that takes the largest BF16 weight to just under 2**power.

        None if some row or column would then lie too low in float16's range to keep its precision.
        """
        largest = max(self.largest_scales, default=0)
        headroom = power - math.frexp(largest)[1]
        least = math.ldexp(min(self.least_peaks, default=math.inf), headroom)
        fits = math.isfinite(largest) and headroom in _HEADROOMS and least >= _LEAST_PEAK
        return headroom if fits else None

    @property
    def bands_each(self) -> int:
        """The bands of one expert, or of the whole matrix if it has none."""
        return cdiv(self.rows, TILE_ROWS)

    def write(self, first_band: int, data: Tensor, encoding: Encoding) -> None:
        """Store whole bands given as a file's rows, uint8 [16n, row bytes], in `encoding`."""
        if encoding.quantised:
            padding = -data.shape[1] % encoding.nbytes(TILE_COLUMNS)
            bands = repack(
                torch.nn.functional.pad(data, (0, padding)) if padding else data, encoding
            )
        else:
            bands = data.view(FLOAT_TYPES[encoding]).view(-1, TILE_ROWS, self.columns)
        if encoding.quantised and not self.encoding.quantised:
            bands = unpack(bands, encoding)[:, : self.columns].unflatten(0, (-1, TILE_ROWS))
        if self.offload:
            slots, _, _, home = self.offload
            _write_overlap(self.bands[: slots * self.bands_each], first_band, bands)
            _write_overlap(home, first_band + len(home) - self.experts * self.bands_each, bands)
        else:
            self.bands[first_band : first_band + len(bands)] = bands
        if self.encoding.quantised:
            largest = CODECS[encoding].scales(bands).abs().max().item()
            self.largest_scales[:] = [max([largest, *self.largest_scales])]
        elif self.encoding is Encoding.BF16:
            largest, least = _extreme_peaks(bands)
            self.largest_scales[:] = [max([largest, *self.largest_scales])]
            self.least_peaks[:] = [min([least, *self.least_peaks])]

    def read(self, first_band: int, bands: int) -> Tensor:
        """Float32 weights [16 * bands, columns]."""
        data = self.bands[first_band : first_band + bands]
        if self.encoding.quantised:
            return unpack(data, self.encoding)[:, : self.columns]
        return data.flatten(0, 1).float()

    def read_expert(self, expert: int) -> Tensor:
        """Float32 weights [rows, columns]. An offloaded expert must have been fetched."""
        holder, place = self, int(self.offload.places[expert]) if self.offload else expert
        if self.offload and place >= self.offload.slots:
            holder, place = replace(self, bands=self.offload.staging), place - self.offload.slots
        return holder.read(place * self.bands_each, self.bands_each)[: self.rows]


def _extreme_peaks(bands: Tensor) -> list[float]:
    """The largest and the least peak, other than zero, of the rows and columns of float bands."""
    sizes = bands.abs()
    peaks = torch.cat([sizes.amax(1), sizes.amax(2)], 1).nan_to_num(math.inf, math.inf)
    return torch.stack([peaks.max(), peaks.where(peaks > 0, math.inf).min()]).tolist()


def _write_overlap(target: Tensor, at: int, bands: Tensor) -> None:
    """Write `bands` from index `at` on, leaving out those that fall outside `target`."""
    first, end = max(at, 0), min(at + len(bands), len(target))
    if first < end:
        target[first:end] = bands[first - at : end - at]


Linear = Sequence[Matrix]
"""Matrices stacked by rows. There are several only where their encodings differ."""


@dataclass(frozen=True)
class Experts:
    """One projection (gate, up or down) of all the routed experts, and of any shared one."""

    routed: Matrix
    shared: Matrix | None


def leading_rows(linear: Linear, rows: int) -> Linear:
    """The first rows of a stack, sharing its memory."""
    kept = []
    for matrix in linear:
        if rows > 0:
            kept.append(replace(matrix, rows=min(rows, matrix.rows), prefetch_next=None))
        rows -= matrix.rows
    return kept


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate 8 gate rows and 8 up rows, so that one thread holds both halves of a SwiGLU."""
    return torch.stack([m.unflatten(0, (-1, 8)) for m in (gate, up)], 1).flatten(0, 2)


def quantise(weights: Tensor, encoding: Encoding) -> Tensor:
    """Float weights [rows, 32n] -> Q8_0 or Q4_0 rows as a GGUF file has them."""
    blocks = weights.float().unflatten(1, (-1, 32))
    peak = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    d = (peak / (127 if encoding is Encoding.Q8_0 else -8)).half()
    levels = torch.nan_to_num(blocks / d, 0, 0, 0).round()
    if encoding is Encoding.Q8_0:
        q = levels.clamp(-127, 127).to(torch.int8).view(torch.uint8)
    else:
        low, high = (levels + 8).clamp(0, 15).to(torch.uint8).chunk(2, 2)
        q = low | high << 4
    return torch.cat([d.view(torch.uint8), q], 2).flatten(1)
