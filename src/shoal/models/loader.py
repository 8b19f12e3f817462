"""Moving a checkpoint's tensors to the device, a piece at a time."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.checkpoint.tensors import StoredTensor, stacked
from shoal.kv import pinned
from shoal.models.expert_cache import ExpertCache, ExpertCacheConfig
from shoal.progress import Progress
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import FLOAT_TYPES, Linear, Matrix, aligned, cdiv, interleave, quantise
from shoal.quant.tiles import TILE_ROWS

_PIECE_BYTES = 32 * 2**20
_READERS = min(8, os.cpu_count() or 1)


class _Piece(NamedTuple):
    """Some rows to read from disk, and the bands of a matrix that they fill."""

    matrix: Matrix
    first_band: int
    sources: Sequence[StoredTensor]  # one, or a gate and an up to interleave


class WeightLoader:
    """Allocates each tensor as a model asks for it by name. `read` then fills in the matrices.

    On the meta device nothing is read, and `nbytes` tells what the model would take.
    """

    def __init__(
        self, tensors: Mapping[str, StoredTensor], device: torch.device, *,
        widen: bool = False, shrink_to: Encoding | None = None, block_bytes: int = 0,
        in_ram: Sequence[str] = (), experts: ExpertCacheConfig | None = None,
        float16_sums: bool = False,
    ) -> None:  # fmt: skip
        """`widen` holds all but the experts as float32. `shrink_to` quantises float matrices.

        With `block_bytes`, matrices are cut from one allocation of that size, which spares them
        PyTorch's rounding up of each.
        Those named by `in_ram` stay in pinned memory instead, where kernels can read them.
        With `experts`, the routed experts go into an expert cache.
        With `float16_sums`, prefill sums its products with these matrices in float16.
        """
        self.device, self.nbytes, self._in_ram = device, 0, in_ram
        self._tensors, self._widen, self._shrink_to = tensors, widen, shrink_to
        self._float16_sums = float16_sums
        self._pieces: list[_Piece] = []
        self._block = torch.zeros(block_bytes, dtype=torch.uint8, device=device)
        self.expert_cache = experts and ExpertCache(experts, tensors, device)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def vector(self, name: str) -> Tensor:
        return self.vectors(name)[0]

    def vectors(self, *names: str) -> Tensor:
        """Vectors of one length as the float32 rows of a tensor."""
        stored = [self._tensors[name] for name in names]
        rows = torch.empty(len(stored), stored[0].shape[-1])
        self.nbytes += rows.nbytes
        for row, tensor in zip(rows, stored if self.device.type != "meta" else (), strict=False):
            band = Matrix.zeros(Encoding.F32, 1, len(row), 1, row.device)
            band.write(0, _padded(_read(tensor, pin=False), TILE_ROWS), tensor.encoding)
            row.copy_(band.floats[0])
        return rows.to(self.device)

    def matrix(self, *names: str, scale: float = 1.0) -> Matrix:
        """One matrix, or a gate and an up of one encoding with their rows interleaved."""
        matrix = self._allocate([self._tensors[name] for name in names], names[0])
        return replace(matrix, scale=scale)

    def linear(self, *names: str) -> Linear:
        """Matrices that read the same input, stacked so that one launch serves them."""
        matrices = []
        for _, group in groupby((self._tensors[n] for n in names), lambda t: t.encoding):
            run = list(group)
            shape = (sum(t.rows for t in run), run[0].shape[-1])
            matrices.append(self._allocate([stacked(run, shape)]))
        return matrices

    def same_encoding(self, first: str, second: str) -> bool:
        return self._tensors[first].encoding is self._tensors[second].encoding

    def read(self, stage: str, progress: Progress) -> None:
        done, total = 0, sum(source.nbytes for piece in self._pieces for source in piece.sources)
        for (matrix, first_band, sources), data in self._read_ahead():
            rows = [
                _padded(d.to(self.device, non_blocking=True), TILE_ROWS // len(data)) for d in data
            ]
            whole, encoding = rows[0] if len(rows) == 1 else interleave(*rows), sources[0].encoding
            if matrix.encoding.quantised and not encoding.quantised:
                whole = quantise(whole.view(FLOAT_TYPES[encoding]), matrix.encoding)
                encoding = matrix.encoding
            matrix.write(first_band, whole, encoding)
            done += sum(source.nbytes for source in sources)
            progress(stage, done, total)
        self._pieces.clear()

    def _allocate(self, sources: Sequence[StoredTensor], name: str = "") -> Matrix:
        first, encoding = sources[0], sources[0].encoding
        *_, rows, columns = first.shape
        experts, band_rows = first.rows // rows, TILE_ROWS // len(sources)
        if self._shrink_to and not encoding.quantised and columns % 32 == 0:
            encoding = self._shrink_to
        held_rows = rows if len(sources) == 1 else cdiv(rows, band_rows) * TILE_ROWS
        if self._widen and experts == 1 and encoding is not self._shrink_to:
            matrix = Matrix.widened(held_rows, columns, self.device)
        else:
            matrix = Matrix.zeros(encoding, held_rows, columns, experts, torch.device("meta"))
            if experts > 1 and (cache := self.expert_cache):
                offload = cache.offload(name, matrix)
                matrix = replace(matrix.with_room_for(offload.slots), offload=offload)
            bands = self._place(matrix.bands, name in self._in_ram)
            matrix = replace(matrix, bands=bands, float16_sums=self._float16_sums)
        self.nbytes += aligned(matrix.bands.nbytes)

        step = max(1, _PIECE_BYTES // (TILE_ROWS * first.row_bytes)) * band_rows
        run = rows if rows % band_rows else first.rows  # each expert must start a new band
        for i, run_start in enumerate(range(0, first.rows, run)):
            for row in range(0, run, step):
                selected = [s.select(run_start + row, min(step, run - row)) for s in sources]
                self._pieces.append(
                    _Piece(matrix, i * matrix.bands_each + row // band_rows, selected)
                )
        return matrix

    def _place(self, like: Tensor, in_ram: bool) -> Tensor:
        if in_ram:
            return pinned.zeros_like(like, self.device)
        if not len(self._block):
            # Not `zeros_like`, whose first call on a meta tensor spends 0.4 s on imports.
            return torch.zeros(like.shape, dtype=like.dtype, device=self.device)
        taken = self._block[: like.nbytes]
        self._block = self._block[aligned(like.nbytes) :]
        return taken.view(like.dtype).view(like.shape)

    def _read_ahead(self) -> Iterator[tuple[_Piece, list[Tensor]]]:
        def read(piece: _Piece) -> tuple[_Piece, list[Tensor]]:
            gpu = self.device.type == "cuda"
            # A new thread starts on GPU 0, where pinning would create a context that is not ours.
            with torch.cuda.device(self.device if gpu else -1):
                return piece, [_read(s, pin=gpu) for s in piece.sources]

        pending: deque[Future[tuple[_Piece, list[Tensor]]]] = deque()
        with ThreadPoolExecutor(_READERS) as pool:
            for piece in self._pieces:
                pending.append(pool.submit(read, piece))
                if len(pending) > _READERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


def _read(stored: StoredTensor, *, pin: bool) -> Tensor:
    data = torch.empty(stored.nbytes, dtype=torch.uint8, pin_memory=pin)
    stored.read_into(data.numpy().data)
    return data.view(stored.rows, -1)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    missing = -len(rows) % multiple
    return torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows
