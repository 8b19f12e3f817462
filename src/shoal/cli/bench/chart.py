"""`shoal bench chart`: draws saved reports."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.errors import ShoalError

_CHARTED = ("context", "recall", "agent", "load", "experts")
_CHART_ADVICE = (
    f"Give files that --json wrote for one of: shoal bench {', '.join(_CHARTED)}. "
    "To draw the peers, give one from shoal bench context, and one from shoal bench for each model."
)


def chart(
    files: Annotated[
        list[Path],
        typer.Argument(default_factory=list, show_default=False, help="Reports saved by --json."),
    ],
    charts: Annotated[Path, typer.Option(help="The PNG, SVG or PDF file to draw in.")],
    earlier: Annotated[
        Path | None, typer.Option(help="Peers' figures from an earlier run, as JSON.")
    ] = None,
    title: Annotated[
        str, typer.Option(help="Above a chart of peers. Default: the reports' card and weights.")
    ] = "",
) -> None:
    """Draw saved reports, side by side."""
    reports.check_outputs(None, charts)
    saved = [_read_report(path) for path in files]
    kinds = {report["bench"] for report in saved}
    if not (saved or earlier):
        raise ShoalError(f"There is nothing to draw. {_CHART_ADVICE}")
    peers = kinds in ({"speed", "context"}, set())
    if not peers and (len(kinds) > 1 or "speed" in kinds or earlier):
        raise ShoalError(f"The reports are of {' and '.join(sorted(kinds))}. {_CHART_ADVICE}")
    try:
        if peers:
            from shoal.bench.peers_chart import draw, read_earlier

            speeds, contexts = ([r for r in saved if r["bench"] == k] for k in ("speed", "context"))
            draw(speeds, contexts, read_earlier(earlier) if earlier else [], charts, title)
        else:
            import_module(f"shoal.bench.{saved[0]['bench']}").draw(saved, charts)
    except (LookupError, TypeError, ValueError) as error:
        raise ShoalError(f"A report is incomplete ({error!r:.60}). {_CHART_ADVICE}") from None


def _read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
    except ValueError:
        report = None
    if not isinstance(report, dict) or str(report.get("bench")) not in {*_CHARTED, "speed"}:
        raise ShoalError(f"{path} is not a report that can be drawn. {_CHART_ADVICE}")
    return report
