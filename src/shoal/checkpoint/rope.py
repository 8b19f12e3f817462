"""Rope frequencies, in float32 and in transformers' order of operations.

An angle is a frequency times a position of up to a million, so the last bit of a frequency shows.
"""

import math

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.spec import Rope

Floats = NDArray[np.float32]


def plain_rope(channels: int, theta: float, divisor: float | Floats = 1.0) -> Rope:
    """`divisor` is the factor of linear scaling, or GGUF's `rope_freqs`, one for each pair."""
    return Rope(tuple((1 / powers(channels, theta) / divisor).tolist()))


def yarn_rope(
    channels: int,
    theta: float,
    *,
    factor: float,
    original_context: int,
    beta_fast: float,
    beta_slow: float,
    truncate: bool = True,
) -> Rope:
    def pair_that_turns(times: float) -> float:
        return channels * math.log(original_context / (times * 2 * math.pi)) / (2 * math.log(theta))

    low, high = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, channels - 1)
    pairs = np.arange(channels // 2, dtype=np.float32)
    kept = 1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    periods = powers(channels, theta)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return Rope(tuple(frequencies.tolist()), yarn_scale(factor))


def yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0


def llama3_rope(
    channels: int, theta: float, *, factor: float, original_context: int, low: float, high: float
) -> Rope:
    """Slows pairs that turn under `low` times in the original context; blends up to `high`."""
    plain = 1 / powers(channels, theta)
    wavelengths = 1 / plain * (2 * math.pi)
    kept = (1 / wavelengths * original_context - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    frequencies = np.where(wavelengths > original_context / low, plain / factor, blended)
    frequencies = np.where(wavelengths < original_context / high, plain, frequencies)
    return Rope(tuple(frequencies.tolist()))


def powers(channels: int, theta: float) -> Floats:
    """theta ** (2j / channels), rounded from float64 so that every CPU gives the same bits."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / channels
    base = float(np.float32(theta))
    return np.array([base**exponent for exponent in exponents.tolist()], dtype=np.float32)
