"""`shoal bench load`: what concurrent requests cost one another, and whether replies change.

A level is a number of requests that run together. Each has its own random prompt, so they share no
page. The first level's prompt starts like the one of the pause test, which saves a long prefill.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from shoal.bench.acceptance import RealisticReplay
from shoal.bench.reports import Report, show_table
from shoal.bench.timing import Client, TimedRequest, forget_prefixes
from shoal.core import NoDrafts
from shoal.engine.engine import Engine
from shoal.errors import ShoalError
from shoal.speculation.replay import ReplayProposer

USUAL_TOKENS, SHORT_TOKENS, CHECKED_TOKENS = 200_000, 256, 30_000
_STREAM_TOKENS = 4096  # at most, for a reply that has to outlast a prefill
_CHECKED_REPLY = 32

_BLUE, _GREY = "#1f6fb2", "#8a929b"


def measure(
    engine: Engine, levels: Sequence[int], tokens: int | None, reply: int, drafts: int,
    done: Callable[[str, Report], None],
) -> Report:  # fmt: skip
    """`levels` are numbers of requests, ascending. `tokens` is their prompts' length together.

    `done` is told of each stage, with the figures so far.
    """
    largest = levels[-1]
    room, fewest = engine.context - largest * reply, 2 * largest
    tokens = tokens or max(min(USUAL_TOKENS, room), fewest)
    if not fewest <= tokens <= room:
        raise ShoalError(
            f"{largest} requests cannot share {tokens:,} prompt tokens and write {reply:,} each in "
            f"a context of {engine.context:,}. Change --tokens, --reply-tokens or --context."
        )
    load = _Load(Client(engine), reply, drafts, short=min(SHORT_TOKENS, tokens // largest))
    figures: Report = {"engine": engine.summary, "drafts": drafts, "long": [], "pause": None}
    figures["short"] = [load.short_level(requests) for requests in levels]
    done("Timed: short requests", figures)
    figures["same_as_alone"] = load.same_as_alone(largest, min(CHECKED_TOKENS, tokens))
    done("Compared: replies under load and alone", figures)
    if largest > 1:
        figures["pause"] = load.pause(largest - 1, tokens)
        done("Timed: pauses during a long prefill", figures)
    for requests in levels:
        figures["long"].append(load.long_level(requests, tokens // requests))
        done(f"Timed: {requests} x {tokens // requests:,} tokens", figures)
    return figures


class _Load:
    def __init__(self, client: Client, reply: int, drafts: int, short: int) -> None:
        self._client, self._reply, self._drafts, self._short = client, reply, drafts, short

    def short_level(self, requests: int) -> Report:
        calls = [self._stream(number, self._reply) for number in range(requests)]
        self._client.run()
        return {"requests": requests, "prompt_tokens": self._short, "plain": _speed(calls)}

    def long_level(self, requests: int, tokens: int) -> Report:
        """Time plain replies, and then the same replies with drafts replayed from them.

        Both start from the same cached prefixes, so their tokens are equal.
        """
        client, spec = self._client, self._client.engine.runner.target.spec
        prompts = [client.text(tokens, f"long {number}") for number in range(requests)]
        for prompt in prompts:
            client.send(prompt, 1, ReplayProposer([], 0, spec.vocab))
        client.run()
        plain = [client.send(p, self._reply, NoDrafts(), seed=i) for i, p in enumerate(prompts)]
        client.run()
        drafted = [
            client.send(
                p, self._reply, RealisticReplay(p + call.tokens, self._drafts, spec, i), seed=i
            )
            for i, (p, call) in enumerate(zip(prompts, plain, strict=True))
        ]
        client.run()
        # These prefixes are longer than the next level's, so the cache would keep them instead.
        forget_prefixes(client.engine)
        speeds = {"plain": _speed(plain), "drafted": _speed(drafted)}
        return {"requests": requests, "prompt_tokens": tokens, **speeds}

    def pause(self, streams: int, tokens: int) -> Report:
        """Measure the longest gap in any running reply while a long, uncached prompt is read."""
        client, running = self._client, self._start_streams(streams)
        prompt = client.text(tokens, "long 0")
        cold = client.send(prompt, 1, ReplayProposer([], 0, client.engine.vocab))
        client.run(until=lambda: cold.finished)
        client.hang_up()
        began, ended = cold.sent_at, min(cold.arrivals)
        waits: list[float] = []
        for call in running:
            times = [began, *(at for at in call.arrivals if at > began)]
            waits += (b - a for a, b in pairwise(times if call.finished else [*times, ended]))
        return {
            "streams": streams,
            "prompt_tokens": tokens - cold.request.stats.cached_tokens,
            "first_token_s": cold.first_token_s,
            "longest_s": max(waits, default=0.0),
            "streams_outlasted_it": not any(call.finished for call in running),
        }

    def same_as_alone(self, requests: int, tokens: int) -> dict[str, bool]:
        """Whether replies under load equal those run alone.

        Tokens must match and, on a GPU, the bits of the top 20 log-probabilities too.
        """
        client = self._client
        together = [self._stream(number, self._reply, logprobs=20) for number in range(requests)]
        client.run()
        same = {f"{requests} short requests": all(map(self._repeats_alone, together))}
        if requests > 1:
            streams = self._start_streams(requests - 1, logprobs=20)
            prompt, reply = client.text(tokens, "checked"), min(_CHECKED_REPLY, self._reply)
            long = client.send(prompt, reply, None, reuse=False, logprobs=20)
            client.run(until=lambda: long.finished)
            client.hang_up()
            same[f"a prompt of {tokens:,} tokens"] = self._repeats_alone(long)
            same["the streams beside it"] = all(map(self._repeats_alone, streams))
        return same

    def _repeats_alone(self, call: TimedRequest) -> bool:
        prompt, seed = call.request.prompt, call.request.params.seed or 0
        send = partial(self._client.send, seed=seed, reuse=False, logprobs=20)
        alone = send(prompt, len(call.tokens), NoDrafts())
        self._client.run()
        gpu = self._client.engine.runner.device.type == "cuda"
        return alone.tokens == call.tokens and (alone.logprobs == call.logprobs or not gpu)

    def _start_streams(self, count: int, logprobs: int | None = None) -> list[TimedRequest]:
        longest = min(_STREAM_TOKENS, self._client.engine.context - self._short)
        calls = [self._stream(number, longest, logprobs) for number in range(count)]
        self._client.run(until=lambda: all(call.tokens for call in calls))
        return calls

    def _stream(self, number: int, reply: int, logprobs: int | None = None) -> TimedRequest:
        prompt = self._client.text(self._short, f"short {number}")
        return self._client.send(
            prompt, reply, NoDrafts(), seed=number, reuse=False, logprobs=logprobs
        )


def _speed(calls: Sequence[TimedRequest]) -> Report:
    """Speeds over the rounds that had all the requests, except any request's first or last."""
    first, last = max(min(c.arrivals) for c in calls), min(max(c.arrivals) for c in calls)
    rounds = [
        (ended - began, sum(call.arrivals[ended] for call in calls))
        for began, ended in pairwise(calls[0].arrivals)
        if first <= began and ended < last and all(ended in call.arrivals for call in calls)
    ]
    if not rounds:
        raise ShoalError(
            f"The {len(calls)} requests never ran together, so there is nothing to time. "
            "Raise --reply-tokens or --cache-ram, or lower --tokens."
        )
    step_s = statistics.median(seconds for seconds, _ in rounds)
    tokens = statistics.mean(tokens for _, tokens in rounds)
    return {
        "rounds": len(rounds),
        "step_ms": 1e3 * step_s,
        "tokens_a_round": tokens / len(calls),
        "each_tokens_s": tokens / len(calls) / step_s,
        "total_tokens_s": tokens / step_s,
    }


def show(figures: dict[str, Any]) -> None:
    show_table(
        ["requests", "prompt", "drafts", "step, ms", "tokens a round", "tok/s each", "in all"],
        (
            [
                str(level["requests"]),
                f"{level['prompt_tokens']:,}",
                str(figures["drafts"] if way == "drafted" else 0),
                *(f"{level[way][name]:.2f}" for name in ("step_ms", "tokens_a_round")),
                *(f"{level[way][name]:,.0f}" for name in ("each_tokens_s", "total_tokens_s")),
            ]
            for length, way in (("short", "plain"), ("long", "plain"), ("long", "drafted"))
            for level in figures[length]
        ),
    )
    print("Drafts replay a recorded reply, at the acceptance published for Laguna.")
    if pause := figures["pause"]:
        print(
            f"While {pause['prompt_tokens']:,} tokens were read, in {pause['first_token_s']:.2f} "
            f"s, no stream of {pause['streams']} paused for more than {pause['longest_s']:.3f} s."
            + ("" if pause["streams_outlasted_it"] else " But they ended before it did.")
        )
    for name, same in figures["same_as_alone"].items():
        print(f"Under load and alone, {name}: {'identical' if same else 'DIFFERENT'}.")


def draw(reports: Sequence[Report], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4 * len(reports)), layout="constrained")
    panels = {"each_tokens_s": "Each request", "total_tokens_s": "All requests"}
    for report, row in zip(reports, figure.subplots(len(reports), 2, squeeze=False), strict=True):
        levels = report["long"]
        accepted = sum(level["drafted"]["tokens_a_round"] / len(levels) for level in levels)
        ways = (
            ("plain", "plain", _GREY, -0.2),
            ("drafted", f"replayed drafts, {accepted:.1f} tokens a round", _BLUE, 0.2),
        )
        for axes, (measure, title) in zip(row, panels.items(), strict=True):
            for way, label, colour, shift in ways:
                places = [i + shift for i in range(len(levels))]
                speeds = [level[way][measure] for level in levels]
                bars = axes.bar(places, speeds, 0.4, color=colour, label=label)
                axes.bar_label(bars, fmt="{:,.0f}")
            names = [f"{level['requests']} × {level['prompt_tokens']:,}" for level in levels]
            axes.set_xticks(range(len(levels)), names)
            axes.set(title=title, xlabel="requests × prompt tokens", ylabel="tokens a second")
            axes.margins(y=0.25)
        row[0].legend(frameon=False, loc="upper right", ncols=2)
    figure.savefig(path, dpi=150)
