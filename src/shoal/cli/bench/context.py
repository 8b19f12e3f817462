"""`shoal bench context`: speed and memory at each length of context."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    ChartFile,
    JsonFile,
    Sms,
    lengths_that_fit,
    loaded_without_disk,
    on_device,
    use_sms,
)
from shoal.cli.bench.synthetic import (
    SyntheticDrafter,
    SyntheticFolder,
    SyntheticModel,
    with_synthetic,
)
from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note
from shoal.config import SamplingParams, Settings
from shoal.errors import ShoalError


@with_settings
def context(
    settings: Settings,
    lengths: Annotated[
        str, typer.Option(help="Prompt lengths. Those that the context cannot hold are skipped.")
    ] = "1k,4k,16k,30k,64k,128k,255k",
    tokens: Annotated[int, typer.Option(min=32, help="Tokens in each timed reply.")] = 256,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    label: Annotated[
        str | None, typer.Option(help="Its name in charts. Default: the KV flags given.")
    ] = None,
    sms: Sms = None,
    json_file: JsonFile = None,
    charts: ChartFile = None,
) -> None:
    """Time prefill, steps and rounds at each length of context, with page misses and memory."""
    wanted = reports.parse_lengths(lengths, shortest=128)
    reports.check_outputs(json_file, charts)
    from shoal.bench.acceptance import laguna_name
    from shoal.bench.context import draw, measure_length, show
    from shoal.bench.gpu_memory import PeakMemory

    settings = on_device(settings)
    settings, display = (
        with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model),
        ProgressDisplay(),
    )
    memory = PeakMemory()
    with ExitStack() as stack:
        if settings.device == "cuda":
            stack.enter_context(memory)  # first, to count all that the process takes
        use_sms(settings, sms)
        llm = stack.enter_context(loaded_without_disk(settings, display))
        fitting = lengths_that_fit(wanted, llm.engine.context, tokens)
        report: dict[str, Any] = {
            "bench": "context",
            "label": label or reports.as_label(reports.kv_flags(settings)),
            "model": llm.checkpoint.name,
            "model_title": laguna_name(llm.checkpoint.spec) or llm.checkpoint.name,
            "engine": llm.engine.summary,
            "synthetic": bool(synthetic),
            "drafter": llm.engine.runner.drafter is not None,
            "reply_tokens": tokens,
            "plan_bytes": sum(llm.engine.memory().values()),
            "lengths": [],
        }
        # so that no timed request pays for first-use costs
        llm.generate([0, 0], SamplingParams(max_tokens=1))
        for length in fitting:
            row = measure_length(llm.engine, length, tokens, display)
            row["peak_bytes"], row["peak_source"] = memory.peak() or (None, None)
            report["lengths"].append(row)
            reports.save(report, json_file)
            times = " / ".join(f"{each['ms']:.2f}" for each in row["rounds"])
            note(f"{length:,} tokens: prefill {row['prefill_s']:.2f} s, rounds {times} ms")
    show(report)
    if charts:
        draw([report], charts)
    if differing := [row["length"] for row in report["lengths"] if not row["same_with_drafts"]]:
        raise ShoalError(
            f"Drafting changed the output at {differing[0]:,} tokens. On a CPU a near-tie between "
            "two tokens can do that; on a GPU it is a fault, so please report it."
        )
