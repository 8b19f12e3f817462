"""Draws shoal against other engines, at a short context and at the longest one measured."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.errors import ShoalError

_SHORT = "short"
_PANELS = {"step_ms": "Plain step", "round_ms": "Round of 16 rows", "prefill_s": "Prefill"}
_OURS, _THEIRS = "#1f6fb5", "#a3a9b0"


class Result(NamedTuple):
    """One engine at one length."""

    engine: str
    length: int | str  # tokens, or "short"
    step_ms: float | None = None
    round_ms: float | None = None
    prefill_s: float | None = None
    note: str = ""
    drafts: bool = True  # whether its round does


def read_earlier(path: Path) -> list[Result]:
    try:
        results = [Result(**fields) for fields in json.loads(path.read_bytes())]
        times = [getattr(result, name) for result in results for name in _PANELS]
        if all(time is None or 0 < time < math.inf for time in times):
            return results
    except (TypeError, ValueError):
        pass
    raise ShoalError(
        f"{path} is not a list of results. Give each an engine, a length (tokens, or {_SHORT}), "
        f"and any of {', '.join(_PANELS)} above 0."
    )


def draw(
    speed: dict[str, Any], context: dict[str, Any], earlier: Sequence[Result], path: Path
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    measured = list(_measured(speed, context))
    rerun = {(result.engine, result.length) for result in measured}
    results = measured + [each for each in earlier if (each.engine, each.length) not in rerun]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    lengths = dict.fromkeys(result.length for result in measured)
    for length, panels in zip(lengths, figure.subplots(2, len(_PANELS), sharey="row"), strict=True):
        row = sorted(
            (result for result in results if result.length == length),
            key=lambda result: (result.engine != "shoal", result.engine),
        )
        for (name, title), panel in zip(_PANELS.items(), panels, strict=True):
            _draw_bars(panel, name, row, measured)
            tokens = "4K" if length == _SHORT else f"{int(length) / 1024:.3g}K"
            where = "short context" if length == _SHORT and name != "prefill_s" else tokens
            panel.set_title(f"{title}, {where}", loc="left", fontsize=10, fontweight="bold")
    if len(results) > len(measured):
        hatched = Patch(facecolor="white", edgecolor=_THEIRS, hatch="////")
        figure.legend([hatched], ["from an earlier run"], loc="outside lower right", frameon=False)
    weights = "synthetic weights" if speed["synthetic"] else context["model"]
    figure.suptitle(f"{speed['device']}, {weights}. Shorter is better.", fontsize=10)
    figure.savefig(path, dpi=150)


def _draw_bars(panel: Any, name: str, row: Sequence[Result], measured: Sequence[Result]) -> None:
    for place, result in enumerate(row):
        if (time := getattr(result, name)) is None:
            continue
        colour = _OURS if result.engine == "shoal" else _THEIRS
        fill = {"color": colour} if result in measured else {"color": "white", "hatch": "////"}
        label = f"{time:.3g} {name.split('_')[1]}"
        if name == "round_ms" and not result.drafts:
            label += ", no drafting"
        bar = panel.barh(place, time, 0.7, edgecolor=colour, **fill)
        panel.bar_label(bar, [label], padding=3, fontsize=9)
    names = [f"{each.engine}\n({each.note})" if each.note else each.engine for each in row]
    panel.set_yticks(range(len(row)), names, fontsize=9)
    panel.set(xticks=[], ylim=(len(row) - 0.5, -0.5))
    panel.margins(x=0.9 if name == "round_ms" else 0.3)
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _measured(speed: dict[str, Any], context: dict[str, Any]) -> Iterator[Result]:
    def short(engine: str, ms: dict[str, float]) -> Result:
        whole, prefill = ms.get("Whole round, 16 rows"), ms.get("Prefill of 4,096 tokens")
        return Result(
            engine, _SHORT, ms["Plain step, greedy"], whole or ms["Verify only, 16 rows"],
            prefill and prefill / 1e3, drafts=whole is not None,
        )  # fmt: skip

    yield short("shoal", {figure["name"]: figure["ms"] for figure in speed["figures"]})
    if "peer" in speed:
        yield short(speed["peer"]["name"], speed["peer"]["ms"])
    last = max(context["lengths"], key=lambda row: row["length"])
    ms = {each["rows"]: each["ms"] for each in last["rounds"]}
    note = "" if context["label"] == "defaults" else context["label"]
    yield Result(
        "shoal", last["length"], ms[1], ms[16], last["prefill_s"], note, context["drafter"]
    )
