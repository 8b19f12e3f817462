"""`shoal bench profile`: the time of each kernel."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    JsonFile,
    Sms,
    lengths_that_fit,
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
from shoal.cli.terminal import note
from shoal.config import Settings

if TYPE_CHECKING:
    from shoal.bench.profile import WindowRings


@with_settings
def profile(
    settings: Settings,
    lengths: Annotated[
        str, typer.Option("--lengths", "--length", help="Tokens of context, such as 256,255k.")
    ] = "256",
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    sms: Sms = None,
    json_file: JsonFile = None,
) -> None:
    """Time each kernel of a step and a round, and what graphs and rings save."""
    wanted = reports.parse_lengths(lengths, shortest=16)
    reports.check_outputs(json_file, None)
    import torch

    from shoal.bench.profile import show_savings

    settings = on_device(settings)
    use_sms(settings, sms)
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    report: dict[str, Any] = {"bench": "profile", "synthetic": bool(synthetic)}
    window_rings = _measure_profile(settings, wanted, report, json_file)
    gc.collect()  # frees the engine, whose memory the next measurement needs
    torch.cuda.empty_cache()
    try:
        report["savings"] += window_rings.measure()
    except torch.OutOfMemoryError:
        note("Skipping the window rings: one layer's whole context does not fit. Lower --context.")
    reports.save(report, json_file)
    show_savings(report["savings"])
    if synthetic:
        print("The weights are random: times are true, and say nothing of acceptance.")


def _measure_profile(
    settings: Settings, lengths: list[int], report: dict[str, Any], json_file: Path | None
) -> WindowRings:
    """Fill in the report, showing and saving each part as it is measured."""
    from shoal.bench.profile import (
        Rounds,
        WindowRings,
        drafter_ring,
        graph_replay,
        reply_tokens,
        show_profile,
        show_projection,
    )
    from shoal.bench.projection import project
    from shoal.bench.timing import copy_bandwidth, device_name
    from shoal.distributed.shards import shard

    bandwidth, display = copy_bandwidth(settings.device), ProgressDisplay()
    with loaded_without_disk(settings, display) as llm:
        refuse_layer_split(llm, "profile")
        engine, runner = llm.engine, llm.engine.runner
        lengths = lengths_that_fit(lengths, engine.context, reply_tokens())
        # Wall-clock timings come first, since using the profiler slows every later launch.
        timed = [Rounds(engine, lengths[0], display)]
        report["savings"] = graph_replay(runner, timed[0])
        timed += [Rounds(engine, length, display) for length in lengths[1:]]
        report |= {"engine": engine.summary, "device": device_name(runner.device)}
        report |= {"copy_gb_s": bandwidth / 1e9, "profiles": []}
        print(f"{report['device']}, with a copy bandwidth of {report['copy_gb_s']:,.0f} GB/s.\n")
        for rounds in reversed(timed):  # longest first, while its pages are still in the pool
            for rows in rounds.ms:
                report["profiles"].append(rounds.profile(rows))
                reports.save(report, json_file)
                show_profile(report["profiles"][-1], bandwidth)
        if runner.device.type == "cuda":
            rank_0, _ = shard(llm.checkpoint, None, 0, settings.gpus)
            body = runner.drafter.spec.body if runner.drafter else None
            report["projection"] = project(report["profiles"], bandwidth, rank_0, body)
            reports.save(report, json_file)
            show_projection(report["projection"])
        report["savings"] += drafter_ring(runner)
        reports.save(report, json_file)
        return WindowRings(runner)
