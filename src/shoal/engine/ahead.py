"""Launching a round ahead: before the host has read the one in flight.

The host says only which sequences go on, and by what rule their drafts are chosen. The device
takes their newest tokens, their positions and the drafter's blocks from the round before.

The two rounds together give a sequence no more rows than one round may have. So rings, hot pages
and snapshots need no more spare room than for rejected drafts, and a page that the first round
fills can be quantised behind the second. If the first ends a reply, the second's rows for it are
dropped as those of a cancelled request are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

import torch

from shoal.core import MAX_ROUND_ROWS
from shoal.kernels.sampling.state import NextSpans
from shoal.kv.pinned import shared_words
from shoal.speculation.acceptance import MIN_SURVIVAL
from shoal.speculation.blocks import DraftRule


class NextSpan(NamedTuple):
    """One sequence's part in a round that is launched ahead."""

    source: int  # the number of its span in the round in flight
    rule: DraftRule


def limited(rule: DraftRule, block: int, sequences: int) -> DraftRule:
    """The rule for a block of this many rows, in a round of so many sequences."""
    most = min(rule.most, block - 1, MAX_ROUND_ROWS // sequences - 1)
    return rule._replace(most=most) if most > 0 else DraftRule()


def rows_for(spans: Sequence[NextSpan]) -> int:
    """Enough for the drafts that the rules will choose, to one standard deviation."""
    mean = sum(min(rule.mean, rule.most) if rule.chances else rule.most for _, rule in spans)
    deviation = math.sqrt(sum(rule.variance for _, rule in spans))
    return len(spans) + min(round(mean + deviation), sum(rule.most for _, rule in spans))


class NextSpansBuffers:
    """Two `NextSpans` in memory that both sides see, since the device may be reading one."""

    def __init__(self, slots: int, device: torch.device) -> None:
        size, buffers = NextSpans.words(max(1 << (slots - 1).bit_length(), 2)), []
        for _ in range(2):
            on_device = on_host = torch.zeros(size, dtype=torch.int32)
            if device.type == "cuda":
                on_device, array = shared_words(size, device)
                on_host = torch.from_numpy(array)
            parts = [part.numpy() for part in NextSpans.over(on_host)]
            buffers.append((NextSpans.over(on_device), parts))
        self._buffers = cycle(buffers)

    def write(self, spans: Sequence[NextSpan]) -> tuple[NextSpans, Callable[[], list[int]]]:
        """Gives the device's view, and a function that reads the lengths once it has set them."""
        device, (sources, most, lengths, hopeless, floors, chances, seconds) = next(self._buffers)
        sources[:], most[:], chances[:], seconds[:] = -1, 0, 1, 1  # so more drafts always pay
        hopeless[:] = MIN_SURVIVAL
        for i, (source, rule) in enumerate(spans):
            sources[i], most[i] = source, rule.most
            if rule.chances:
                floors[i, 1:], chances[i] = rule.edges, rule.chances
                seconds[i, : 1 + rule.most] = rule.seconds[: 1 + rule.most]
        return device, lengths[: len(spans)].tolist
