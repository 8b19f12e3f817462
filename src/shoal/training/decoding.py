"""A checkpoint's tensors as plain PyTorch ones, decoded on the device that holds them."""

from __future__ import annotations

import torch
from torch import Tensor

from shoal.checkpoint.tensors import PACKED_ENCODINGS, Encoding, StoredTensor

_FLOATS = {Encoding.F32: torch.float32, Encoding.F16: torch.float16, Encoding.BF16: torch.bfloat16}


class Encoded:
    """A tensor in its file's own bytes."""

    def __init__(self, stored: StoredTensor, device: torch.device) -> None:
        data = torch.empty(stored.nbytes, dtype=torch.uint8)
        stored.read_into(data.numpy().data)
        self._data, self._encoding, self._shape = data.to(device), stored.encoding, stored.shape

    def decode(self, dtype: torch.dtype) -> Tensor:
        if self._encoding.quantised:
            values = _dequantise(self._data.view(-1, self._encoding.block_bytes), self._encoding)
        else:
            values = self._data.view(_FLOATS[self._encoding])
        return values.to(dtype).reshape(self._shape)


def _dequantise(blocks: Tensor, encoding: Encoding) -> Tensor:
    """Blocks [n, bytes] -> float32 weights, in order."""
    if encoding in PACKED_ENCODINGS:
        levels = _fields(blocks[:, 2:], 1, encoding.bits) - 2.0 ** (encoding.bits - 1)
        return blocks[:, :2].view(torch.bfloat16).float() * levels
    if encoding is Encoding.Q8_0:
        return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)
    if encoding is Encoding.Q4_0:
        return _half(blocks, 0) * (_fields(blocks[:, 2:], 16, 4) - 8.0)
    if encoding is Encoding.Q6_K:
        levels = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
        scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
        return scales[..., None] * (levels.view(-1, 16, 16) - 32.0)
    # Q4_K and Q5_K pack eight scales and eight minima of six bits each into twelve bytes.
    a, b, c = blocks[:, 4:16].chunk(3, 1)
    scales = _half(blocks, 0) * torch.cat([a & 63, c & 15 | a >> 6 << 4], 1)
    minima = _half(blocks, 2) * torch.cat([b & 63, c >> 4 | b >> 6 << 4], 1)
    levels = _fields(blocks[:, -128:], 32, 4)
    if encoding is Encoding.Q5_K:
        levels |= _fields(blocks[:, 16:48], 32, 1) << 4
    return scales[..., None] * levels.view(-1, 8, 32) - minima[..., None]


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """For each run of bytes: the lowest bits of every byte, then the next lowest, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return torch.flatten(data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1, 1)
