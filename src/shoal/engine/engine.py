"""The engine as its callers see it: requests are checked here, and run by the loop."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from shoal.checkpoint.contents import TextConfig
from shoal.core import (
    MAX_ROUND_ROWS,
    MAX_SPAN_ROWS,
    PAGE_TOKENS,
    NoDrafts,
    Request,
    Update,
    check_tokens,
)
from shoal.engine.executor import Executor
from shoal.engine.loop import Loop
from shoal.engine.plan import MemoryPlan
from shoal.engine.runner import Runner
from shoal.engine.scheduler import SAVE_EVERY_CHUNKS, Limits, Scheduler, SequenceState
from shoal.errors import PromptTooLongError, ShoalError
from shoal.kv import pinned
from shoal.kv.device.cold import PoolTraffic
from shoal.speculation.speculator import Speculator
from shoal.token_ids import TokenIds, check_prompt

if TYPE_CHECKING:
    from shoal.kv.disk.folder import CacheFolder
    from shoal.kv.disk.tier import Fingerprints


class Engine:
    """Turns requests into tokens, a step at a time. Only `check` may be called from any thread."""

    def __init__(
        self, runner: Runner, speculator: Speculator, text: TextConfig, plan: MemoryPlan,
        summary: str, executor: Executor | None = None,
    ) -> None:  # fmt: skip
        slots, self.context, self.pages_total, chunk, *_ = runner.capacity
        self.runner, self.summary, self.vocab = runner, summary, runner.target.spec.vocab
        self._speculator, self._text, self.plan = speculator, text, plan
        limits = Limits(slots, self.pages_total, PAGE_TOKENS, chunk, MAX_SPAN_ROWS, MAX_ROUND_ROWS)
        self.executor = executor or Executor(runner)
        self.on_close = ExitStack()  # unwound at the end of `close`
        self._scheduler = Scheduler(limits, self.executor.storage)
        self._loop = Loop(self.executor, self._scheduler, speculator, text.stop_ids)

    @property
    def busy(self) -> bool:
        return self._loop.busy

    @property
    def pages_in_use(self) -> int:
        """Pages of the KV pool that running requests need. The rest are free or cached."""
        return self.pages_total - self._scheduler.pages.room

    def memory(self) -> dict[str, int]:
        """The bytes that the memory plan gives each part."""
        return dict(self.plan.parts)

    def traffic(self) -> PoolTraffic:
        """The KV pool's reads and misses since start-up; zeros if it holds the whole context."""
        each = (runner.cache.full.cold.traffic() for runner in self.executor.runners)
        return PoolTraffic(*map(sum, zip(*each, strict=True)))

    def use_disk(self, folder: CacheFolder, fingerprints: Fingerprints) -> None:
        """Keep prefixes across restarts. Call before any request."""
        from shoal.kv.disk.tier import DiskTier  # its locks are not there on every platform

        scheduler = self._scheduler
        interval = -(-SAVE_EVERY_CHUNKS * scheduler.limits.chunk_tokens // PAGE_TOKENS)
        storage = self.executor.storage
        scheduler.disk = DiskTier(folder, fingerprints, scheduler.prefixes, storage, interval)

    def offload(self) -> None:
        """Move cached pages to host RAM and wait, as if other requests had taken the pool."""
        self._scheduler.pages.offload()
        self.executor.storage.fence()()

    def check(self, request: Request) -> None:
        """Refuse a request that cannot be served."""
        if request.scores_prompt:
            if len(request.prompt) > self.context:
                raise PromptTooLongError(len(request.prompt), self.context)
            check_prompt("The text to score", request.prompt, self.vocab)
            return
        if len(request.prompt) >= self.context:
            raise PromptTooLongError(len(request.prompt), self.context)
        if len(request.prompt) == 0:
            raise ShoalError("The prompt is empty. Give at least one token.")
        check_prompt("The prompt", request.prompt, self.vocab)
        check_tokens("logit_bias", list(request.params.logit_bias or ()), self.vocab)

    def submit(self, request: Request) -> None:
        self.check(request)
        params = request.params.resolved(self._text.sampling)
        prompt = request.prompt
        prompt = prompt if isinstance(prompt, TokenIds) else TokenIds(map(int, prompt))
        if not request.scores_prompt:
            limit = min(len(prompt) + (params.max_tokens or self.context), self.context)
            proposer = request.proposer or self._speculator.proposer(prompt)
            self._loop.enqueue(SequenceState(request, params, proposer, prompt, prompt, limit))
        elif len(prompt) > 1:
            sequence = SequenceState(request, params, NoDrafts(), prompt, prompt, len(prompt))
            self._loop.enqueue(sequence)
        else:
            self._loop.updates.append(Update(request, finish_reason="length"))

    def cancel(self, request: Request) -> None:
        self._loop.cancel(request)

    def step(self) -> list[Update]:
        """Read the round in flight and start the next, which runs while the caller makes text."""
        loop = self._loop
        loop.advance()
        updates, loop.updates = loop.updates, []
        return updates

    def score(self, tokens: Sequence[int]) -> list[float]:
        """Step a scoring request to its end. Other requests' updates wait for the next `step`."""
        request = Request.scoring(tokens)
        self.submit(request)
        try:
            while request in self._loop.sequences:
                self._loop.advance()
            updates = [update for update in self._loop.updates if update.request is request]
        finally:
            self.cancel(request)
        if error := updates[-1].error:
            raise error
        return [entry.logprob for update in updates for entry in update.logprobs]

    def close(self) -> None:
        """Write the disk cache, and give the memory back. A second call does nothing."""
        if not hasattr(self, "runner"):
            return
        device = self.runner.device
        with self.on_close:
            try:
                self._loop.drain()
            finally:
                if disk := self._scheduler.disk:
                    self._scheduler.disk = None
                    disk.close(sound=not self._loop.mid_step)
                self.executor.close()
                del self.runner
                if device.type == "cuda":
                    torch.cuda.empty_cache()
                    pinned.release_cached(device)
