"""Draws reports of `shoal bench recall`: a heat map for each setting and kind of quiz."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage


def draw(reports: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    runs = [run for report in reports for run in report["runs"]]
    facts = [fact for run in runs for row in run["lengths"] for fact in row["facts"]]
    kinds = list(dict.fromkeys(fact["kind"] for fact in facts))
    depths = sorted({fact["depth"] for fact in facts})
    lengths = sorted({row["length"] for run in runs for row in run["lengths"]})
    width, height = max(2.4, 0.7 * len(lengths)), 0.7 + 0.3 * len(depths)
    figure = Figure(
        figsize=(1.5 + width * len(runs), 1 + height * len(kinds)), layout="constrained"
    )
    grid = figure.subplots(len(kinds), len(runs), sharex=True, sharey=True, squeeze=False)
    for kind, panels in zip(kinds, grid, strict=True):
        for run, panel in zip(runs, panels, strict=True):
            image = _heat_map(panel, run, kind, depths, lengths)
        panels[0].set_ylabel(f"{kind}: depth")
    for run, top, bottom in zip(runs, grid[0], grid[-1], strict=True):
        kl = "" if run["kl"] is None else f"\nKL {run['kl']:.4f}"
        top.set_title(run["label"].replace(" --", "\n--") + kl, fontsize=10)
        bottom.set_xlabel("tokens of context")
    figure.colorbar(image, ax=grid, format=PercentFormatter(1), label="facts found", aspect=40)
    figure.savefig(path, dpi=150)


def _heat_map(
    panel: Axes, run: dict[str, Any], kind: str, depths: list[float], lengths: list[int]
) -> AxesImage:
    cells: dict[tuple[int, int], list[bool]] = {}
    for row in run["lengths"]:
        for fact in (fact for fact in row["facts"] if fact["kind"] == kind):
            place = depths.index(fact["depth"]), lengths.index(row["length"])
            cells.setdefault(place, []).append(fact["found"])
    shares = [[float("nan")] * len(lengths) for _ in depths]
    for (y, x), found in cells.items():
        shares[y][x] = sum(found) / len(found)
        colour = "white" if shares[y][x] > 0.6 else "black"
        panel.text(x, y, f"{sum(found)}/{len(found)}", ha="center", va="center", color=colour)
    panel.set_xticks(range(len(lengths)), [f"{length / 1024:.3g}K" for length in lengths])
    panel.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    return panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
