"""`shoal bench chart`: draws saved reports. It needs no model and no GPU."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.bench import context_chart, peers_chart, recall_chart, traffic_charts
from shoal.cli.bench.reports import check_outputs
from shoal.errors import ShoalError

_DRAWERS = {
    "context": context_chart.draw,
    "recall": recall_chart.draw,
    "agent": traffic_charts.draw_agent,
    "load": traffic_charts.draw_load,
}
_WANTED = (
    f"Give files that --json wrote for one of: shoal bench {', '.join(_DRAWERS)}. "
    "To draw the peers, give one from shoal bench and one from shoal bench context."
)


def chart(
    files: Annotated[list[Path], typer.Argument(help="Reports saved by --json.")],
    charts: Annotated[Path, typer.Option(help="The PNG, SVG or PDF file to draw in.")],
    earlier: Annotated[
        Path | None, typer.Option(help="Peers' figures from an earlier run, as JSON.")
    ] = None,
) -> None:
    """Draw saved reports, side by side."""
    check_outputs(None, charts)
    saved = [_read(path) for path in files]
    by_kind = {report["bench"]: report for report in saved}
    peers = len(saved) == 2 and by_kind.keys() == {"speed", "context"}
    if not peers and (len(by_kind) > 1 or "speed" in by_kind or earlier):
        raise ShoalError(f"The reports are of {' and '.join(sorted(by_kind))}. {_WANTED}")
    try:
        if peers:
            others = peers_chart.read_earlier(earlier) if earlier else []
            peers_chart.draw(by_kind["speed"], by_kind["context"], others, charts)
        else:
            _DRAWERS[saved[0]["bench"]](saved, charts)
    except (LookupError, TypeError, ValueError) as error:
        raise ShoalError(f"A report is incomplete ({error!r:.60}). {_WANTED}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except ValueError:
        report = None
    if not isinstance(report, dict) or str(report.get("bench")) not in {*_DRAWERS, "speed"}:
        raise ShoalError(f"{path} is not a report that can be drawn. {_WANTED}")
    return report
