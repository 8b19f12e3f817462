"""Draws reports of `shoal bench load` and `shoal bench agent`, a row each."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

_BLUE, _GREY = "#1f6fb2", "#8a929b"

Reports = Sequence[dict[str, Any]]


def draw_load(reports: Reports, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4 * len(reports)), layout="constrained")
    panels = {"each_tokens_s": "Each request", "total_tokens_s": "All requests"}
    for report, row in zip(reports, figure.subplots(len(reports), 2, squeeze=False), strict=True):
        levels = report["long"]
        accepted = sum(level["drafted"]["tokens_a_round"] / len(levels) for level in levels)
        ways = (
            ("plain", "plain", _GREY, -0.2),
            ("drafted", f"replayed drafts, {accepted:.1f} tokens a round", _BLUE, 0.2),
        )
        for axes, (measure, title) in zip(row, panels.items(), strict=True):
            for way, label, colour, shift in ways:
                places = [i + shift for i in range(len(levels))]
                speeds = [level[way][measure] for level in levels]
                bars = axes.bar(places, speeds, 0.4, color=colour, label=label)
                axes.bar_label(bars, fmt="{:,.0f}")
            names = [f"{level['requests']} × {level['prompt_tokens']:,}" for level in levels]
            axes.set_xticks(range(len(levels)), names)
            axes.set(title=title, xlabel="requests × prompt tokens", ylabel="tokens a second")
            axes.margins(y=0.25)
        row[0].legend(frameon=False, loc="upper right", ncols=2)
    figure.savefig(path, dpi=150)


def draw_agent(reports: Reports, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4 * len(reports)), layout="constrained")
    rows = figure.subplots(len(reports), squeeze=False)
    for report, [axes] in zip(reports, rows, strict=True):
        turns = report["turns"]
        names = [f"{turn['prompt_tokens']:,}\n{turn['source']}" for turn in turns]
        colours = [_GREY if turn["source"] == "cold" else _BLUE for turn in turns]
        bars = axes.bar(names, [turn["first_token_s"] for turn in turns], color=colours, log=True)
        axes.bar_label(bars, fmt="{:.3g}")
        axes.set(xlabel="prompt tokens, and where they were", ylabel="seconds to the first token")
        axes.margins(y=0.1)
    figure.savefig(path, dpi=150)
