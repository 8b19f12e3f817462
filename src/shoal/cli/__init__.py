"""The `shoal` command. Each command imports what is slow inside its function, not at the top."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from shoal import __version__
from shoal.cli.bench import bench
from shoal.cli.doctor import doctor
from shoal.cli.launch import launch
from shoal.cli.plan import plan
from shoal.cli.run import run
from shoal.cli.serve import serve
from shoal.cli.terminal import show_error
from shoal.cli.train_draft import train_draft
from shoal.errors import ShoalError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(serve)
app.command()(launch)
app.command()(plan)
app.command()(doctor)
app.command()(train_draft)
app.add_typer(bench, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shoal {__version__}")
        raise typer.Exit


@app.callback()
def _shoal(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fast, exact speculative inference for Laguna coding models."""


def main(args: Sequence[str] | None = None) -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot
    try:
        app(args, prog_name="shoal")
    except (ShoalError, OSError) as error:
        show_error(error)
        sys.exit(1)
