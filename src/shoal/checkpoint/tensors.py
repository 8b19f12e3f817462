"""Typed tensors that stay on disk until they are read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.files import ON_DISK, Files
from shoal.errors import ShoalError


class Encoding(Enum):
    """How weights are stored: GGUF's type number, weights in a block, and bytes in a block."""

    F32 = (0, 1, 4)
    F16 = (1, 1, 2)
    BF16 = (30, 1, 2)
    Q4_0 = (2, 32, 18)
    Q8_0 = (8, 32, 34)
    Q4_K = (12, 256, 144)
    Q5_K = (13, 256, 176)
    Q6_K = (14, 256, 210)

    def __init__(self, number: int, block_weights: int, block_bytes: int) -> None:
        self.number, self.block_weights, self.block_bytes = number, block_weights, block_bytes

    @property
    def quantised(self) -> bool:
        return self.block_weights > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    nbytes: int


@dataclass(frozen=True)
class StoredTensor:
    """Row-major weights whose bytes are its extents, end to end. The input axis comes last."""

    shape: tuple[int, ...]
    encoding: Encoding
    extents: tuple[Extent, ...]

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
        skip, wanted = first_row * self.row_bytes, rows * self.row_bytes
        extents = []
        for path, offset, nbytes in self.extents:
            taken = min(nbytes - skip, wanted)
            if taken > 0:
                extents.append(Extent(path, offset + skip, taken))
                wanted -= taken
            skip = max(skip - nbytes, 0)
        return StoredTensor((rows, self.shape[-1]), self.encoding, tuple(extents))

    def read_into(self, buffer: memoryview, files: Files = ON_DISK) -> None:
        """Fill a flat buffer of `nbytes` bytes. Several threads may read at once."""
        for path, offset, nbytes in self.extents:
            with files.open(path) as file:
                file.seek(offset)
                if file.readinto(buffer[:nbytes]) != nbytes:
                    raise ShoalError(f"{path} shrank while it was being read. Download it again.")
            buffer = buffer[nbytes:]
