"""`shoal bench experts`: speed against the card's memory, with experts in RAM."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch

from shoal.bench import cards
from shoal.bench.context import digest
from shoal.bench.reports import Report, percent, show_table
from shoal.bench.timing import (
    PREFILL_TOKENS,
    SAMPLED,
    SHORT_CONTEXT,
    forget_prefixes,
    random_prompt,
    read_prompt,
    timed_run,
)
from shoal.checkpoint.contents import Checkpoint
from shoal.core import NoDrafts, Proposer, Request, Stats
from shoal.engine.engine import Engine
from shoal.progress import Progress, silent
from shoal.speculation.replay import ReplayProposer

ROUND_ROWS = (4, 8)
_TYPICAL_MISSES = 0.08, 0.12  # steps that fetch about a tenth are also timed apart
_COPY_BYTES = 256 * 2**20
_TURN_TOKENS = 256


def measure(engine: Engine, checkpoint: Checkpoint, card_bytes: int, tokens: int) -> Report:
    """Each reply is `2 * tokens` long, and its first half only fills the cache."""
    prompt = random_prompt(engine, min(SHORT_CONTEXT, engine.context // 2), seed=0)
    reply, plain = _decode(engine, prompt, tokens, NoDrafts())
    rounds = [plain]
    for rows in ROUND_ROWS:
        replay = ReplayProposer(prompt + reply, rows - 1, engine.vocab)
        rounds.append(_decode(engine, prompt, tokens, replay)[1])
    cache, prefill_s = engine.runner.expert_cache, {}
    for length in (_TURN_TOKENS, PREFILL_TOKENS):
        if length < engine.context:
            prompts = (random_prompt(engine, length, seed) for seed in (1, 2, 3))
            prefill_s[length] = statistics.median(read_prompt(engine, p, silent) for p in prompts)
    return {
        "card_bytes": card_bytes,
        "context": engine.context,
        "resident_share": engine.plan.resident_share,
        "ram_bytes": engine.plan.pinned_bytes,
        "plan_bytes": engine.plan.nbytes,
        "fetch_bytes_per_s": cache.bus_bytes_per_s if cache else None,
        "rounds": rounds,
        "prefill_s": prefill_s,
        "projected": {
            f"{card.name}, {bus}": cards.tokens_a_second(checkpoint, card, bus, plain["fetch_rate"])
            for card in cards.cards_of(card_bytes)
            for bus in cards.BUSES
        },
    }


def fill_context(engine: Engine, progress: Progress) -> float:
    """The seconds to read a prompt that takes the whole context, and to write a little after it."""
    forget_prefixes(engine)
    params = replace(SAMPLED, max_tokens=32)
    request = Request(random_prompt(engine, engine.context - 32, 0), params, reuse=False)
    stats, total = request.stats, len(request.prompt)
    timed_run(engine, request, lambda _: progress("Filling", stats.prefilled_tokens, total))
    return stats.first_token_s


def copy_rate() -> float:
    """The bytes a second at which the copy engine brings pinned RAM to the card."""
    source = torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    target, rates = source.cuda(), []
    for _ in range(5):
        began = time.perf_counter()
        target.copy_(source)
        rates.append(_COPY_BYTES / (time.perf_counter() - began))
    return max(rates)


def _decode(
    engine: Engine, prompt: list[int], tokens: int, proposer: Proposer
) -> tuple[list[int], Report]:
    params = replace(SAMPLED, max_tokens=2 * tokens, logprobs=0)
    request = Request(prompt, params, proposer=proposer, reuse=False)
    marks: list[tuple[float, Stats]] = []
    run = timed_run(
        engine, request, lambda _: marks.append((time.perf_counter(), replace(request.stats)))
    )
    marks = [mark for mark in marks[:-1] if mark[1].completion_tokens >= len(run.tokens) // 2]
    (began, first), (ended, last), count = marks[0], marks[-1], len(marks) - 1
    (low, high), cache = _TYPICAL_MISSES, engine.runner.expert_cache

    def fetched(before: Stats, after: Stats) -> float:
        """As a share of the experts used. It counts those prefetched, rightly or wrongly."""
        nbytes = after.expert_fetched_bytes - before.expert_fetched_bytes
        return nbytes / cache.mean_expert_bytes / _uses(before, after) if cache else 0

    typical = [b[0] - a[0] for a, b in pairwise(marks) if low <= fetched(a[1], b[1]) <= high]
    return run.tokens, {
        "rows": 1 + proposer.wanted,
        "ms": 1e3 * (ended - began) / count,
        "miss_rate": (last.expert_misses - first.expert_misses) / _uses(first, last),
        "fetch_rate": fetched(first, last),
        "fetched_bytes": (last.expert_fetched_bytes - first.expert_fetched_bytes) / count,
        "tenth_missed_ms": 1e3 * statistics.median(typical) if typical else None,
        "tenth_missed_rounds": len(typical),
        "digest": digest(run.tokens),
        "logprob_digest": digest([entry.logprob for entry in run.logprobs]),
    }


def _uses(before: Stats, after: Stats) -> int:
    uses = after.expert_hits + after.expert_misses - before.expert_hits - before.expert_misses
    return max(uses, 1)


def digests(report: Report, gpu: bool) -> set[tuple[str, ...]]:
    """One, unless the cache or drafts changed a reply. A CPU's last bits vary with the rows."""
    keys = ("digest", "logprob_digest")[: 1 + gpu]
    rounds = (each for size in report["sizes"] for each in size["rounds"])
    return {tuple(each[key] for key in keys) for each in rounds}


def show(report: Report) -> None:
    def gib(nbytes: int | None) -> str:
        return f"{nbytes / 2**30:.2f}" if nbytes else "-"

    def cells(size: Report) -> list[str]:
        rounds = size["rounds"]
        tenth, rate = rounds[0]["tenth_missed_ms"], size["fetch_bytes_per_s"]
        return [
            gib(size["card_bytes"]), f"{size['context']:,}", percent(size["resident_share"]),
            gib(size["ram_bytes"]), gib(size["peak_bytes"]),
            " / ".join(f"{each['ms']:.2f}" for each in rounds),
            " / ".join(percent(each["fetch_rate"]) for each in rounds),
            percent(rounds[0]["miss_rate"]),
            f"{tenth:.2f}" if tenth else "-",
            " / ".join(f"{seconds:.3f}" for seconds in size["prefill_s"].values()),
            f"{rate / 1e9:.1f}" if rate else "-", rounds[0]["digest"],
        ]  # fmt: skip

    rows = "/".join(map(str, (1, *ROUND_ROWS)))
    titles = [
        "GiB", "context", "% resident", "RAM, GiB", "peak, GiB", f"{rows} rows, ms",
        "% fetched", "% missed by a step", "at 10% fetched, ms",
        f"prefill of {_TURN_TOKENS}/{PREFILL_TOKENS:,}, s", "fetch, GB/s", "digest",
    ]  # fmt: skip
    show_table(titles, map(cells, report["sizes"]))
    if report["copy_bytes_per_s"]:
        print(f"The copy engine moves {report['copy_bytes_per_s'] / 1e9:.1f} GB/s.")
    print("Projected from the fetches above, in tokens a second without drafts:")
    for size in report["sizes"]:
        speeds = "; ".join(f"{name}: {speed:.0f}" for name, speed in size["projected"].items())
        print(f"  {gib(size['card_bytes'])} GiB  {speeds}")


def draw(reports: Sequence[Report], path: Path) -> None:
    """Draw each report as a series."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    decode, prefill = figure.subplots(1, 2)
    for report in reports:
        sizes = sorted(report["sizes"], key=lambda size: size["card_bytes"])
        gibs = [size["card_bytes"] / 2**30 for size in sizes]
        speeds = [1e3 / size["rounds"][0]["ms"] for size in sizes]
        decode.plot(gibs, speeds, "o-", label=report["label"])
        longest = [list(size["prefill_s"].items())[-1] for size in sizes]
        prefill.plot(gibs, [int(length) / seconds for length, seconds in longest], "o-")
    for panel, title in ((decode, "Decoding, without drafts"), (prefill, "Prefill")):
        panel.set(title=title, xlabel="--vram, GiB", ylabel="tokens a second")
        panel.set_ylim(0, 1.1 * panel.dataLim.ymax)
        panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(reports), frameon=False)
    figure.savefig(path, dpi=150)
