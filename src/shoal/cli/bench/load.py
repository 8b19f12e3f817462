"""`shoal bench load`: several requests at once."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    ChartFile,
    JsonFile,
    Sms,
    loaded_without_disk,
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
from shoal.config import MAX_CONCURRENT, Settings, parse_tokens
from shoal.errors import ShoalError

_LOAD_DRAFTS = 7


@with_settings
def load(
    settings: Settings,
    requests: Annotated[
        str, typer.Option(help="Numbers of requests to run together. Sets --max-concurrent.")
    ] = "1,2,4,8",
    tokens: Annotated[
        str | None, typer.Option(help="Their prompts, added up. Default: 200,000, or what fits.")
    ] = None,
    reply_tokens: Annotated[int, typer.Option(min=4, help="Tokens in each reply.")] = 512,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    sms: Sms = None,
    json_file: JsonFile = None,
    charts: ChartFile = None,
) -> None:
    """Sweep concurrency: speeds, pauses during a long prefill, and whether replies change.

    Drafts are replayed at Laguna's published acceptance, 7 a round unless --draft-tokens is set.
    """
    levels = _parse_requests(requests)
    total = None if tokens is None else parse_tokens("--tokens", tokens)
    drafts = _LOAD_DRAFTS if settings.fixed_drafts is None else settings.fixed_drafts
    reports.check_outputs(json_file, charts)
    from shoal.bench.load import draw, measure, show

    use_sms(settings, sms)
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    report = {"bench": "load", "model": str(settings.model), "synthetic": bool(synthetic)}

    def done(stage: str, figures: dict[str, Any]) -> None:
        report.update(figures)
        reports.save(report, json_file)
        note(stage)

    with loaded_without_disk(replace(settings, max_concurrent=levels[-1])) as llm:
        figures = measure(llm.engine, levels, total, reply_tokens, drafts, done)
    show(figures)
    if charts:
        draw([report], charts)
    if not all(figures["same_as_alone"].values()):
        raise ShoalError(
            "Other requests changed a reply. On a CPU a near-tie between two tokens can do that; "
            "on a GPU it is a fault, so please report it."
        )


def _parse_requests(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"\d{1,2}", p) and 1 <= int(p) <= MAX_CONCURRENT for p in parts):
        raise ShoalError(
            f"--requests is {text!r}. Give numbers from 1 to {MAX_CONCURRENT}, such as 1,2,4,8."
        )
    return sorted(set(map(int, parts)))
