"""`shoal bench recall`: what approximate KV settings cost in quality."""

from __future__ import annotations

import gc
import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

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
from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note
from shoal.config import Settings
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.bench.recall import RecallResults, RecallTasks


@with_settings
def recall(
    settings: Settings,
    compare: Annotated[
        list[str] | None,
        typer.Option(
            help='KV flags to test, as in "--kv-bits 4 --attend 1/8", where a fraction is of each '
            "length. May be repeated. Default: the flags of the command."
        ),
    ] = None,
    lengths: Annotated[
        str, typer.Option(help="Tokens of context. Those beyond the model's are skipped.")
    ] = "4k,8k,64k",
    kinds: Annotated[
        str,
        typer.Option(
            help="Kinds of needle test to run. mid-prompt tests prefill, from 4k tokens up; "
            "the others test decoding."
        ),
    ] = "one,several,distractors,mid-prompt",
    depths: Annotated[int, typer.Option(min=1, help="Evenly spaced places for facts.")] = 5,
    trials: Annotated[
        int, typer.Option(min=1, help="Facts of each kind at each depth; for mid-prompt, prompts.")
    ] = 2,
    passages: Annotated[int, typer.Option(min=0, help="Texts for KL at each length.")] = 4,
    sms: Sms = None,
    json_file: JsonFile = None,
    charts: ChartFile = None,
) -> None:
    """Test KV settings against exact attention: planted facts by depth and length, and KL."""
    from shoal.bench import haystacks
    from shoal.bench.recall import (
        EXACT,
        draw,
        make_tasks,
        parse_flags,
        score,
        settings_at,
        show,
        totals,
    )

    wanted = reports.parse_lengths(lengths, shortest=256)
    chosen_kinds = list(dict.fromkeys(kind.strip() for kind in kinds.split(",")))
    known = (*haystacks.KINDS, haystacks.MID_PROMPT)
    if not set(chosen_kinds) <= set(known):
        raise ShoalError(f"--kinds is {kinds!r}. Use any of {','.join(known)}.")
    if haystacks.MID_PROMPT in chosen_kinds and wanted[0] < haystacks.MIN_MID_PROMPT_TOKENS:
        needs = f"Mid-prompt questions need {haystacks.MIN_MID_PROMPT_TOKENS:,} tokens"
        if len(chosen_kinds) == 1:
            raise ShoalError(f"{needs}, and one of --lengths is {wanted[0]:,}. Raise it.")
        note(f"{needs}, so shorter lengths go without.")
    if depths > haystacks.MAX_DEPTHS:
        raise ShoalError(f"--depths is {depths}. Use at most {haystacks.MAX_DEPTHS}.")
    variants = [reports.kv_flags(settings) | parse_flags(text) for text in compare or [""]]
    for flags in variants:
        settings_at(settings, flags, wanted[0])  # to refuse bad values before anything is loaded
    reports.check_outputs(json_file, charts)

    from shoal.models.opening import open_model
    from shoal.text.tokenizer import Tokenizer

    # The replies are teacher-forced, so a drafter would only take memory.
    settings = replace(on_device(settings), draft="none")
    use_sms(settings, sms)
    with ProgressDisplay() as progress:
        checkpoint = open_model(settings.model, progress)
    context = settings.context_tokens or checkpoint.spec.max_context
    source = haystacks.Haystacks(Tokenizer(checkpoint.text))
    places = haystacks.depths_of(depths)
    tasks_by_length = [
        make_tasks(source, length, chosen_kinds, places, trials=trials, passages=passages)
        for length in lengths_that_fit(wanted, context)
    ]
    report: dict[str, Any] = {
        "bench": "recall",
        "model": checkpoint.name,
        "python": platform.python_version(),
        "runs": [],
    }
    exact: dict[int, RecallResults] = {}
    runs = [("exact", replace(settings, context=tasks_by_length[-1].length), EXACT)]
    runs += [(reports.as_label(flags), settings, flags) for flags in variants]
    for label, base, flags in runs:
        run: dict[str, Any] = {"label": label, "lengths": []}
        report["runs"].append(run)
        for tasks, results, summary in _evaluate_all(base, flags, tasks_by_length):
            row = score(tasks, results, exact.setdefault(tasks.length, results))
            run["lengths"].append({"engine": summary, **row})
            run |= totals(run["lengths"])
            reports.save(report, json_file)
            parts = {"facts": row, "in mid-prompt": row.get("mid_prompt", {})}
            counts = [
                f"{p['found']} of {p['asked']} {n}" for n, p in parts.items() if p.get("asked")
            ]
            note(f"{label} at {tasks.length:,} tokens: {', '.join(counts)}")
    show(report)
    if charts:
        draw([report], charts)


def _evaluate_all(
    settings: Settings, flags: dict[str, str], tasks_by_length: Sequence[RecallTasks]
) -> Iterator[tuple[RecallTasks, RecallResults, str]]:
    """Run the tasks of each length, loading one engine for the lengths that share settings."""
    from shoal.bench.recall import evaluate, settings_at

    groups: dict[Settings, list[RecallTasks]] = {}
    for tasks in tasks_by_length:
        groups.setdefault(settings_at(settings, flags, tasks.length), []).append(tasks)
    for each, group in groups.items():
        display = ProgressDisplay()
        with loaded_without_disk(each, display) as llm:
            if llm.engine.context < group[-1].length:
                raise ShoalError(
                    f"With {reports.as_label(flags)}, only {llm.engine.context:,} tokens of "
                    "context fit. Lower --lengths, or free some memory."
                )
            for tasks in group:
                done = partial(display, f"Testing at {tasks.length:,} tokens")
                yield tasks, evaluate(llm.engine, tasks, done), llm.engine.summary
        gc.collect()  # frees this engine, since the next plans for the memory that is free
