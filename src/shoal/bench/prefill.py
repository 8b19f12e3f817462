"""`shoal bench prefill`: how long a caller of `LLM` waits for the first token.

Times are of whole calls, with the prefix cache on. So unlike `shoal bench context`'s, which the
engine takes, they include checking the prompt, and saving it for the next turn.
"""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shoal.bench.reports import Report, show_table
from shoal.bench.timing import SAMPLED, forget_prefixes
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.llm import LLM

REPEAT_SECONDS = 4.0  # no repeat starts once a figure has taken this long

_FIRST_TOKENS = 64  # the first request shows first-use costs, which a long prompt would hide
_ONE_TOKEN = replace(SAMPLED, max_tokens=1)


class Turns(NamedTuple):
    """Turns that each add `new` tokens to a conversation, which starts with `cached`."""

    cached: int
    new: int


class Wait(NamedTuple):
    seconds: float
    cached_tokens: int
    read_tokens: int  # the rest of the prompt


def measure(
    llm: LLM, lengths: Sequence[int], turns: Turns | None, repeats: int
) -> Iterator[dict[str, Any]]:
    """Time the first request, cold prompts of each length in ascending order, and the turns.

    The turns continue the start of the shortest cold prompt that is long enough, if there is one,
    so that it is not read twice.
    """
    rng = random.Random(0)

    def text(tokens: int) -> list[int]:
        return rng.choices(range(llm.engine.vocab), k=tokens)

    def time_turns(turns: Turns, prompt: list[int]) -> dict[str, Any]:
        _wait(llm, prompt)  # leaves a prefix that ends here
        waits: list[Wait] = []
        while _wants_more(waits, repeats):
            prompt = prompt + text(turns.new)
            waits.append(_wait(llm, prompt))
        if not all(wait.cached_tokens for wait in waits):
            raise ShoalError(
                f"The prompt of {turns.cached:,} tokens was not kept for the next turn. "
                "Raise --cache-ram."
            )
        return _row("turn", turns.new, waits) | {"after": turns.cached}

    first = min(lengths[0], _FIRST_TOKENS)
    yield _row("first", first, [_wait(llm, text(first))])
    for length in lengths:
        forget_prefixes(llm.engine)  # or the time would include evicting the shorter prompts
        waits: list[Wait] = []
        while _wants_more(waits, repeats):
            prompt = text(length)
            waits.append(_wait(llm, prompt))
        yield _row("cold", length, waits)
        if turns and turns.cached <= length:
            yield time_turns(turns, prompt[: turns.cached])
            turns = None
    if turns:
        yield time_turns(turns, text(turns.cached))


def _wants_more(waits: Sequence[Wait], repeats: int) -> bool:
    return len(waits) < repeats and sum(wait.seconds for wait in waits) < REPEAT_SECONDS


def _wait(llm: LLM, prompt: list[int]) -> Wait:
    if (device := llm.engine.runner.device).type == "cuda":
        torch.cuda.synchronize(device)  # the request finds the card idle
    began = time.perf_counter()
    cached = llm.generate(prompt, _ONE_TOKEN).stats.cached_tokens
    return Wait(time.perf_counter() - began, cached, len(prompt) - cached)


def _row(kind: str, tokens: int, waits: Sequence[Wait]) -> dict[str, Any]:
    return {
        "kind": kind,
        "tokens": tokens,
        "first_token_s": statistics.median(wait.seconds for wait in waits),
        "runs": [wait._asdict() for wait in waits],
    }


def describe(row: dict[str, Any]) -> str:
    if row["kind"] == "turn":
        return f"{row['tokens']:,} new tokens on {row['after']:,}"
    return f"{row['tokens']:,} tokens, {'cold' if row['kind'] == 'cold' else 'the first request'}"


def show(report: Report) -> None:
    rows = []
    for row in report["prompts"]:
        times = [run["seconds"] for run in row["runs"]]
        figures = (f"{1e3 * s:,.1f}" for s in (row["first_token_s"], min(times), max(times)))
        rows.append([describe(row), *figures, str(len(times))])
    show_table(["prompt", "first token, ms", "least", "most", "runs"], rows)
    peak, plan = report["peak_bytes"], report["plan_bytes"]
    measured = f"{peak / 2**30:.2f} GiB ({peak / plan - 1:+.1%})" if peak else "not known"
    print(f"Memory: {plan / 2**30:.2f} GiB planned; the GPU's peak is {measured}.")
