"""`shoal bench recall`: what approximate attention costs in lost facts and in KL divergence.

Replies are teacher-forced through decode rounds, to measure what decoding loses. They follow the
prompt's end, which even a fast prefill reads exactly. So to measure what prefill loses, other
prompts hold questions and answers in their middle, and are scored.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shoal.bench import reports
from shoal.bench.haystacks import (
    MID_PROMPT,
    MIN_MID_PROMPT_TOKENS,
    Fact,
    Haystacks,
    MidPromptTask,
    NeedleTask,
    Passage,
)
from shoal.bench.timing import forget_prefixes, timed_run, without_graphs
from shoal.config import SamplingParams, Settings
from shoal.core import DraftBlock, Request, TokenLogprobs
from shoal.engine.engine import Engine
from shoal.errors import ShoalError
from shoal.kernels.batch import Activations

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage
    from numpy.typing import NDArray


EXACT = {"kv_bits": "16", "attend": "all", "prefill": "exact", "kv_pool": "auto"}


class RecallTasks(NamedTuple):
    """The prompts of one length."""

    length: int
    needles: list[NeedleTask]
    passages: list[Passage]
    mid_prompts: Sequence[MidPromptTask] = ()


class RecallResults(NamedTuple):
    found: list[bool]  # for each fact of each needle task
    logprobs: list[Tensor]  # for each passage: [tokens, vocab]
    mid_prompt: RecallResults | None = None  # the same, for each answer and each mid-prompt task


def make_tasks(
    haystacks: Haystacks, length: int, kinds: Sequence[str], depths: Sequence[float], *,
    trials: int, passages: int,
) -> RecallTasks:  # fmt: skip
    needles = [
        needle
        for kind in kinds
        if kind != MID_PROMPT
        for seed in range(trials)
        for needle in haystacks.needles(kind, length, depths, seed)
    ]
    mid_prompts = trials if MID_PROMPT in kinds and length >= MIN_MID_PROMPT_TOKENS else 0
    return RecallTasks(
        length,
        needles,
        [haystacks.passage(length, seed) for seed in range(passages)],
        [haystacks.mid_prompt(length, seed) for seed in range(mid_prompts)],
    )


def evaluate(
    engine: Engine, tasks: RecallTasks, done: Callable[[int, int], None] = lambda *_: None
) -> RecallResults:
    """Run the tasks. A fact is found if the model's likeliest tokens spell its whole code."""
    middle = RecallResults([], [])
    results, replied = RecallResults([], [], middle), len(tasks.needles) + len(tasks.passages)
    total = replied + len(tasks.mid_prompts)
    for count, needle in enumerate(tasks.needles):
        done(count, total)
        forget_prefixes(engine)  # two haystacks may start alike, and none may reuse another
        for _, reply, digits in needle.questions:
            chosen = likeliest(engine, needle.prompt, reply)
            results.found.append(bool(digits) and all(chosen[i] == reply[i] for i in digits))
    for count, passage in enumerate(tasks.passages, len(tasks.needles)):
        done(count, total)
        results.logprobs.append(distributions(engine, *passage))
    for count, task in enumerate(tasks.mid_prompts, replied):
        done(count, total)
        predicted, logprobs = predictions(engine, task.prompt, task.kl_positions)
        for _, digits in task.answers:
            middle.found.append(bool(digits) and all(predicted[i] for i in digits))
        middle.logprobs.append(logprobs)
    done(total, total)
    return results


def score(tasks: RecallTasks, results: RecallResults, exact: RecallResults) -> dict[str, Any]:
    """Compare results with those of exact attention. KL is KL(exact || these), in nats."""
    asked = [(needle.kind, each.fact) for needle in tasks.needles for each in needle.questions]
    row = {"length": tasks.length, **_compare(asked, results, exact)}
    if tasks.mid_prompts:
        assert results.mid_prompt and exact.mid_prompt
        asked = [(MID_PROMPT, each.fact) for task in tasks.mid_prompts for each in task.answers]
        row["mid_prompt"] = _compare(asked, results.mid_prompt, exact.mid_prompt)
    return row


def _compare(
    asked: Sequence[tuple[str, Fact]], results: RecallResults, exact: RecallResults
) -> dict[str, Any]:
    facts = [
        {"kind": kind, "depth": fact.depth, "found": found, "exact_found": exact_found}
        for (kind, fact), found, exact_found in zip(asked, results.found, exact.found, strict=True)
    ]
    pairs = list(zip(exact.logprobs, results.logprobs, strict=True))
    passages = [
        {
            "positions": len(p),
            "kl": torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(1).mean().item(),
            "top1": (p.argmax(1) == q.argmax(1)).float().mean().item(),
        }
        for p, q in pairs
    ]
    row = {"facts": facts, "passages": passages}
    return {**totals([row]), **row}


def totals(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Totals over rows of `score`. `kept` counts facts that exact attention found too."""
    facts = [fact for row in rows for fact in row["facts"]]
    passages = [passage for row in rows for passage in row["passages"]]
    exact_found = sum(fact["exact_found"] for fact in facts)
    kept = sum(fact["found"] and fact["exact_found"] for fact in facts)
    middles = [row["mid_prompt"] for row in rows if "mid_prompt" in row]
    return {
        "asked": len(facts),
        "found": sum(fact["found"] for fact in facts),
        "exact_found": exact_found,
        "kept": kept,
        "kept_share": kept / exact_found if exact_found else None,
        **{
            name: sum(passage[name] for passage in passages) / len(passages) if passages else None
            for name in ("kl", "top1")
        },
        **({"mid_prompt": totals(middles)} if middles else {}),
    }


class _ForcedReply:
    """A constraint that allows only one reply, and a proposer that drafts it.

    Every draft is then accepted, so each row of a round gives one position's distribution.
    """

    uses_drafter = False
    wanted = 15

    def __init__(self, reply: Sequence[int]) -> None:
        self._left = list(reply)

    def fill_masks(self, drafts: Sequence[int], masks: NDArray[np.int32]) -> int:
        masks[:] = 0
        for mask, token in zip(masks.view("uint32"), self._left, strict=False):
            mask[token // 32] = 1 << token % 32
        return len(drafts)

    def advance(self, tokens: Sequence[int]) -> None:
        del self._left[: len(tokens)]

    def propose(
        self, tokens: Sequence[int], block: DraftBlock, verified: int, accepted: int
    ) -> list[int]:
        return self._left[: self.wanted]


def likeliest(engine: Engine, prompt: Sequence[int], reply: Sequence[int]) -> list[int]:
    """At each position of the reply, the token that the model would have chosen.

    The prompt is cached, for other replies to start from.
    """
    return [entry.top[0][0] for entry in _force(engine, prompt, reply, alternatives=1, reuse=True)]


def distributions(engine: Engine, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
    """The model's log-probabilities at each position of the reply: [reply, vocab], on the CPU."""
    keeping = _keeping_logprobs(engine, range(len(reply)), len(reply))
    with keeping as rows, without_graphs(engine.runner):
        _force(engine, prompt, reply, alternatives=0, reuse=False)
    return torch.cat(rows)


def predictions(
    engine: Engine, prompt: Sequence[int], positions: Sequence[int]
) -> tuple[list[bool], Tensor]:
    """Score a prompt, which reads it as prefill does.

    Gives whether each token was the model's likeliest, and the log-probabilities with which it
    predicted those at `positions`: [positions, vocab], on the CPU.
    """
    with _keeping_logprobs(engine, [i - 1 for i in positions], len(prompt) - 1) as rows:
        scored = timed_run(engine, Request.scoring(prompt, alternatives=1)).logprobs
    hits = [entry.top[0][0] == token for entry, token in zip(scored, prompt[1:], strict=True)]
    return [False, *hits], torch.cat(rows)


@contextmanager
def _keeping_logprobs(engine: Engine, wanted: Sequence[int], total: int) -> Iterator[list[Tensor]]:
    """Of the next `total` rows of logits that the model computes, collect the `wanted` ones."""
    target, kept, seen = engine.runner.target, list[Tensor](), 0
    logits = target.logits

    def keeping(states: Activations) -> Tensor:
        nonlocal seen
        computed = logits(states)
        if rows := [row - seen for row in wanted if seen <= row < seen + len(computed)]:
            kept.append(computed[rows].log_softmax(1, dtype=torch.float32).cpu())
        seen += len(computed)
        return computed

    vars(target)["logits"] = keeping
    try:
        yield kept
    finally:
        del vars(target)["logits"]
    assert seen == total


def _force(
    engine: Engine, prompt: Sequence[int], reply: Sequence[int], alternatives: int, reuse: bool
) -> list[TokenLogprobs]:
    params = SamplingParams(
        temperature=0, max_tokens=len(reply), ignore_eos=True, logprobs=alternatives
    )
    forced = _ForcedReply(reply)
    run = timed_run(engine, Request(prompt, params, forced, proposer=forced, reuse=reuse))
    assert run.tokens == list(reply)
    return run.logprobs


def parse_flags(text: str) -> dict[str, str]:
    words = text.replace("=", " ").split()
    names = [word.removeprefix("--").replace("-", "_") for word in words[::2]]
    if len(words) % 2 or not set(names) <= set(reports.KV_SETTINGS):
        allowed = ", ".join(f"--{name.replace('_', '-')}" for name in reports.KV_SETTINGS)
        raise ShoalError(f"--compare is {text!r}. Give any of {allowed}, each with its value.")
    return dict(zip(names, words[1::2], strict=True))


def settings_at(settings: Settings, flags: dict[str, str], length: int) -> Settings:
    """The settings with these flags. A fraction, as in `recent:1/8`, is of the length."""

    def tokens(fraction: re.Match[str]) -> str:
        return str(length * int(fraction[1]) // int(fraction[2]))

    values: dict[str, Any] = {
        name: re.sub(r"(\d{1,6})/([1-9]\d{0,5})$", tokens, value) for name, value in flags.items()
    }
    try:
        return replace(settings, **values)
    except ShoalError as error:
        if values == flags:
            raise
        raise ShoalError(f"With {reports.as_label(flags)} at {length:,} tokens, {error}") from None


def show(report: dict[str, Any]) -> None:
    runs, exact = report["runs"], report["runs"][0]
    if exact["asked"] or exact["kl"] is not None:
        _show_part("in the reply", runs)
    if "mid_prompt" in exact:
        _show_part("in mid-prompt", [_mid_prompt_part(run) for run in runs])


def _mid_prompt_part(run: dict[str, Any]) -> dict[str, Any]:
    """A run's mid-prompt figures, in the layout of a run."""
    rows = [row for row in run["lengths"] if "mid_prompt" in row]
    lengths = [{"length": row["length"], **row["mid_prompt"]} for row in rows]
    return {"label": run["label"], "lengths": lengths, **totals(lengths)}


def _show_part(title: str, runs: Sequence[dict[str, Any]]) -> None:
    rows = []
    for run in runs:
        parts = [(f"{row['length']:,}", row) for row in run["lengths"]]
        parts += [("all", run)] if len(parts) > 1 else []
        for index, (length, row) in enumerate(parts):
            rows.append([
                "" if index else run["label"],
                length,
                f"{row['found']} of {row['asked']}",
                f"{row['kept']} of {row['exact_found']}",
                reports.percent(row["kept_share"]),
                "-" if row["kl"] is None else f"{row['kl']:.4f}",
                reports.percent(row["top1"]),
            ])  # fmt: skip
    reports.show_table([title, "tokens", "facts", "of exact's", "%", "KL", "% top-1"], rows)
    if not runs[0]["found"]:
        print("Exact attention found no fact, so only KL and top-1 say anything.")


def draw(reports: Sequence[dict[str, Any]], path: Path) -> None:
    """Draw a heat map of the facts found, for each setting and each kind of needle task."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    runs = [run for report in reports for run in report["runs"]]
    facts = [fact for run in runs for row in run["lengths"] for fact in _charted_facts(row)]
    kinds = list(dict.fromkeys(fact["kind"] for fact in facts))
    depths = {kind: sorted({f["depth"] for f in facts if f["kind"] == kind}) for kind in kinds}
    lengths = sorted({row["length"] for run in runs for row in run["lengths"]})
    width, height = max(2.4, 0.7 * len(lengths)), 0.7 + 0.3 * max(map(len, depths.values()))
    figure = Figure(
        figsize=(1.5 + width * len(runs), 1 + height * len(kinds)), layout="constrained"
    )
    grid = figure.subplots(len(kinds), len(runs), sharex=True, sharey="row", squeeze=False)
    for kind, panels in zip(kinds, grid, strict=True):
        for run, panel in zip(runs, panels, strict=True):
            image = _heat_map(panel, run, kind, depths[kind], lengths)
        panels[0].set_ylabel(f"{kind}: depth")
    for run, top, bottom in zip(runs, grid[0], grid[-1], strict=True):
        kl = "" if run["kl"] is None else f"\nKL {run['kl']:.4f}"
        if "mid_prompt" in run:
            kl += f"\nKL in mid-prompt {run['mid_prompt']['kl']:.4f}"
        top.set_title(run["label"].replace(" --", "\n--") + kl, fontsize=10)
        bottom.set_xlabel("tokens of context")
    figure.colorbar(image, ax=grid, format=PercentFormatter(1), label="facts found", aspect=40)
    figure.savefig(path, dpi=150)


def _charted_facts(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A length's facts. Mid-prompt ones lie at random depths, so they are put in tenths."""
    middle = row["mid_prompt"]["facts"] if "mid_prompt" in row else []
    return [*row["facts"], *(f | {"depth": (int(10 * f["depth"]) + 0.5) / 10} for f in middle)]


def _heat_map(
    panel: Axes, run: dict[str, Any], kind: str, depths: list[float], lengths: list[int]
) -> AxesImage:
    cells: dict[tuple[int, int], list[bool]] = {}
    for row in run["lengths"]:
        for fact in (fact for fact in _charted_facts(row) if fact["kind"] == kind):
            place = depths.index(fact["depth"]), lengths.index(row["length"])
            cells.setdefault(place, []).append(fact["found"])
    fractions = [[float("nan")] * len(lengths) for _ in depths]
    for (y, x), found in cells.items():
        fractions[y][x] = sum(found) / len(found)
        colour = "white" if fractions[y][x] > 0.6 else "black"
        panel.text(x, y, f"{sum(found)}/{len(found)}", ha="center", va="center", color=colour)
    panel.set_xticks(range(len(lengths)), [f"{length / 1024:.3g}K" for length in lengths])
    panel.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    return panel.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
