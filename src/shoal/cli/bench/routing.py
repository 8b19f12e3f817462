"""`shoal bench routing`: which experts tokens choose."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    JsonFile,
    PromptFile,
    PromptLimit,
    Raw,
    Sms,
    Think,
    check_think,
    loaded_without_disk,
    refuse_layer_split,
    use_sms,
)
from shoal.cli.options import with_sampling, with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note
from shoal.config import SamplingParams, Settings


@with_sampling
@with_settings
def routing(
    settings: Settings,
    params: SamplingParams,
    file: PromptFile,
    limit: PromptLimit = None,
    raw: Raw = False,
    think: Think = None,
    trace: Annotated[
        Path | None, typer.Option(help="Save every token's experts in this file, as JSON Lines.")
    ] = None,
    sms: Sms = None,
    json_file: JsonFile = None,
) -> None:
    """Record which experts tokens choose: how many a round reads, and how skewed their use is.

    Here --max-tokens is 256 and --seed is 0 unless they are given.
    """
    check_think(raw, think)
    reports.check_outputs(json_file, None)
    reports.check_output_file("--trace", trace)
    from shoal.bench.accept import encode_prompts, with_defaults
    from shoal.bench.prompts import read_prompts
    from shoal.bench.routing import expert_layers, record, report, show
    from shoal.models.opening import open_model

    prompts, display, traces = read_prompts(file)[:limit], ProgressDisplay(), []
    with display:
        spec = open_model(settings.model, display).spec
    expert_layers(spec)  # refuses a dense model before its weights are loaded
    use_sms(settings, sms)
    with loaded_without_disk(replace(settings, draft="none"), display) as llm:
        refuse_layer_split(llm, "routing")
        fitting, too_long = encode_prompts(llm, prompts, raw, think)
        for done, (prompt, ids) in enumerate(fitting):
            display("Recording routing", done, len(fitting))
            traces.append(record(llm.engine, prompt.name, ids, with_defaults(params)))
        figures: dict[str, Any] = {
            "bench": "routing",
            "model": llm.checkpoint.name,
            "engine": llm.engine.summary,
        }
    figures |= {"too_long": too_long, **report(traces, spec)}
    reports.save(figures, json_file)
    if trace:
        trace.write_text("".join(each.json_line() for each in traces), "utf-8")
    if too_long:
        note(f"Not run, as too long for --context: {len(too_long)}.")
    show(figures)
