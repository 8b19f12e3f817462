"""The operations that the teacher and the student share."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal.checkpoint.spec import Rope

# cuDNN's attention builds a plan for every new length, which takes far longer than the attention.
_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def matmul_type(device: torch.device) -> torch.dtype:
    """Residual streams, norms and trained weights are float32 everywhere."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain, eps).to(matmul_type(x.device))


class Turns(NamedTuple):
    cos: Tensor  # [..., 1, rotated channels]
    sin: Tensor  # with the sign that each channel gives its partner
    interleaved: bool

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate heads [..., heads, head_dim]."""
        rotated = self.cos.shape[-1]
        if rotated < x.shape[-1]:
            return torch.cat([self(x[..., :rotated]), x[..., rotated:]], -1)
        pairs, axis = ((-1, 2), -1) if self.interleaved else ((2, -1), -2)
        partners = x.unflatten(-1, pairs).flip(axis).flatten(-2)
        return torch.addcmul(x * self.cos, partners, self.sin)


class Rotary:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope, self._frequencies = rope, torch.tensor(rope.frequencies, device=device)

    def at(self, positions: Tensor) -> Turns:
        angles, axis = positions[..., None, None] * self._frequencies, self._rope.interleaved - 2
        cos, sin = (
            (part * self._rope.scale).to(matmul_type(angles.device))
            for part in (angles.cos(), angles.sin())
        )
        cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)
        return Turns(cos.flatten(-2), sin.flatten(-2), self._rope.interleaved)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """All are [sequences, rows, heads, head_dim]. Without a mask, a row sees no later key."""
    group, lone = q.shape[2] // k.shape[2], q.shape[1] == 1 and visible is None
    if lone:  # it sees every key, so a group's heads can stand as rows of their KV head
        queries = q[:, 0].unflatten(1, (-1, group))
    else:
        queries = q.transpose(1, 2)
        k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    with sdpa_kernel(_BACK_ENDS):
        attended = functional.scaled_dot_product_attention(
            queries, k.transpose(1, 2), v.transpose(1, 2), visible,
            is_causal=visible is None and not lone,
        )  # fmt: skip
    return attended.reshape(q.shape) if lone else attended.transpose(1, 2)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
    return functional.linear(hidden, down)
