"""Projects a profile's rounds onto RTX 3090s. The results are estimates, not measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from shoal.bench.acceptance import tokens_a_round
from shoal.checkpoint.contents import Checkpoint
from shoal.checkpoint.spec import ModelSpec
from shoal.core import MAX_ROUND_ROWS

_BANDWIDTH = 0.9 * 936e9
# Bytes a second that kernels read from host RAM on the profiled card. A 3090's bus is half as fast,
# so its misses take this long again.
_PCIE_5 = 50e9
# For each kind of link: a collective's latency in seconds, and the bytes a second.
LINKS = {"quick": (20e-6, 12e9), "slow": (50e-6, 5e9)}
# The same links for a fused sum: one wait, and the bytes a second of a kernel on PCIe 4 x16 and x8.
FUSED_LINKS = {"quick": (10e-6, 17e9), "slow": (15e-6, 8e9)}
_CALL_S = 0.2e-3  # for rank 0's call of a round to reach the other ranks
_TURN_BYTES = 2**20  # of a share, that a mailbox holds at once

ASSUMPTIONS = (
    "A kernel takes its bytes over 90% of 936 GB/s, plus the time it took here beyond streaming "
    "them. Gaps and the host cost what they did here.",
    "A 3090 has 82 SMs, so a larger card flatters it unless the profile ran with --sms 80. "
    "A difference in clock speed is not counted.",
    "Pages read from RAM cross a bus of 25 GB/s in place of 50.",
    "Tokens a round are those published for Laguna's real weights, and were not measured here.",
)
_WITH_RANKS = (
    "Cards exchange over PCIe without peer access, and compute nothing meanwhile. A collective "
    "takes 20 us and its bytes at 12 GB/s on the quick link, and 50 us and 5 GB/s on the slow one. "
    "A fused sum takes 10 us a wait and 17 GB/s, or 15 us and 8 GB/s, and sends and receives by "
    "turns. The other ranks start each round 0.2 ms after rank 0."
)


def project(
    profiles: Sequence[dict[str, Any]], bandwidth: float, checkpoint: Checkpoint,
    drafter: ModelSpec | None,
) -> dict[str, Any]:  # fmt: skip
    """`bandwidth` is the profiled card's, in bytes a second. The models are one rank's shards."""
    rounds, ranks = [], checkpoint.spec.ranks
    links = list(product(LINKS, (False, True))) if ranks > 1 else [("", False)]
    for profile, (link, fused) in product(profiles, links):
        length, rows = profile["length"], profile["rows"]
        ms = round_ms(profile, bandwidth)
        if link:
            ms += 1e3 * exchange_s(checkpoint.spec, drafter, rows, link, fused)
        tokens = tokens_a_round(checkpoint.spec, rows) if rows > 1 else 1
        speeds = {f"{tokens:g}": 1e3 * tokens / ms}
        name = f"fused, {link}" if fused else link
        rounds.append({"length": length, "rows": rows, "link": name, "ms": ms, "tokens_s": speeds})
    cards = f"{ranks} RTX 3090s" if ranks > 1 else "one RTX 3090"
    assumptions = [*ASSUMPTIONS, _WITH_RANKS] if ranks > 1 else ASSUMPTIONS
    return {"cards": cards, "rounds": rounds, "assumptions": assumptions}


def exchanged(target: ModelSpec, drafter: ModelSpec | None, rows: int) -> tuple[int, int]:
    """The number of collectives in a round of `rows` rows, and the bytes that a rank receives."""
    passes = _passes(target, drafter, rows)
    sums, others = sum(2 * len(spec.layers) for spec in passes), target.ranks - 1
    logits = len(passes) * target.vocab // target.ranks  # in float32, where shares are bfloat16
    return sums + len(passes), rows * others * (2 * sums * target.hidden_size + 4 * logits)


def exchange_s(
    target: ModelSpec, drafter: ModelSpec | None, rows: int, link: str, fused: bool = False
) -> float:
    """What the link adds to a round. NCCL gathers the logits, even where the sums are fused."""
    (collectives, received), (latency, rate) = exchanged(target, drafter, rows), LINKS[link]
    sums = collectives - len(_passes(target, drafter, rows))
    saved = sum_s(target, rows, link, False) - sum_s(target, rows, link, fused)
    return _CALL_S + collectives * latency + received / rate - sums * saved


def _passes(target: ModelSpec, drafter: ModelSpec | None, rows: int) -> list[ModelSpec]:
    return [target, drafter] if drafter and rows > 1 else [target]


def sum_s(spec: ModelSpec, rows: int, link: str, fused: bool) -> float:
    """One sum of a round or of a prefill chunk, by the route that it would take."""
    ranks, values = spec.ranks, rows * spec.hidden_size
    one_step, two_steps = ranks - 1, 2 * (ranks - 1) / ranks  # shares that a rank receives
    if not fused:
        latency, rate = LINKS[link]
        if rows > MAX_ROUND_ROWS and ranks > 2:
            return 2 * latency + 2 * values * two_steps / rate
        return latency + 2 * values * one_step / rate
    wait, rate = FUSED_LINKS[link]
    turns, share_s = math.ceil(2 * values / _TURN_BYTES), 2 * values / rate
    return share_s + min(turns * wait + one_step * share_s, 2 * turns * wait + two_steps * share_s)


def round_ms(profile: dict[str, Any], bandwidth: float) -> float:
    seconds: float = max(profile["remainder_ms"], 0) / 1e3 + profile["missed_bytes"] / _PCIE_5
    for kernel in profile["kernels"]:
        beyond_streaming = max(kernel["us"] / 1e6 - kernel["bytes"] / bandwidth, 0)
        seconds += kernel["bytes"] / _BANDWIDTH + beyond_streaming
    return 1e3 * seconds
