"""Projects a plain step onto the cards that people own. These are estimates, not measurements."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shoal.bench.projection import exchange_s
from shoal.checkpoint.contents import Checkpoint

BUSES = {"x16": 24e9, "x8": 12e9}  # bytes a second over PCIe 4
_LINKS = {"x16": "quick", "x8": "slow"}  # between cards on that bus
_BANDWIDTH_SHARE = 0.9
_LAYER_S = 25e-6  # what an H100 spends on a layer beyond streaming its weights
# The share of a token's experts that is missed, against the share that is resident. Published
# rates for Laguna XS and for models of its shape lie around this line.
_RESIDENT, _MISSED = (0, 0.1, 0.23, 0.45, 0.68, 1), (1, 0.5, 0.28, 0.11, 0.03, 0)


class Card(NamedTuple):
    name: str
    gib: int
    bandwidth: float  # bytes a second
    bus: str


CARDS = (
    Card("RTX 4060", 8, 272e9, "x8"),
    Card("RTX 4070", 12, 504e9, "x16"),
    Card("RTX 3060", 12, 360e9, "x16"),
    Card("RTX 4080", 16, 717e9, "x16"),
    Card("RTX 3090", 24, 936e9, "x16"),
    Card("RTX 5090", 32, 1792e9, "x16"),
)


def cards_of(nbytes: int) -> list[Card]:
    """Those of the smallest size that has this much memory, or else the largest."""
    gib = next((card.gib for card in CARDS if card.gib * 2**30 >= nbytes), CARDS[-1].gib)
    return [card for card in CARDS if card.gib == gib]


def likely_miss_rate(resident_share: float) -> float:
    return float(np.interp(resident_share, _RESIDENT, _MISSED))


def tokens_a_second(checkpoint: Checkpoint, card: Card, bus: str, miss_rate: float) -> float:
    """Without drafts, at a short context. With several cards, `checkpoint` is one's shard."""
    spec = checkpoint.spec
    top_k = max((layer.experts.top_k for layer in spec.layers if layer.experts), default=0)
    read, others = weight_bytes(checkpoint, top_k, 0), weight_bytes(checkpoint, 0, 0)
    seconds = read / (_BANDWIDTH_SHARE * card.bandwidth) + _LAYER_S * len(spec.layers)
    seconds += miss_rate * (read - others) / BUSES[bus]
    if spec.ranks > 1:
        seconds += exchange_s(spec, None, 1, _LINKS[bus], fused=True)
    return 1 / seconds


def weight_bytes(checkpoint: Checkpoint, experts: float, drafter_bytes: int) -> float:
    """The weights that a round reads, if each expert layer uses `experts` routed experts.

    A drafter adds its own weights, and a second read of the head.
    """
    tensors = checkpoint.tensors
    head = tensors.get("output", tensors["token_embd"]).nbytes
    layers = sum(
        tensor.nbytes * (experts / tensor.shape[0] if name.endswith("_exps") else 1)
        for name, tensor in tensors.items()
        if name.startswith("blk.")
    )
    return layers + head + (drafter_bytes + head if drafter_bytes else 0)
