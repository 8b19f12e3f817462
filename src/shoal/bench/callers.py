"""The part of `shoal bench` that times whole calls of `LLM`, as a program that uses it would.

Text is decoded and the prefix cache is on. A step's time is the difference between a long reply
and a short one, over their difference in rounds, so that reading the prompt cancels out.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from shoal.bench.routing import experts_a_round
from shoal.bench.timing import (
    PREFILL_TOKENS,
    SAMPLED,
    SHORT_CONTEXT,
    Timing,
    forget_prefixes,
    random_prompt,
)
from shoal.core import NoDrafts, Proposer
from shoal.speculation.speculator import Speculator

if TYPE_CHECKING:
    from shoal.llm import LLM

PLAIN_STEP = "Through LLM: plain step"
PREFILL = f"Through LLM: prefill of {PREFILL_TOKENS:,} tokens"
OWN_DRAFTS = "Through LLM: round of {} rows, own drafts"

_FIRST_PROMPT, _FIRST_REPLY = 1024, 512
_SHORT_REPLY = 32  # longer than any round here, so that both replies end in the same short rounds
_MORE_STEPS, _MORE_ROUNDS = 256, 64  # tokens that the long reply adds, without and with drafts
_COUNTED_TOKENS = 8  # of the reply whose experts are counted, besides a round's rows

MakeProposer = Callable[[Sequence[int]], Proposer | None]
"""From a prompt. None leaves the choice of drafts to the model's settings."""


class _Call(NamedTuple):
    ms: float
    rounds: int  # of its longest reply


def first_reply(llm: LLM) -> Iterator[Timing]:
    """The first reply of a process, with the drafts that its settings give, and then with none.

    With a random drafter, their ratio is what `auto` pays to find out that drafting loses. The
    first bears every cost of first use and the second none, so the ratio errs on the high side.
    """
    if llm.engine.context < _FIRST_PROMPT + _FIRST_REPLY:
        return
    prompt = random_prompt(llm.engine, _FIRST_PROMPT, seed=0)
    name = f"{_FIRST_REPLY} tokens after {_FIRST_PROMPT:,}"
    yield Timing(f"First reply: {name}", _call(llm, [prompt], _FIRST_REPLY, lambda _: None).ms)
    for tokens in (2, _FIRST_REPLY):  # the first captures the graphs that have no drafter
        forget_prefixes(llm.engine)
        plain = _call(llm, [prompt], tokens, _no_drafts)
    yield Timing(f"Without drafts: {name}", plain.ms)


def through_llm(
    llm: LLM, repeats: int, floor_ms: Callable[[float, bool], float]
) -> Iterator[Timing]:
    """`floor_ms` takes the experts that a round uses in a layer, and whether it drafts."""
    engine, seeds, slots = llm.engine, count(1), llm.settings.max_concurrent
    if engine.context < SHORT_CONTEXT + _SHORT_REPLY + _MORE_STEPS:
        return

    def call(requests: int, tokens: int, proposer: MakeProposer, prompt: int = 0) -> _Call:
        length = prompt or SHORT_CONTEXT
        prompts = [random_prompt(engine, length, next(seeds)) for _ in range(requests)]
        return _call(llm, prompts, tokens, proposer)

    def round_ms(requests: int, more_tokens: int, proposer: MakeProposer) -> float:
        call(requests, _SHORT_REPLY, proposer)  # captures the graphs
        times = []
        for _ in range(repeats):
            short, long = (call(requests, _SHORT_REPLY + n, proposer) for n in (0, more_tokens))
            times.append((long.ms - short.ms) / max(long.rounds - short.rounds, 1))
        return statistics.median(times)

    yield Timing(PLAIN_STEP, round_ms(1, _MORE_STEPS, _no_drafts))
    if slots > 1:
        yield Timing(f"Through LLM: {slots} requests", round_ms(slots, _MORE_STEPS, _no_drafts))
    block = engine.runner.drafter.spec.block if engine.runner.drafter else 0
    for rows in (rows for rows in (8, 16) if rows <= block):
        # What `--draft-tokens` makes. A random drafter may repeat tokens, which share experts.
        own = Speculator(block - 1, lookup=False, fixed_drafts=rows - 1).proposer
        ms = round_ms(1, _MORE_ROUNDS, own)
        experts = experts_a_round(
            engine.runner, rows, partial(call, 1, rows + _COUNTED_TOKENS, own)
        )
        yield Timing(OWN_DRAFTS.format(rows), ms, floor_ms(experts or 0, True), experts)
    if engine.context > PREFILL_TOKENS:
        waits = [call(1, 1, lambda _: None, PREFILL_TOKENS).ms for _ in range(repeats)]
        yield Timing(PREFILL, statistics.median(waits))
    forget_prefixes(engine)


def _no_drafts(_: Sequence[int]) -> Proposer:
    return NoDrafts()


def _call(llm: LLM, prompts: list[list[int]], tokens: int, proposer: MakeProposer) -> _Call:
    """`LLM.generate`, with a choice of drafts for each call, so that one load serves them all."""
    began = time.perf_counter()
    replies = llm._completions(prompts, replace(SAMPLED, max_tokens=tokens))
    for answer in replies.answers:
        answer.request.proposer = proposer(answer.request.prompt)
    replies.run()
    rounds = max(answer.output.stats.rounds for answer in replies.answers)
    return _Call(1e3 * (time.perf_counter() - began), rounds)
