"""`shoal bench`: the times of steps, rounds and prefill, beside the least that they could take.

That floor is the bytes of weights that a round must read, divided by the memory's bandwidth.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from shoal.bench.acceptance import RealisticReplay
from shoal.bench.ahead import launching_ahead
from shoal.bench.cards import weight_bytes
from shoal.bench.reports import show_table
from shoal.bench.routing import experts_a_round
from shoal.bench.timing import (
    PREFILL_TOKENS,
    SAMPLED,
    SHORT_CONTEXT,
    TimedRun,
    Timing,
    forget_prefixes,
    random_prompt,
    timed_run,
)
from shoal.checkpoint.contents import Checkpoint
from shoal.config import SamplingParams
from shoal.core import NoDrafts, Proposer, Request
from shoal.engine.engine import Engine
from shoal.errors import ShoalError
from shoal.speculation.replay import ReplayProposer

DRAFT_CONTEXTS = (1024, 32768)
_REPLY_TOKENS, _CHECKED_TOKENS = 128, 1000


class Timer:
    def __init__(
        self, engine: Engine, checkpoint: Checkpoint, bandwidth: float, repeats: int
    ) -> None:
        self._engine, self._checkpoint = engine, checkpoint
        self._bandwidth, self._repeats = bandwidth, repeats
        self._context = min(SHORT_CONTEXT, engine.context // 2)

    def rounds(self) -> Iterator[Timing]:
        drafter = self._engine.runner.drafter is not None
        for name, params in (("greedy", replace(SAMPLED, temperature=0)), ("sampled", SAMPLED)):
            yield self._round(f"Plain step, {name}", 1, params, drafts=False)
        for rows in (8, 16):
            yield self._round(f"Verify only, {rows} rows", rows, SAMPLED, drafts=False)
            if drafter:
                yield self._round(f"Whole round, {rows} rows", rows, SAMPLED, drafts=True)

    def drafting(self) -> Iterator[Timing]:
        drafter = self._engine.runner.drafter is not None
        for context in DRAFT_CONTEXTS:
            if drafter and context + _REPLY_TOKENS <= self._engine.context:
                yield Timing(f"Draft at {context:,} tokens", self._draft_ms(context))

    def prefill(self) -> Iterator[Timing]:
        if self._engine.context > PREFILL_TOKENS:
            params, proposer = replace(SAMPLED, max_tokens=1), ReplayProposer([], 0, 2)
            seconds = [
                self._run(
                    self._prompt(PREFILL_TOKENS, seed), params, proposer
                ).request.stats.first_token_s
                for seed in range(self._repeats)
            ]
            yield Timing(f"Prefill of {PREFILL_TOKENS:,} tokens", 1e3 * statistics.median(seconds))

    def drafting_changes_nothing(self) -> Iterator[tuple[str, bool]]:
        """Whether greedy and sampled replies are the same with drafts as without.

        Tokens must match and, on a GPU, the bits of the top 20 log-probabilities too.
        """
        prompt, gpu = self._prompt(self._context, 0), self._engine.runner.device.type == "cuda"
        for name, temperature in (("greedy", 0), ("seeded", 1)):
            tokens = _CHECKED_TOKENS if gpu else _REPLY_TOKENS
            params = replace(SAMPLED, temperature=temperature, max_tokens=tokens, logprobs=20)
            plain = self._run(prompt, params, NoDrafts())
            drafted = self._run(
                prompt, params, ReplayProposer(prompt + plain.tokens, 15, self._engine.vocab)
            )
            same = plain.tokens == drafted.tokens and (
                plain.logprobs == drafted.logprobs or not gpu
            )
            lengths = f"{len(drafted.accepted)} of 16 accepted lengths"
            yield f"{len(plain.tokens):,} {name} tokens, {lengths}", same

    def _round(self, name: str, rows: int, params: SamplingParams, drafts: bool) -> Timing:
        params, times = replace(params, max_tokens=_REPLY_TOKENS), []
        for seed in range(self._repeats):
            prompt = self._prompt(self._context, seed)
            replay = self._replayer(prompt, params, rows)
            request = Request(prompt, params, proposer=replay(drafts), reuse=False)
            with launching_ahead(self._engine, request):
                times += [ms for n, ms in timed_run(self._engine, request).rounds if n == rows]
        short = partial(self._run, prompt, replace(params, max_tokens=3 * rows), replay(False))
        experts = experts_a_round(self._engine.runner, rows, short)
        return Timing(name, statistics.median(times), self.floor_ms(experts or 0, drafts), experts)

    def floor_ms(self, experts: float, drafts: bool) -> float:
        """Of a round that uses `experts` routed experts in each layer."""
        drafter_bytes = self._engine.memory()["drafter"] if drafts else 0
        return 1e3 * weight_bytes(self._checkpoint, experts, drafter_bytes) / self._bandwidth

    def _draft_ms(self, context: int) -> float:
        """The time that the drafter adds to a round of 16 rows, from pairs of equal rounds."""
        prompt, params = self._prompt(context, 0), replace(SAMPLED, max_tokens=_REPLY_TOKENS)
        # Cache the prompt first, so that no long prefill separates the two runs of a pair.
        self._run(prompt, replace(params, max_tokens=1), ReplayProposer([], 0, 2), reuse=True)
        replay, added = self._replayer(prompt, params, 16, reuse=True), []
        for _ in range(self._repeats):
            whole, verify = (self._run(prompt, params, replay(d), True) for d in (True, False))
            if len(whole.rounds) != len(verify.rounds):
                raise ShoalError(
                    "Two replies that should be alike were not, as when only one finds its prompt "
                    "in the cache. Raise --cache-ram, or set it to 0."
                )
            added += [a - b for (_, a), (_, b) in zip(whole.rounds, verify.rounds, strict=True)]
        forget_prefixes(self._engine)
        return statistics.median(added)

    def _replayer(
        self, prompt: list[int], params: SamplingParams, rows: int, reuse: bool = False
    ) -> Callable[[bool], Proposer]:
        """Record a plain reply, and return a maker of proposers that replay it as drafts."""
        if rows == 1:
            return lambda _: NoDrafts()
        reply = self._run(prompt, params, NoDrafts(), reuse).tokens

        def replay(uses_drafter: bool) -> Proposer:
            proposer = RealisticReplay(prompt + reply, rows - 1, self._checkpoint.spec)
            proposer.uses_drafter = uses_drafter
            return proposer

        return replay

    def _prompt(self, tokens: int, seed: int) -> list[int]:
        return random_prompt(self._engine, tokens, seed)

    def _run(
        self, prompt: list[int], params: SamplingParams, proposer: Proposer, reuse: bool = False
    ) -> TimedRun:
        return timed_run(self._engine, Request(prompt, params, proposer=proposer, reuse=reuse))


def show(report: dict[str, Any]) -> None:
    numbers = (Column(title, justify="right") for title in ("ms", "floor, ms", "experts a layer"))
    table = Table("", *numbers, box=None)
    for figure in report["figures"]:
        cells = zip((figure["ms"], figure["floor_ms"], figure["experts"]), (3, 2, 1), strict=True)
        table.add_row(figure["name"], *("" if x is None else f"{x:.{n}f}" for x, n in cells))
    Console().print(table)
    if ratio := report["first_reply_ratio"]:
        print(f"The first reply took {ratio:.3f} times as long as without drafts.")
    print(f"Start to first token {report['start_to_first_token_s']:.1f} s.")
    print(f"Copy bandwidth {report['copy_gb_s']:,.0f} GB/s.")
    for name, same in report["same_with_drafts"].items():
        print(f"With and without drafts, {name}: {'identical' if same else 'DIFFERENT'}.")
    if report["synthetic"]:
        print("The weights are random: times are true, and say nothing of acceptance.")
    if "peer" in report:
        _show_peer(report["peer"], {figure["name"]: figure["ms"] for figure in report["figures"]})


def _show_peer(peer: dict[str, Any], ours: dict[str, float]) -> None:
    print(f"\n{peer['name']} {peer['version']}, in this run: llama-bench {peer['flags']}")
    show_table(
        ["", "shoal, ms", f"{peer['name']}, ms", "shoal's speed-up"],
        (
            [name, f"{ours[name]:.2f}", f"{peer['ms'][name]:.2f}", f"{ratio:.2f}x"]
            for name, ratio in peer["ratios"].items()
        ),
    )
    print(*peer["caveats"], sep="\n")
