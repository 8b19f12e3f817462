"""`shoal bench experts`: the expert cache, at several sizes of card."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    ChartFile,
    JsonFile,
    Sms,
    loaded_without_disk,
    on_device,
    refuse_layer_split,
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
from shoal.config import Settings, parse_bytes
from shoal.errors import ShoalError


@with_settings
def experts(
    settings: Settings,
    cards: Annotated[
        str, typer.Option(help="Values of --vram to load the model with, in turn.")
    ] = "7.5,11.5,15.5,23.5",
    tokens: Annotated[int, typer.Option(min=32, help="Tokens in each timed reply.")] = 256,
    fill: Annotated[bool, typer.Option("--fill", help="Also fill the whole context.")] = False,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    label: Annotated[str | None, typer.Option(help="Its name in charts.")] = None,
    sms: Sms = None,
    json_file: JsonFile = None,
    charts: ChartFile = None,
) -> None:
    """Time steps, rounds and prefill with experts in RAM, and project them onto other cards."""
    sizes = [parse_bytes("One of --cards", part, least=1) for part in cards.split(",")]
    reports.check_outputs(json_file, charts)
    from shoal.bench.experts import copy_rate, digests, draw, fill_context, measure, show
    from shoal.bench.gpu_memory import PeakMemory
    from shoal.distributed.shards import shard

    gpu, memory = on_device(settings).device == "cuda", PeakMemory()
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    report: reports.Report = {"bench": "experts", "synthetic": bool(synthetic), "sizes": []}
    with memory if gpu else nullcontext(), ProgressDisplay() as display:
        use_sms(settings, sms)
        report["copy_bytes_per_s"] = copy_rate() if gpu else None
        for size in sizes:
            memory.restart()
            with loaded_without_disk(replace(settings, vram=size), display) as llm:
                refuse_layer_split(llm, "experts")
                own, _ = shard(llm.checkpoint, None, 0, settings.gpus)
                row = measure(llm.engine, own, size, tokens)
                row["fill_s"] = fill_context(llm.engine, display) if fill else None
                row["peak_bytes"], _ = memory.peak() or (None, None)
                report["label"] = label or llm.checkpoint.name
            report["sizes"].append(row)
            reports.save(report, json_file)
            gc.collect()
    show(report)
    if charts:
        draw([report], charts)
    if len(digests(report, gpu)) > 1:
        raise ShoalError(
            "The replies differ. Give --kv-bits and --context, since cards may choose them "
            "differently. If they still differ on a GPU, it is a fault, so please report it."
        )
