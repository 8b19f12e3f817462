"""Keeps the sampling kernels' state in step with the requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from shoal.config import SamplingParams
from shoal.kernels.sampling.state import Integers, Reals, SamplerState
from shoal.token_ids import token_array

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MIN_TEMPERATURE = 1e-5  # below it, dividing could overflow, and greedy is what was meant


class Sampler:
    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.state = SamplerState.greedy(slots + 1, vocab, device)
        self.greedy_slot = slots  # an extra slot that stays greedy, for the drafter's rows
        self._masks = np.zeros(self.state.masks.shape, np.int32)  # a copy of the device's

    def assign(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], masked: bool
    ) -> None:
        """Set a slot up for a new request. `params` must have been `resolved`."""
        state, vocab = self.state, self.state.counts.shape[1]
        reals = Reals(*(getattr(params, name) for name in Reals._fields))
        if reals.temperature < _MIN_TEMPERATURE:
            reals = reals._replace(temperature=0.0)
        top_k, seed = params.top_k or 0, ((params.seed or 0) + 2**63) % 2**64 - 2**63
        state.counts[slot].zero_()
        state.bias[slot].zero_()
        if reals.repetition_penalty != 1:
            counts = np.zeros(vocab, np.int32)
            counts[token_array(prompt)] = 1
            state.counts[slot] = torch.from_numpy(counts)
        if params.logit_bias:
            bias = np.zeros(vocab, np.float32)
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
            state.bias[slot] = torch.from_numpy(bias)
        state.reals[slot] = torch.tensor(reals)
        state.integers[slot] = torch.tensor(
            Integers(top_k if 0 < top_k < vocab else 0, seed, masked)
        )

    def recount(self, slot: int, reply: Sequence[int]) -> None:
        """Set a slot's counts of its reply's tokens, after rounds whose tokens were dropped."""
        counts = self.state.counts[slot]
        times = np.bincount(token_array(reply), minlength=len(counts)).astype(np.int32)
        counts.bitwise_and_(1).add_(torch.from_numpy(times).to(counts.device), alpha=2)

    def open_masks(self, rows: int) -> NDArray[np.int32]:
        """Masks that allow every token."""
        return np.full((rows, self.state.masks.shape[1]), -1, np.int32)

    def has_masks(self, first_row: int, masks: NDArray[np.int32]) -> bool:
        """Whether the device has these masks at these rows already."""
        return np.array_equal(self._masks[first_row : first_row + len(masks)], masks)

    def write_masks(self, first_row: int, masks: NDArray[np.int32]) -> None:
        rows = slice(first_row, first_row + len(masks))
        self._masks[rows], self.state.masks[rows] = masks, torch.from_numpy(masks)
