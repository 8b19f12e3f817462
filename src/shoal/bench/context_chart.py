"""Draws reports of `shoal bench context`, each as a series."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def draw(reports: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    sizes = [each["rows"] for each in reports[0]["lengths"][0]["rounds"]]
    figure = Figure(figsize=(3.6 * (len(sizes) + 1), 4), layout="constrained")
    *steps, prefill = panels = figure.subplots(1, len(sizes) + 1)
    ticks = sorted({row["length"] for report in reports for row in report["lengths"]})
    for report in reports:
        rows = sorted(report["lengths"], key=lambda row: row["length"])
        lengths = [row["length"] for row in rows]
        # A line across lengths that only other series have would pass for a measurement.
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
