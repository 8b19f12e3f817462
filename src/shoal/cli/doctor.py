"""`shoal doctor`: checks the machine, the kernels and a model, and prints a report."""

from __future__ import annotations

from typing import Annotated

import typer

from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import write_answer, write_json
from shoal.config import Settings


@with_settings
def doctor(
    invocation: typer.Context,
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the driver, memory, GPU kernels, with --gpus the links, and with -m a model."""
    from shoal.doctor import report
    from shoal.doctor.checkup import run_checks

    source = invocation.get_parameter_source("model")
    with ProgressDisplay() as progress:
        checks = run_checks(settings, source is not None and source.name != "DEFAULT", progress)
    if as_json:
        write_json(report.as_object(checks))
    else:
        write_answer(report.as_text(checks))
    raise typer.Exit(0 if report.passed(checks) else 1)
