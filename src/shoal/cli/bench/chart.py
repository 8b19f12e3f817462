"""`shoal bench chart`: draws saved reports. It needs no model and no GPU."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.bench import context_chart, recall_chart, traffic_charts
from shoal.cli.bench.reports import check_outputs
from shoal.errors import ShoalError

_DRAWERS = {
    "context": context_chart.draw,
    "recall": recall_chart.draw,
    "agent": traffic_charts.draw_agent,
    "load": traffic_charts.draw_load,
}
_WANTED = f"Give files that --json wrote for one of: shoal bench {', '.join(_DRAWERS)}."


def chart(
    files: Annotated[list[Path], typer.Argument(help="Reports saved by --json, of one kind.")],
    charts: Annotated[Path, typer.Option(help="The PNG, SVG or PDF file to draw in.")],
) -> None:
    """Draw saved reports, side by side."""
    check_outputs(None, charts)
    saved = [_read(path) for path in files]
    kinds = sorted({report["bench"] for report in saved})
    if len(kinds) > 1:
        raise ShoalError(f"The reports are of {' and '.join(kinds)}. {_WANTED}")
    try:
        _DRAWERS[kinds[0]](saved, charts)
    except (LookupError, TypeError, ValueError) as error:
        raise ShoalError(f"A report is incomplete ({error!r:.60}). {_WANTED}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except ValueError:
        report = None
    if not isinstance(report, dict) or str(report.get("bench")) not in _DRAWERS:
        raise ShoalError(f"{path} is not a saved report. {_WANTED}")
    return report
