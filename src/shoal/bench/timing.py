"""What the benchmarks share for driving an engine and timing it.

Times are by the wall clock between the engine's steps, so they include the host's work.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from shoal.config import SamplingParams
from shoal.core import Proposer, Request, TokenLogprobs, Update
from shoal.engine import startup
from shoal.engine.engine import Engine
from shoal.engine.graphs import Direct
from shoal.engine.runner import Runner
from shoal.errors import ShoalError
from shoal.kernels.runtime.sms import share_of_card
from shoal.progress import PREFILL_STAGE, Progress
from shoal.speculation.replay import ReplayProposer

# Laguna's recommended sampling. Greedy replies from random weights repeat one token, and equal rows
# would read fewer experts than real ones.
SAMPLED = SamplingParams(
    temperature=1, top_k=20, top_p=1, min_p=0, repetition_penalty=1, seed=0, ignore_eos=True
)

SHORT_CONTEXT, PREFILL_TOKENS = 256, 4096

_COPY_BYTES = 256 * 2**20  # several times any GPU's cache


@dataclass(frozen=True)
class Timing:
    name: str
    ms: float
    floor_ms: float | None = None
    experts: float | None = None  # that a round uses in a layer, on average


class TimedRun(NamedTuple):
    request: Request
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    rounds: list[tuple[int, float]]  # rows and milliseconds of each round but the first
    accepted: set[int]  # the numbers of accepted drafts that occurred


def random_prompt(engine: Engine, tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(engine.vocab), k=tokens)


def forget_prefixes(engine: Engine) -> None:
    while engine._scheduler.prefixes.drop_one():
        pass


def timed_run(
    engine: Engine, request: Request, on_update: Callable[[Update], None] = lambda _: None
) -> TimedRun:
    """Run one request on an idle engine. `on_update` may raise a ShoalError to cancel it."""
    run, before, drafted = TimedRun(request, [], [], [], set()), 0.0, 0
    engine.submit(request)
    try:
        while engine.busy:
            for update in engine.step():
                if update.error:
                    raise update.error
                now, stats = time.perf_counter(), request.stats
                if run.tokens and not update.finish_reason:
                    run.rounds.append((1 + stats.drafted - drafted, 1e3 * (now - before)))
                before, drafted = now, stats.drafted
                run.tokens.extend(update.tokens)
                run.logprobs.extend(update.logprobs)
                run.accepted.add(update.accepted)
                on_update(update)
    except ShoalError:
        engine.cancel(request)
        raise
    return run


def read_prompt(engine: Engine, prompt: list[int], progress: Progress) -> float:
    """Prefill and cache a prompt, for the drafter too. Returns the seconds to the first token."""
    request = Request(
        prompt, replace(SAMPLED, max_tokens=1), proposer=ReplayProposer([], 0, engine.vocab)
    )
    timed_run(
        engine,
        request,
        lambda _: progress(PREFILL_STAGE, request.stats.prefilled_tokens, len(prompt)),
    )
    return request.stats.first_token_s


@dataclass(eq=False)
class TimedRequest:
    request: Request
    sent_at: float
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    arrivals: dict[float, int] = field(default_factory=dict)  # the tokens that came at each time
    finished: bool = False

    @property
    def first_token_s(self) -> float:
        return min(self.arrivals) - self.sent_at


class Client:
    """Runs several requests at once, and notes when each one's tokens arrive."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._open: dict[Request, TimedRequest] = {}

    def text(self, tokens: int, name: str) -> list[int]:
        """Random tokens. Texts of one `name` start alike, whatever their lengths."""
        return random.Random(name).choices(range(self.engine.vocab), k=tokens)

    def send(
        self, prompt: Sequence[int], max_tokens: int, proposer: Proposer | None, *, seed: int = 0,
        reuse: bool = True, logprobs: int | None = None,
    ) -> TimedRequest:  # fmt: skip
        """Submit a request that is sampled like `SAMPLED`."""
        params = replace(SAMPLED, seed=seed, max_tokens=max_tokens, logprobs=logprobs)
        call = TimedRequest(
            Request(prompt, params, proposer=proposer, reuse=reuse), time.perf_counter()
        )
        self.engine.submit(call.request)
        self._open[call.request] = call
        return call

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Step the engine until the condition holds or every request has ended."""
        while self.engine.busy and not until():
            updates, now = self.engine.step(), time.perf_counter()
            for update in updates:
                if update.error:
                    raise update.error
                call = self._open[update.request]
                call.tokens += update.tokens
                call.logprobs += update.logprobs
                if update.tokens:
                    call.arrivals[now] = call.arrivals.get(now, 0) + len(update.tokens)
                if update.finish_reason:
                    self._open.pop(update.request).finished = True

    def hang_up(self) -> None:
        while self._open:
            self.engine.cancel(self._open.popitem()[0])


def device_name(device: torch.device) -> str:
    return startup.device_name(device) + share_of_card()


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written a second, in the best of a few large copies."""
    source = torch.randint(0, 255, (_COPY_BYTES,), dtype=torch.uint8, device=device)
    target, copies, seconds = torch.empty_like(source), 20 if device == "cuda" else 1, []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        seconds.append((time.perf_counter() - began) / copies)
    return 2 * _COPY_BYTES / min(seconds)


@contextmanager
def without_graphs(runner: Runner) -> Iterator[None]:
    """Launch each kernel of a round from Python, so that wrappers around operations run."""
    launcher, runner.launcher = runner.launcher, Direct(runner.round_without_graph, runner.device)
    try:
        yield
    finally:
        runner.launcher = launcher
