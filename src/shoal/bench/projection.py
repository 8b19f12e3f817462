"""Projects a profile's rounds onto RTX 3090s. The results are estimates, not measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from shoal.checkpoint.contents import Checkpoint
from shoal.checkpoint.spec import ModelSpec

_BANDWIDTH = 0.9 * 936e9
# Bytes a second that kernels read from host RAM on the profiled card. A 3090's bus is half as fast,
# so its misses take this long again.
_PCIE_5 = 50e9
TOKENS_A_ROUND = (2.5, 3.5, 4.5)
# For each kind of link: a collective's latency in seconds, and the bytes a second.
LINKS = {"quick": (20e-6, 12e9), "slow": (50e-6, 5e9)}

ASSUMPTIONS = (
    "A kernel takes its bytes over 90% of 936 GB/s, plus the time it took here beyond streaming "
    "them. Gaps and the host cost what they did here. A 3090's fewer cores may take longer.",
    "Pages read from RAM cross a bus of 25 GB/s in place of 50.",
    "Tokens a round are assumed, not measured.",
)
_WITH_RANKS = (
    "Cards exchange over PCIe without peer access, and compute nothing meanwhile. A collective "
    "takes 20 us and its bytes at 12 GB/s on the quick link, and 50 us and 5 GB/s on the slow one."
)


def project(
    profiles: Sequence[dict[str, Any]], bandwidth: float, checkpoint: Checkpoint,
    drafter: ModelSpec | None,
) -> dict[str, Any]:  # fmt: skip
    """`bandwidth` is the profiled card's, in bytes a second. The models are one rank's shards."""
    rounds, ranks = [], checkpoint.spec.ranks
    links = LINKS if ranks > 1 else {"": (0, math.inf)}
    for profile, (link, (latency, rate)) in product(profiles, links.items()):
        length, rows = profile["length"], profile["rows"]
        collectives, received = exchanged(checkpoint.spec, drafter, rows)
        ms = round_ms(profile, bandwidth) + 1e3 * (collectives * latency + received / rate)
        assumed = TOKENS_A_ROUND if rows > 1 else (1,)
        speeds = {f"{tokens:g}": 1e3 * tokens / ms for tokens in assumed}
        rounds.append({"length": length, "rows": rows, "link": link, "ms": ms, "tokens_s": speeds})
    cards = f"{ranks} RTX 3090s" if ranks > 1 else "one RTX 3090"
    assumptions = [*ASSUMPTIONS, _WITH_RANKS] if ranks > 1 else ASSUMPTIONS
    return {"cards": cards, "rounds": rounds, "assumptions": assumptions}


def exchanged(target: ModelSpec, drafter: ModelSpec | None, rows: int) -> tuple[int, int]:
    """The number of collectives in a round of `rows` rows, and the bytes that a rank receives."""
    passes = [target, drafter] if drafter and rows > 1 else [target]
    sums, others = sum(2 * len(spec.layers) for spec in passes), target.ranks - 1
    floats = sums * target.hidden_size + len(passes) * target.vocab // target.ranks
    return sums + len(passes), 4 * rows * others * floats


def round_ms(profile: dict[str, Any], bandwidth: float) -> float:
    seconds: float = max(profile["remainder_ms"], 0) / 1e3 + profile["missed_bytes"] / _PCIE_5
    for kernel in profile["kernels"]:
        beyond_streaming = max(kernel["us"] / 1e6 - kernel["bytes"] / bandwidth, 0)
        seconds += kernel["bytes"] / _BANDWIDTH + beyond_streaming
    return 1e3 * seconds
