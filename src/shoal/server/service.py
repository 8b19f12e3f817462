"""Takes a job to the engine and its answer back: all that the dialects have in common."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import fastapi

from shoal.chat.answer import Answer, Event, new_id
from shoal.chat.job import Job, tool_call
from shoal.chat.preparer import Preparer
from shoal.client import Subscription
from shoal.config import SamplingParams
from shoal.core import Request, TokenLogprobs, Update, check_tokens
from shoal.server import limits
from shoal.server.errors import LOADING, ApiError, log
from shoal.server.metrics import Metrics
from shoal.server.prefill_log import PrefillLog
from shoal.server.replay import Place, Replay
from shoal.server.stored import ResponseStore
from shoal.server.worker import Worker
from shoal.token_ids import TokenIds

if TYPE_CHECKING:
    from shoal.engine.engine import Engine
    from shoal.llm import LLM

KEEP_ALIVE_S = 10.0

_NO_TOOLS = (
    "A client offers tools, but this model's chat template has no place for them, so the model "
    "never sees them. Use a model that calls tools, or give a template in --chat-template."
)

T = TypeVar("T")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Defaults:
    """For what a request leaves unset. What is unset here too is the model's choice."""

    params: SamplingParams = field(default_factory=SamplingParams)
    thinking: bool | None = None

    def applied_to(self, job: Job) -> Job:
        ours, theirs = vars(self.params), vars(job.params)
        unset = {name: ours[name] for name, value in theirs.items() if value is None}
        variables = dict(job.variables)
        if variables.get("enable_thinking") is None:
            variables["enable_thinking"] = self.thinking
        return replace(job, params=replace(job.params, **unset), variables=variables)


class Encoded(NamedTuple):
    """A job with its prompt as token ids."""

    job: Job
    prompt: list[int]
    place: Place | None


class Service:
    """One model, shared by every request."""

    def __init__(
        self,
        llm: LLM,
        thinking_budget: int,
        *,
        name: str | None = None,
        defaults: Defaults | None = None,
        idle_unload_s: float | None = None,
    ) -> None:
        engine = llm.engine
        self.model = name or Path(llm.checkpoint.name).name or llm.checkpoint.name
        self.tokenizer, self.template, self.settings = llm.tokenizer, llm.template, llm.settings
        # These are copied, since they are asked for while the model is unloaded too.
        self.context, self.vocab, self.summary = engine.context, engine.vocab, engine.summary
        self.attend = llm.settings.attended and engine.runner.capacity.kv.attend
        self.exact_prefill = llm.settings.prefill == "exact"
        self.defaults = defaults or Defaults()
        self.worker = Worker(llm, idle_unload_s)
        self.replay = Replay(llm.tokenizer)
        self.responses = ResponseStore()
        self.metrics = Metrics(self.worker, lambda: len(self.runs))
        self.runs: set[Run] = set()
        self._preparer = Preparer(
            llm.tokenizer, llm.template, engine.vocab, engine.context, thinking_budget
        )
        self._preparer.warm_up()
        self.supports_tools = llm.template.takes_tools
        self._warned_of_tools = False
        # A thread for each request, so that none waits behind another's slow template or schema.
        self._threads = ThreadPoolExecutor(limits.MAX_REQUESTS, "prepare")
        check_tokens("--logit-bias", list(self.defaults.params.logit_bias or ()), self.vocab)

    @property
    def engine(self) -> Engine:
        if (llm := self.worker.llm) is None:
            raise ApiError(503, *LOADING)
        return llm.engine

    async def prompt(self, job: Job) -> list[int]:
        """The ids that the job would be given, even if they are too many for the context."""
        return (await self._on_thread(self._encode, job)).prompt

    async def prepare(self, job: Job) -> Run:
        """Raises whatever is wrong with the job, so that no header has been sent by then."""
        return (await self.prepare_choices([job])).first

    async def prepare_choices(self, jobs: Sequence[Job], n: int = 1) -> Choices:
        """`n` choices for each job. Raises as `prepare` does."""
        self.worker.check_running()
        count = len(jobs) * n
        limits.check_count(count, limits.MAX_PROMPTS, "choices, counting n for each prompt")
        biases = count * len(jobs[0].params.logit_bias or ())
        limits.check_count(biases, limits.MAX_BIASES, "entries in logit_bias, over all its choices")
        if jobs[0].tools and not self.supports_tools and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning(_NO_TOOLS)
        encoded = await self._on_thread(self._encode_all, jobs)
        engine = (await self.worker.acquire()).engine

        def check() -> None:
            for job, prompt, _ in encoded:
                engine.check(Request(prompt, job.params))

        await asyncio.to_thread(check)
        return Choices(encoded, n, await self.make_run(encoded[0], index=0, n=n))

    async def make_run(self, encoded: Encoded, index: int, n: int) -> Run:
        def make(job: Job, cancel: threading.Event) -> Run:
            if choice := index % n:
                seed = None if job.params.seed is None else (job.params.seed + choice) % 2**64
                job = replace(job, params=replace(job.params, seed=seed))
            answer = self._preparer.prepare(job, encoded.prompt, cancel)
            return Run(self, answer, encoded.place, index)

        return await self._on_thread(make, encoded.job)

    async def score(
        self, prompts: Sequence[Sequence[int]], alternatives: int, scores: list[list[TokenLogprobs]]
    ) -> AsyncIterator[None]:
        """Adds to `scores` those of each prompt's tokens after the first. Yields at keep-alives."""
        requests = [Request.scoring(prompt, alternatives) for prompt in prompts]
        own: dict[Request, list[TokenLogprobs]] = {request: [] for request in requests}
        scores += own.values()
        async for update in _paced(await self.worker.subscribe(requests), _KeepAlive()):
            if update is None:
                yield None
            elif update.error:
                raise update.error
            else:
                own[update.request] += update.logprobs

    def _encode(self, job: Job, cancel: threading.Event) -> Encoded:
        job = self.defaults.applied_to(job)
        prompt, place = self._preparer.encode(job, cancel), None
        if job.messages is not None:
            prompt, place = self.replay.restore(prompt, job.turns)
        return Encoded(job, TokenIds.of(prompt), place)

    def _encode_all(self, jobs: Sequence[Job], cancel: threading.Event) -> list[Encoded]:
        encoded, tokens = [], 0
        for job in jobs:
            if cancel.is_set():
                break
            encoded.append(self._encode(job, cancel))
            tokens += len(encoded[-1].prompt)
            if len(jobs) > 1:
                limits.check_count(tokens, limits.MAX_TOKENS, "or more tokens in its prompts")
        return encoded

    async def _on_thread(self, work: Callable[[T, threading.Event], Result], given: T) -> Result:
        """The event is set if the client leaves, so that the work can end too."""
        cancel = threading.Event()
        try:
            return await asyncio.wrap_future(self._threads.submit(work, given, cancel))
        finally:
            cancel.set()


@dataclass(frozen=True)
class Usage:
    prompt: int  # cached tokens included
    cached: int
    completion: int  # reasoning included
    reasoning: int


class Run:
    """One choice on its way through the engine. It ends when the task that is reading it does."""

    def __init__(self, service: Service, answer: Answer, place: Place | None, index: int = 0):
        self.id = new_id()
        self.created = int(time.time())
        self.service = service
        self.request = answer.request
        self.answer = answer
        self.index = index  # among its request's choices
        self._place = place
        self._prefill = PrefillLog(len(self.request.prompt), service.exact_prefill)

    @property
    def finished(self) -> bool:
        return self.answer.generation.finish_reason is not None

    @property
    def usage(self) -> Usage:
        reply, cached = self.answer.generation.reply, self.request.stats.cached_tokens
        return Usage(len(self.request.prompt), cached, len(reply.token_ids), reply.reasoning_tokens)

    async def finish(self) -> None:
        async for _ in self.steps():
            pass

    async def steps(self) -> AsyncIterator[list[Event] | None]:
        """The events of each step, and None whenever there have been none for `KEEP_ALIVE_S`."""
        async for _, events in run_together([self]):
            yield events

    def take(self, update: Update) -> list[Event]:
        """Raises the error that ended the reply, if one did."""
        events = self.answer.take(update)
        self._prefill.advance(self.request.stats.prefilled_tokens, time.monotonic())
        if self.finished:
            self._conclude()
        return events

    def end(self, reason: str) -> None:
        if self in self.service.runs:
            self.service.runs.remove(self)
            self.service.metrics.record(self.answer.generation.output.stats, reason)

    def _conclude(self) -> None:
        answer, error = self.answer, self.answer.error
        self.end("error" if error else answer.finish_reason)
        if error:
            raise error
        if answer.is_verbatim and self._place:
            reply = {
                "role": "assistant",
                "content": answer.text("text"),
                "reasoning": answer.text("reasoning"),
                "tool_calls": [tool_call(call.id, call.name, call.text) for call in answer.calls],
            }
            self.service.replay.remember(self._place, reply, answer.generation.reply.token_ids)


class Choices:
    """The `n` replies to each of a request's prompts, numbered prompt by prompt."""

    def __init__(self, encoded: Sequence[Encoded], n: int, first: Run) -> None:
        self.encoded = encoded
        self.n = n
        self.first = first
        self.usages: list[Usage] = []

    async def groups(self) -> AsyncIterator[list[Run]]:
        """As many as decode together. More at once would keep other clients waiting behind them."""
        service, n = self.first.service, self.n
        count, size = len(self.encoded) * n, service.settings.max_concurrent
        for start in range(0, count, size):
            runs = [
                await service.make_run(self.encoded[i // n], i, n) if i else self.first
                for i in range(start, min(start + size, count))
            ]
            yield runs
            # A prompt counts once, however many choices it has.
            self.usages += (
                replace(run.usage, prompt=0, cached=0) if run.index % n else run.usage
                for run in runs
            )


async def run_together(runs: Sequence[Run]) -> AsyncIterator[tuple[Run, list[Event] | None]]:
    """The events of each run's steps, and None whenever there have been none for `KEEP_ALIVE_S`."""
    service, by_request = runs[0].service, {run.request: run for run in runs}
    updates = await service.worker.subscribe(list(by_request))
    service.runs.update(runs)

    def end_all(_: object) -> None:
        for run in runs:
            run.end("cancelled")

    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(end_all)
    keep_alive = _KeepAlive()
    async for update in _paced(updates, keep_alive):
        if update is None:
            yield next(run for run in runs if not run.finished), None
            continue
        run = by_request[update.request]
        if events := run.take(update):
            keep_alive.postpone()
        if run.finished:
            updates.cancel(run.request)  # the engine knows nothing of stop strings
        yield run, events
    task.remove_done_callback(end_all)


class _KeepAlive:
    """When a client that has heard nothing is next due a sign of life."""

    def __init__(self) -> None:
        self.postpone()

    def postpone(self) -> None:
        self.due = asyncio.get_running_loop().time() + KEEP_ALIVE_S


async def _paced(updates: Subscription, keep_alive: _KeepAlive) -> AsyncIterator[Update | None]:
    """The updates, with None each time that a keep-alive falls due."""
    while True:
        try:
            async with asyncio.timeout_at(keep_alive.due):
                update = await anext(updates)
        except StopAsyncIteration:
            return
        except TimeoutError:
            keep_alive.postpone()
            update = None
        yield update


async def service_of(request: fastapi.Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise ApiError(503, *LOADING)
    return service


Served = Annotated[Service, fastapi.Depends(service_of)]
