"""`shoal bench prefill`: the wait for the first token, of cold prompts and of a turn."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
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
from shoal.cli.terminal import note
from shoal.config import Settings, parse_tokens
from shoal.core import PAGE_TOKENS
from shoal.errors import ShoalError


@with_settings
def prefill(
    settings: Settings,
    lengths: Annotated[
        str, typer.Option(help="Lengths of cold prompts. Those beyond the context are skipped.")
    ] = "64,4k,30k,255k",
    cached: Annotated[
        str | None,
        typer.Option(help="Also time turns that add to a cached prompt of this length."),
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that each turn adds.")] = 500,
    repeats: Annotated[
        int, typer.Option(min=1, help="Requests for each median; fewer once they take 4 s.")
    ] = 7,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    sms: Sms = None,
    json_file: JsonFile = None,
) -> None:
    """Time the first token by the wall clock: of cold prompts, and of turns on a cached one."""
    wanted = reports.parse_lengths(lengths, shortest=1)
    kept = None if cached is None else parse_tokens("--cached", cached, least=2 * PAGE_TOKENS)
    if kept and settings.cache_ram_bytes == 0:
        raise ShoalError("--cached needs reuse, which --cache-ram 0 turns off. Drop one.")
    reports.check_outputs(json_file, None)
    from shoal.bench.gpu_memory import PeakMemory
    from shoal.bench.prefill import Turns, describe, measure, show

    settings = on_device(settings)
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    turns, memory = Turns(kept, new_tokens) if kept else None, PeakMemory()
    with ExitStack() as stack:
        if settings.device == "cuda":
            stack.enter_context(memory)  # first, to count all that the process takes
        use_sms(settings, sms)
        llm = stack.enter_context(loaded_without_disk(settings))
        context = llm.engine.context
        if kept and (reached := kept + repeats * new_tokens + 1) > context:
            raise ShoalError(
                f"The turns would reach {reached:,} tokens, and the context is {context:,}. "
                "Lower --cached, --new-tokens or --repeats."
            )
        report: dict[str, Any] = {
            "bench": "prefill",
            "label": reports.as_label(reports.kv_flags(settings)),
            "model": llm.checkpoint.name,
            "engine": llm.engine.summary,
            "synthetic": bool(synthetic),
            "plan_bytes": sum(llm.engine.memory().values()),
            "prompts": [],
        }
        for row in measure(llm, lengths_that_fit(wanted, context, 1), turns, repeats):
            report["prompts"].append(row)
            report["peak_bytes"], report["peak_source"] = memory.peak() or (None, None)
            reports.save(report, json_file)
            note(f"{describe(row)}: {row['first_token_s']:.4f} s")
    show(report)
