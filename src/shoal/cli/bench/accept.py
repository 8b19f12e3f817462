"""`shoal bench accept`: how many drafts are accepted on real prompts."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    ChartFile,
    PromptFile,
    PromptLimit,
    Raw,
    Sms,
    Think,
    check_think,
    loaded_without_disk,
    use_sms,
)
from shoal.cli.options import with_sampling, with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note, write_answer
from shoal.config import SamplingParams, Settings
from shoal.errors import ShoalError


@with_sampling
@with_settings
def accept(
    settings: Settings,
    params: SamplingParams,
    file: PromptFile,
    limit: PromptLimit = None,
    raw: Raw = False,
    think: Think = None,
    charts: ChartFile = None,
    sms: Sms = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Answer prompts with drafts and without: acceptance, speed, and whether tokens are equal.

    Here --max-tokens is 256 and --seed is 0 unless they are given.
    """
    from shoal.bench.accept import draw, remarks, report, run_trials, show
    from shoal.bench.prompts import read_prompts

    check_think(raw, think)
    reports.check_outputs(None, charts)
    prompts, display = read_prompts(file)[:limit], ProgressDisplay()
    use_sms(settings, sms)
    with loaded_without_disk(settings, display) as llm:
        trials, too_long = run_trials(llm, prompts, params, raw=raw, think=think, progress=display)
        figures = {
            "model": llm.checkpoint.name,
            "engine": llm.engine.summary,
            "temperature": params.resolved(llm.checkpoint.text.sampling).temperature,
            **report(trials, too_long),
        }
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        show(figures)
        write_answer("".join(f"{line}\n" for line in remarks(figures)))
    if charts and figures["prompts"]:
        draw(figures, charts)
    elif charts:
        note("No reply counted, so no charts were drawn.")
    if not figures["identical"]:
        raise ShoalError(
            "Drafting changed the output. On a CPU a near-tie between two tokens can do that; "
            "on a GPU it is a fault, so please report it."
        )
