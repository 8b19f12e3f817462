"""Draws shoal beside other engines: a row of panels for each model and length of context."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.bench import callers
from shoal.bench.reports import Report
from shoal.bench.timing import PREFILL_TOKENS
from shoal.errors import ShoalError

_SHORT = "short"
_TIMES = ("step_ms", "round_ms", "prefill_s")
_OURS, _THEIRS = "#1f6fb5", "#a3a9b0"


class Result(NamedTuple):
    """One engine at one length. These are the fields of an `--earlier` file."""

    engine: str
    length: int | str  # tokens, or "short"
    step_ms: float | None = None
    round_ms: float | None = None
    prefill_s: float | None = None
    note: str = ""
    drafts: bool = True  # whether `round_ms` includes a draft pass
    model: str = ""  # as the chart names it. Default: that of the first report
    rows: int = 16  # of the round
    own_drafts: bool = False  # whether it verified a random drafter's guesses, and not real text


class _Row(NamedTuple):
    """A row of panels. `rows` and `own_drafts` say which kind of round it compares."""

    model: str
    length: int | str
    rows: int = 16
    own_drafts: bool = False


def read_earlier(path: Path) -> list[Result]:
    try:
        results = [Result(**fields) for fields in json.loads(path.read_bytes())]
        times = [getattr(result, name) for result in results for name in _TIMES]
        if all(time is None or 0 < time < math.inf for time in times):
            return results
    except (TypeError, ValueError):
        pass
    raise ShoalError(
        f"{path} is not a list of results. Give each an engine, a length (tokens, or {_SHORT}), "
        f"and any of {', '.join(_TIMES)} above 0."
    )


def draw(
    speeds: Sequence[Report], contexts: Sequence[Report], earlier: Sequence[Result], path: Path,
    title: str = "",
) -> None:  # fmt: skip
    """Each of `speeds` makes a row, and so does the longest length of each of `contexts`.

    An earlier result of shoal's makes one too. Earlier results give way to those in the reports,
    and with no report they are the whole chart.
    """
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    first = _model(speeds[0]) if speeds else ""
    earlier = [result._replace(model=result.model or first) for result in earlier]
    measured: dict[_Row, list[Result]] = {}
    for report in (*speeds, *contexts):
        short = report["bench"] == "speed"
        length = _SHORT if short else max(each["length"] for each in report["lengths"])
        row = _row(_model(report) or first, length, earlier)
        if row in measured:
            raise ShoalError(f"Two reports are of one model at length {length}. Leave one out.")
        measured[row] = list((_short if short else _long)(report, row))
    for result in earlier:
        if result.engine == "shoal":
            measured.setdefault(_row(result.model, result.length, earlier), [])
    if not measured:
        raise ShoalError("The earlier results have none of shoal's. Add one, or give reports.")
    models = list(dict.fromkeys(row.model for row in measured))
    rows = {
        row: _with_earlier(row, measured[row], earlier)
        for row in sorted(measured, key=lambda row: (models.index(row.model), row.length != _SHORT))
    }

    if not speeds:
        measured = rows  # so that no bar is hatched
    heights = [len(results) + 1.1 for results in rows.values()]
    figure = Figure(figsize=(10, 0.5 + 0.4 * sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(rows), len(_TIMES), sharey="row", squeeze=False,
        height_ratios=[len(results) for results in rows.values()],
    )  # fmt: skip
    for (row, results), panels in zip(rows.items(), grid, strict=True):
        for name, heading, panel in zip(_TIMES, _titles(row), panels, strict=True):
            if not any(getattr(result, name) for result in results):
                panel.set_axis_off()
                continue
            _draw_bars(panel, name, results, measured[row])
            panel.set_title(heading, loc="left", fontsize=10, fontweight="bold")
    if any(len(results) > len(measured[row]) for row, results in rows.items()):
        hatched = Patch(facecolor="white", edgecolor=_THEIRS, hatch="////")
        figure.legend([hatched], ["from an earlier run"], loc="outside lower right", frameon=False)
    if speeds and not title:
        weights = "synthetic weights" if speeds[0]["synthetic"] else contexts[0]["model"]
        title = f"{speeds[0]['device']}, {weights}."
    figure.suptitle(f"{title} Shorter is better.".strip(), fontsize=10)
    figure.savefig(path, dpi=150)


def _model(report: Report) -> str:
    return str(report.get("model_title", ""))


def _row(model: str, length: int | str, earlier: Sequence[Result]) -> _Row:
    """Its round is of the kind that the earlier results timed, which cannot be run again."""
    kinds = {
        (result.rows, result.own_drafts)
        for result in earlier
        if (result.model, result.length) == (model, length) and result.round_ms
    }
    if len(kinds) > 1:
        raise ShoalError(
            f"The earlier rounds at length {length} differ in rows or own_drafts, so they cannot "
            "be compared. Keep one kind."
        )
    return _Row(model, length, *next(iter(kinds), ()))


def _with_earlier(row: _Row, measured: list[Result], earlier: Sequence[Result]) -> list[Result]:
    rerun = {result.engine for result in measured}
    kept = [r for r in earlier if (r.model, r.length) == row[:2] and r.engine not in rerun]
    return sorted(measured + kept, key=lambda result: (result.engine != "shoal", result.engine))


def _short(speed: Report, row: _Row) -> Iterator[Result]:
    """Where a report has both, it takes the time through `LLM`, which is what a user gets."""

    def result(engine: str, ms: dict[str, float]) -> Result:
        step = ms.get(callers.PLAIN_STEP) or ms["Plain step, greedy"]
        prefill = ms.get(callers.PREFILL) or ms.get(f"Prefill of {PREFILL_TOKENS:,} tokens")
        whole, verify = f"Whole round, {row.rows} rows", f"Verify only, {row.rows} rows"
        names = [callers.OWN_DRAFTS.format(row.rows)] if row.own_drafts else [whole, verify]
        name = next((name for name in names if name in ms), "")
        return Result(
            engine, _SHORT, step, ms.get(name), prefill and prefill / 1e3, drafts=name != verify
        )

    yield result("shoal", {figure["name"]: figure["ms"] for figure in speed["figures"]})
    if "peer" in speed:
        yield result(speed["peer"]["name"], speed["peer"]["ms"])


def _long(context: Report, row: _Row) -> Iterator[Result]:
    last = max(context["lengths"], key=lambda each: each["length"])
    ms = {each["rows"]: each["ms"] for each in last["rounds"]}
    round_ms = None if row.own_drafts else ms[row.rows]
    note = "" if context["label"] == "defaults" else context["label"]
    yield Result("shoal", row.length, ms[1], round_ms, last["prefill_s"], note, context["drafter"])


def _titles(row: _Row) -> tuple[str, str, str]:
    tokens = f"{(PREFILL_TOKENS if row.length == _SHORT else int(row.length)) / 1024:.3g}K"
    heading = ", ".join(filter(None, (row.model, _SHORT if row.length == _SHORT else tokens)))
    own = ", own drafts" * row.own_drafts
    return f"{heading}: plain step", f"Round of {row.rows} rows{own}", f"Prefill of {tokens}"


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
