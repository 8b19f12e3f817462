"""`shoal bench limits`: the largest requests that a server takes."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from shoal.bench import reports
from shoal.cli.bench.common import JsonFile, free_port
from shoal.cli.local_server import started_server
from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.config import Settings
from shoal.errors import ShoalError


@with_settings
def limits(
    settings: Settings,
    only: Annotated[str, typer.Option(help="Try only routes and fields with this in them.")] = "",
    json_file: JsonFile = None,
) -> None:
    """Start a server, and send each field at and past its limit while others use it."""
    reports.check_outputs(json_file, None)
    if sys.platform != "linux" or find_spec("psutil") is None:
        raise ShoalError("This benchmark needs Linux and shoal's bench extra: pip install psutil")
    from shoal.bench.limits import cases, measure, show
    from shoal.bench.soak import server_process

    chosen = [case for case in cases() if only in f"{case.path} {case.name}"]
    if not chosen:
        raise ShoalError(f"No route or field has {only!r} in it. Try --only messages.")
    port = free_port()
    rows: list[reports.Report] = []
    with started_server(f"http://127.0.0.1:{port}", None, settings, None), ProgressDisplay() as bar:
        for row in measure(port, server_process(), chosen):
            rows.append(row)
            reports.save({"bench": "limits", "model": str(settings.model), "rows": rows}, json_file)
            bar("Sending requests", len(rows), len(chosen))
    show(rows)
