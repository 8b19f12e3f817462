"""Typed tensors that stay on disk until they are read."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.files import ON_DISK, Files
from shoal.errors import ShoalError
from shoal.quant.encoding import Encoding

_GLOBAL_SCALE_BYTES = 4


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class StoredTensor:
    """A row-major tensor on disk: its bytes are its extents, end to end. Columns are inputs."""

    shape: tuple[int, ...]
    encoding: Encoding
    extents: tuple[Extent, ...]
    scales: tuple[Extent, ...] = ()  # where a file keeps them apart from the integers
    # NVFP4 only: where each run of rows has its one global scale, and how many rows it has.
    global_scales: tuple[tuple[Extent, int], ...] = ()

    @property
    def rows(self) -> int:
        """Rows over all leading axes."""
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.encoding.nbytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def select(self, first_row: int, rows: int) -> StoredTensor:
        """A matrix of some of the rows."""
        blocks, (_, apart, own) = self.shape[-1] // self.encoding.block_weights, self._block_fields
        starts, scale_starts = self._starts
        extents = _span(self.extents, starts, first_row * blocks * own, rows * blocks * own)
        scales = _span(self.scales, scale_starts, first_row * blocks * apart, rows * blocks * apart)
        global_scales, start = [], -first_row
        for extent, count in self.global_scales:
            if (kept := min(start + count, rows) - max(start, 0)) > 0:
                global_scales.append((extent, kept))
            start += count
        shape = rows, self.shape[-1]
        return StoredTensor(shape, self.encoding, extents, scales, tuple(global_scales))

    def read_into(self, buffer: memoryview, files: Files = ON_DISK) -> None:
        """Fill a flat buffer of `nbytes` bytes with blocks. Several threads may read at once."""
        if not self.scales:
            _read(self.extents, buffer, files)
            return
        names = "global", "scales", "codes"
        sizes = dict(zip(names, self._block_fields, strict=True))
        blocks = np.frombuffer(buffer, [(name, f"V{size}") for name, size in sizes.items() if size])

        def stored(name: str, extents: Sequence[Extent]) -> NDArray[np.void]:
            data = np.empty(sum(extent.nbytes for extent in extents), np.uint8)
            _read(extents, data.data, files)
            return data.view(f"V{sizes[name]}")

        blocks["scales"] = stored("scales", self.scales)
        blocks["codes"] = stored("codes", self.extents)
        if self.global_scales:
            extents, rows = zip(*self.global_scales, strict=True)
            each_row = stored("global", extents).repeat(rows)
            blocks["global"] = each_row.repeat(len(blocks) // self.rows)

    @cached_property
    def _starts(self) -> list[list[int]]:
        """The bytes before each of `extents`, and of `scales`. There may be one for each expert."""
        return [[0, *accumulate(e.nbytes for e in each)] for each in (self.extents, self.scales)]

    @property
    def _block_fields(self) -> tuple[int, int, int]:
        """A block's bytes that come from `global_scales`, from `scales` and from `extents`."""
        size = self.encoding.block_bytes
        if not self.scales:
            return 0, 0, size
        own = self.encoding.block_weights * self.encoding.bits // 8
        shared = _GLOBAL_SCALE_BYTES if self.global_scales else 0
        return shared, size - own - shared, own


def stacked(tensors: Sequence[StoredTensor], shape: tuple[int, ...]) -> StoredTensor:
    """The rows of tensors of one encoding, end to end."""
    extents = tuple(extent for tensor in tensors for extent in tensor.extents)
    scales = tuple(extent for tensor in tensors for extent in tensor.scales)
    runs = tuple(run for tensor in tensors for run in tensor.global_scales)
    return replace(tensors[0], shape=shape, extents=extents, scales=scales, global_scales=runs)


def _span(
    extents: Sequence[Extent], starts: Sequence[int], begin: int, nbytes: int
) -> tuple[Extent, ...]:
    kept, end = [], begin + nbytes
    for i in range(bisect_right(starts, begin) - 1, len(extents)):
        if starts[i] >= end:
            break
        first, last = max(begin, starts[i]), min(end, starts[i + 1])
        if first < last:
            path, offset, _ = extents[i]
            kept.append(Extent(path, offset + first - starts[i], last - first))
    return tuple(kept)


def _read(extents: Sequence[Extent], buffer: memoryview, files: Files) -> None:
    for path, offset, nbytes in extents:
        with files.open(path) as file:
            file.seek(offset)
            if file.readinto(buffer[:nbytes]) != nbytes:
                raise ShoalError(f"{path} shrank while it was being read. Download it again.")
        buffer = buffer[nbytes:]
