"""`shoal bench` and its subcommands: each module has one benchmark's flags and loads its model.

The measurements, tables and chart are in the module of the same name in `shoal.bench`. Those
import PyTorch, so a command imports its own only when it runs, and `--help` stays quick.
"""

import typer

from shoal.cli.bench import (
    accept,
    agent,
    chart,
    context,
    experts,
    limits,
    load,
    prefill,
    profile,
    recall,
    routing,
    soak,
    speed,
)

bench = typer.Typer()
bench.callback(invoke_without_command=True)(speed.speed)
bench.command()(accept.accept)
bench.command()(context.context)
bench.command()(prefill.prefill)
bench.command()(profile.profile)
bench.command()(experts.experts)
bench.command()(agent.agent)
bench.command()(load.load)
bench.command()(limits.limits)
bench.command()(soak.soak)
bench.command()(recall.recall)
bench.command()(routing.routing)
bench.command()(chart.chart)
