"""`shoal bench` and its subcommands, one a module."""

import typer

from shoal.cli.bench.accept import accept
from shoal.cli.bench.agent import agent
from shoal.cli.bench.chart import chart
from shoal.cli.bench.context import context
from shoal.cli.bench.load import load
from shoal.cli.bench.profile import profile
from shoal.cli.bench.recall import recall
from shoal.cli.bench.speed import speed

bench = typer.Typer()
bench.callback(invoke_without_command=True)(speed)
bench.command()(accept)
bench.command()(context)
bench.command()(profile)
bench.command()(agent)
bench.command()(load)
bench.command()(recall)
bench.command()(chart)
