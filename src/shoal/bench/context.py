"""`shoal bench context`: the times of prefill and of rounds at each length of context."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.bench.acceptance import RealisticReplay
from shoal.bench.ahead import launching_ahead
from shoal.bench.reports import percent, show_table
from shoal.bench.timing import (
    SAMPLED,
    TimedRun,
    forget_prefixes,
    random_prompt,
    read_prompt,
    timed_run,
)
from shoal.core import PAGE_TOKENS, NoDrafts, Proposer, Request, Update
from shoal.engine.engine import Engine
from shoal.errors import ShoalError
from shoal.progress import Progress, silent

ROUND_ROWS = (8, 16)
_NO_ROOM = "Each prompt is read once and then reused, which needs RAM. Raise --cache-ram."

_PEAK_SOURCES = {
    "process": "NVML's figure for this process",
    "device": "NVML's figure for the whole device less that before the start, as it lists no pid",
}


def measure_length(
    engine: Engine, length: int, reply_tokens: int = 256, progress: Progress = silent
) -> dict[str, Any]:
    """Time one uncached prefill, a plain reply, and the same reply in rounds of each size.

    The engine must be idle, and its cached prefixes are dropped. The prompt depends only on the
    length and the vocabulary, so digests can be compared between runs.
    """
    if not engine.runner.storage.host_blocks:
        raise ShoalError(_NO_ROOM)
    forget_prefixes(engine)  # or the timed prefill would include evicting them
    prompt = random_prompt(engine, length, seed=length)
    prefill_s = read_prompt(engine, prompt, progress)
    plain, figures = _decode(engine, prompt, reply_tokens, NoDrafts())
    rounds, gpu = [figures], engine.runner.device.type == "cuda"
    same = True
    for rows in ROUND_ROWS:
        replay = RealisticReplay(prompt + plain.tokens, rows - 1, engine.runner.target.spec)
        drafted, figures = _decode(engine, prompt, reply_tokens, replay)
        same &= drafted.tokens == plain.tokens and (drafted.logprobs == plain.logprobs or not gpu)
        rounds.append(figures)
    return {"length": length, "prefill_s": prefill_s, "rounds": rounds, "same_with_drafts": same}


def _decode(
    engine: Engine, prompt: list[int], tokens: int, proposer: Proposer
) -> tuple[TimedRun, dict[str, Any]]:
    request = Request(prompt, replace(SAMPLED, max_tokens=tokens, logprobs=0), proposer=proposer)
    before: list[int] = []

    def on_update(update: Update) -> None:
        if request.stats.cached_tokens < len(prompt) - 2 * PAGE_TOKENS:
            raise ShoalError(f"The prompt of {len(prompt):,} tokens was not kept. {_NO_ROOM}")
        if update.tokens and not before:
            before.extend(engine.traffic())

    with launching_ahead(engine, request):
        run, rows = timed_run(engine, request, on_update), 1 + proposer.wanted
    reads, misses, fetched = (b - a for a, b in zip(before, engine.traffic(), strict=True))
    times = [ms for n, ms in run.rounds if n == rows]
    return run, {
        "rows": rows,
        "ms": statistics.median(times),
        "timed": len(times),
        "reads": reads,
        "misses": misses,
        "fetched": fetched,
        "miss_rate": misses / reads if reads else None,
        "digest": digest(run.tokens),
        "logprob_digest": digest([entry.logprob for entry in run.logprobs]),
    }


def digest(values: Sequence[float]) -> str:
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:12]


def show(report: dict[str, Any]) -> None:
    rows, last = report["lengths"], report["lengths"][-1]
    sizes = [f"{each['rows']} rows, ms" for each in last["rounds"][1:]]
    show_table(
        ["tokens", "prefill, s", "plain, ms", *sizes, "% missed", "digest", "with drafts"],
        (
            [
                f"{row['length']:,}",
                f"{row['prefill_s']:.2f}",
                *(f"{each['ms']:.2f}" for each in row["rounds"]),
                " / ".join(percent(each["miss_rate"]) for each in row["rounds"]),
                row["rounds"][0]["digest"],
                "identical" if row["same_with_drafts"] else "DIFFERENT",
            ]
            for row in rows
        ),
    )
    planned = f"{report['plan_bytes'] / 2**30:.2f} GiB planned"
    if last["peak_bytes"]:
        print(
            f"Peak memory {last['peak_bytes'] / 2**30:.2f} GiB, {planned} "
            f"({last['peak_bytes'] / report['plan_bytes'] - 1:+.1%}): "
            f"{_PEAK_SOURCES[last['peak_source']]}."
        )
    else:
        print(f"Memory: {planned}, and no figure from NVML.")
    if not report["drafter"]:
        print("There is no drafter, so the rounds only verify.")
    if report["synthetic"]:
        print("The weights are random: times are true, and misses are at their worst.")


def draw(reports: Sequence[dict[str, Any]], path: Path) -> None:
    """Draw each report as a series."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    sizes = [each["rows"] for each in reports[0]["lengths"][0]["rounds"]]
    figure = Figure(figsize=(3.6 * (len(sizes) + 1), 4), layout="constrained")
    *steps, prefill = panels = figure.subplots(1, len(sizes) + 1)
    ticks = sorted({row["length"] for report in reports for row in report["lengths"]})
    for report in reports:
        rows = sorted(report["lengths"], key=lambda row: row["length"])
        lengths = [row["length"] for row in rows]
        # Draw no line across lengths that this series skipped, since it would look measured.
        skips = ticks.index(lengths[-1]) - ticks.index(lengths[0]) >= len(lengths)
        style = "o" if skips else "o-"
        for index, panel in enumerate(steps):
            panel.plot(lengths, [row["rounds"][index]["ms"] for row in rows], style)
        prefill.plot(lengths, [row["prefill_s"] for row in rows], style, label=report["label"])

    for panel, size in zip(steps, sizes, strict=True):
        panel.set(title="Plain step" if size == 1 else f"Round of {size} rows", ylabel="ms")
    prefill.set(title="Cold prefill", ylabel="seconds")
    for panel in panels:
        panel.set(xscale="log", xlabel="tokens of context")
        panel.set_ylim(0, 1.1 * panel.dataLim.ymax)
        panel.set_xticks(ticks, [f"{tick / 1024:.3g}K" for tick in ticks], fontsize=8)
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=min(len(reports), 4), frameon=False)
    figure.savefig(path, dpi=150)
