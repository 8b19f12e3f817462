"""`shoal bench`: steps, rounds and prefill, beside their floor."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli.bench.common import (
    Sms,
    loaded_without_disk,
    on_device,
    splits_layers,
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

if TYPE_CHECKING:
    from shoal.bench.timing import Timing

_MIN_SPEED_CONTEXT = 128
_PARTS = ("first", "llm", "rounds", "drafting", "prefill", "check")  # in the order that they run


@with_settings
def speed(
    invocation: typer.Context,
    settings: Settings,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Requests for each figure.")] = 3,
    only: Annotated[
        str,
        typer.Option(
            help="The parts to run: the process's first reply, calls of LLM, the loop's rounds, "
            "the draft pass, prefill, and the check that drafts change nothing."
        ),
    ] = ",".join(_PARTS),
    peer: Annotated[
        Path | None, typer.Option(help="llama.cpp's llama-bench, to time on the same GGUF file.")
    ] = None,
    sms: Sms = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time steps, rounds and prefill beside their floor, and check that drafts change nothing."""
    if invocation.invoked_subcommand:
        _refuse_early_flags(invocation)
        return
    if peer and (settings.gpus > 1 or synthetic_model == "s"):
        raise ShoalError("--peer needs a GGUF model on one device. Leave it out here.")
    if peer and sms:
        raise ShoalError("--sms cannot hold llama.cpp to part of the card. Drop it, or --peer.")
    parts = {part.strip() for part in only.split(",")}
    if not parts <= set(_PARTS):
        raise ShoalError(f"--only is {only!r}. Use any of {','.join(_PARTS)}.")
    began = time.perf_counter()
    from shoal.bench.peer import Peer, compared
    from shoal.bench.speed import show
    from shoal.models.opening import open_model

    settings = on_device(settings)
    use_sms(settings, sms)
    paused = time.perf_counter()
    program, theirs = Peer(peer, settings.device == "cuda") if peer else None, None
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    if program:  # first, while shoal holds no GPU memory
        with ProgressDisplay() as progress:
            checkpoint = open_model(settings.model, progress)
        note("Timing llama.cpp")
        theirs = program.measure(checkpoint)
    began += time.perf_counter() - paused
    report = _measure_speed(settings, parts, repeats, began)
    report["synthetic"] = bool(synthetic)
    if theirs:
        report["peer"] = compared(theirs, report["figures"])
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if not all(report["same_with_drafts"].values()):
        raise ShoalError("Drafting changed the output. Please report this, with the lines above.")


def _refuse_early_flags(invocation: typer.Context) -> None:
    """Refuse flags given before a subcommand, which would otherwise ignore them."""
    for flag in invocation.command.params:
        source = invocation.get_parameter_source(flag.name or "")
        if source and source.name == "COMMANDLINE":
            name, command = flag.opts[0], invocation.invoked_subcommand
            invocation.fail(f"{name} must follow the subcommand: shoal bench {command} {name} ...")


def _measure_speed(
    settings: Settings, parts: set[str], repeats: int, began: float
) -> dict[str, Any]:
    from shoal.bench.acceptance import laguna_name
    from shoal.bench.callers import first_reply, through_llm
    from shoal.bench.speed import Timer
    from shoal.bench.timing import copy_bandwidth, device_name
    from shoal.distributed.shards import shard

    bandwidth = copy_bandwidth(settings.device)  # before the model takes the memory
    with loaded_without_disk(settings) as llm:
        if llm.engine.context < _MIN_SPEED_CONTEXT:
            raise ShoalError(
                f"Timing needs room for replies. Use --context {_MIN_SPEED_CONTEXT} or more."
            )
        llm.generate([0], SamplingParams(max_tokens=1))
        start_s = time.perf_counter() - began
        # In a tensor split, the least time is that of one rank reading its shard.
        rank_0, _ = shard(llm.checkpoint, None, 0, 1 if splits_layers(llm) else settings.gpus)
        timer = Timer(llm.engine, rank_0, bandwidth, repeats)
        timings = {
            "first": first_reply(llm),
            "llm": through_llm(llm, repeats, timer.floor_ms),
            "rounds": timer.rounds(),
            "drafting": timer.drafting(),
            "prefill": timer.prefill(),
        }
        figures = {part: _timed(each) for part, each in timings.items() if part in parts}
        first = [figure["ms"] for figure in figures.get("first", ())]
        return {
            "bench": "speed",
            "model_title": laguna_name(llm.checkpoint.spec) or llm.checkpoint.name,
            "engine": llm.engine.summary,
            "device": device_name(llm.engine.runner.device),
            "start_to_first_token_s": start_s,
            "copy_gb_s": bandwidth / 1e9,
            "figures": [figure for part in figures.values() for figure in part],
            "first_reply_ratio": first[0] / first[1] if first else None,
            "same_with_drafts": dict(timer.drafting_changes_nothing() if "check" in parts else ()),
        }


def _timed(timings: Iterator[Timing]) -> list[dict[str, Any]]:
    figures = []
    for timing in timings:
        note(f"Timed: {timing.name}, {timing.ms:.3f} ms")
        figures.append(asdict(timing))
    return figures
