"""`shoal bench agent`: the turns of a growing conversation."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from shoal.bench import reports
from shoal.cli.bench.common import (
    ChartFile,
    JsonFile,
    Sms,
    loaded_to_measure,
    own_cache_dir,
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


@with_settings
def agent(
    settings: Settings,
    tokens: Annotated[
        str | None, typer.Option(help="The first prompt's length. Default: 200,000, or what fits.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Turns from the pool, and from the host.")] = 3,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that each turn adds.")] = 500,
    reply_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each reply.")] = 64,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    sms: Sms = None,
    json_file: JsonFile = None,
    charts: ChartFile = None,
) -> None:
    """Time the turns of a growing conversation, with a side request before each.

    With --cache-dir, a last turn follows a restart. What it wrote there is then removed.
    """
    first = None if tokens is None else parse_tokens("--tokens", tokens)
    reports.check_outputs(json_file, charts)
    from shoal.bench.agent import Conversation, draw, drop_from_page_cache, show

    use_sms(settings, sms)
    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    report: dict[str, Any] = {"bench": "agent", "model": str(settings.model), "turns": []}

    def record(turn: dict[str, Any]) -> None:
        report["turns"].append(turn)
        reports.save(report, json_file)
        note(f"{turn['prompt_tokens']:,} tokens, {turn['source']}: {turn['first_token_s']:.3f} s")

    with own_cache_dir(settings) as settings:
        folder = settings.cache_path
        with loaded_to_measure(settings) as llm:
            report |= {"synthetic": bool(synthetic), "engine": llm.engine.summary}
            later = 2 * turns + bool(folder)
            conversation = Conversation(llm.engine.context, first, later, new_tokens, reply_tokens)
            for offload in [False] * (1 + turns) + [True] * turns:
                record(conversation.turn(llm.engine, offload))
        if folder:
            drop_from_page_cache(folder)
            with loaded_to_measure(settings) as llm:
                record(conversation.turn(llm.engine))
    show(report)
    if charts:
        draw([report], charts)
