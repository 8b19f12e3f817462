"""Draws a report of `shoal bench accept`. matplotlib is optional."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from shoal.bench.accept_report import Report
from shoal.errors import ShoalError

_FORMATS = (".png", ".svg", ".pdf")
_DRAFTED, _PLAIN = "#1f6fb2", "#b0b7bf"


def check(path: Path) -> None:
    """Refuse now what would fail after the measuring."""
    if find_spec("matplotlib") is None:
        raise ShoalError("--charts needs matplotlib, shoal's charts extra: pip install matplotlib")
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise ShoalError(f"--charts is {path}. Name a file that ends in {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise ShoalError(f"--charts is {path}, but there is no folder {path.parent}. Create it.")


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(13, 4), layout="constrained")
    survival, lengths, speeds = figure.subplots(1, 3)

    positions = [row["position"] for row in report["survival"]]
    for share, colour in (("verified", _PLAIN), ("accepted", _DRAFTED)):
        shares = [row[share] for row in report["survival"]]
        survival.bar(positions, shares, color=colour, label=share)
    survival.set(title="Survival", xlabel="position of the draft", ylabel="share of rounds")
    survival.xaxis.set_major_locator(MaxNLocator(integer=True))
    survival.yaxis.set_major_formatter(PercentFormatter(1))
    if positions:
        survival.legend(frameon=False)

    bands = report["by_prompt_length"]
    labels = [f"{band['up_to']:,}\nn={band['prompts']}" for band in bands]
    bars = lengths.bar(labels, [band["tokens_a_round"] for band in bands], color=_DRAFTED)
    lengths.bar_label(bars, fmt="%.2f")
    lengths.margins(y=0.1)
    lengths.axhline(1, color=_PLAIN, linestyle="--")
    lengths.set(title="Acceptance", xlabel="prompt tokens, up to", ylabel="tokens a round")

    kept = [reply["tokens_a_second"] for reply in report["replies"] if not reply["excluded"]]
    for way, colour in (("drafted", _DRAFTED), ("plain", _PLAIN)):
        ranked = sorted(reply[way] for reply in kept)
        speeds.plot(range(1, len(kept) + 1), ranked, marker=".", color=colour, label=way)
    speeds.set(title="Speed", xlabel="replies, slowest first", ylabel="tokens a second")
    speeds.set_ylim(bottom=0)
    speeds.xaxis.set_major_locator(MaxNLocator(integer=True))
    speeds.legend(frameon=False)

    figure.savefig(path, dpi=150)
