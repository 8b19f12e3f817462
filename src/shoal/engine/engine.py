"""The decode loop. One request is a batch of one, and plain decoding a round with no drafts."""

from __future__ import annotations

import time
from collections.abc import Sequence as Tokens
from numbers import Integral
from typing import TYPE_CHECKING

import torch

from shoal.checkpoint.contents import TextConfig
from shoal.engine.device import ran_out_of_memory
from shoal.engine.pacing import Pacer
from shoal.engine.params import SamplingParams
from shoal.engine.plan import MemoryPlan
from shoal.engine.request import FinishReason, Request, TokenLogprobs, Update
from shoal.engine.rounds import Outcome, Span, kinds_of
from shoal.engine.runner import Runner
from shoal.engine.scheduler import SAVE_EVERY_CHUNKS, Limits, Scheduler, Sequence
from shoal.errors import PromptTooLongError, ShoalError
from shoal.kernels.batch import MAX_ROUND_ROWS, MAX_SPAN_ROWS, PAGE_TOKENS
from shoal.kv.capacity import EXACT_TOKENS
from shoal.kv.cold import Traffic
from shoal.speculation.proposer import NoDrafts
from shoal.speculation.speculator import RoundCost, Speculator

if TYPE_CHECKING:
    from shoal.kv.disk import Fingerprints
    from shoal.kv.folder import Folder


class Engine:
    """Turns requests into tokens, a step at a time. Only `check` may be called from any thread."""

    def __init__(
        self, runner: Runner, speculator: Speculator, text: TextConfig, plan: MemoryPlan,
        summary: str,
    ) -> None:  # fmt: skip
        slots, self.context, self.pages_total, chunk, *_ = runner.capacity
        self.runner, self.summary, self.vocab = runner, summary, runner.target.spec.vocab
        self._speculator, self._text, self._plan = speculator, text, plan
        limits = Limits(slots, self.pages_total, PAGE_TOKENS, chunk, MAX_SPAN_ROWS, MAX_ROUND_ROWS)
        self._scheduler = Scheduler(limits, runner.storage)
        self._sequences: dict[Request, Sequence] = {}
        self._updates: list[Update] = []
        self._pacer = Pacer()
        self._paused: Sequence | None = None  # between two layers of a chunk
        self._in_flight: list[Sequence] = []
        self._cost: RoundCost | None = None  # of the round in flight, with its start for a time
        self._mid_step = False  # and so it stays after a fault

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._updates or self._paused)

    @property
    def pages_in_use(self) -> int:
        """Those of the pool that running requests need. The rest are free, or only cached."""
        return self.pages_total - self._scheduler.pages.room

    def memory(self) -> dict[str, int]:
        return dict(self._plan.parts)

    def traffic(self) -> Traffic:
        """Since start-up. A pool that holds everything counts none."""
        return self.runner.cache.full.cold.traffic()

    def use_disk(self, folder: Folder, fingerprints: Fingerprints) -> None:
        """Keep prefixes across restarts. Call before any request."""
        from shoal.kv.disk import Disk  # its locks are not there on every platform

        scheduler = self._scheduler
        interval = -(-SAVE_EVERY_CHUNKS * scheduler.limits.chunk_tokens // PAGE_TOKENS)
        storage = self.runner.storage
        scheduler.disk = Disk(folder, fingerprints, scheduler.prefixes, storage, interval)

    def offload(self) -> None:
        """Move cached pages to the host, as other requests would by taking the pool, and wait."""
        self._scheduler.pages.offload()
        self.runner.storage.fence()()

    def check(self, request: Request) -> None:
        """Refuse a request that cannot be served."""
        if len(request.prompt) >= self.context:
            raise PromptTooLongError(len(request.prompt), self.context)
        if len(request.prompt) == 0:
            raise ShoalError("The prompt is empty. Give at least one token.")
        self._check_tokens("The prompt", request.prompt)
        self._check_tokens("logit_bias", list(request.params.logit_bias or ()))

    def submit(self, request: Request) -> None:
        self.check(request)
        params, tokens = (
            request.params.resolved(self._text.sampling),
            list(map(int, request.prompt)),
        )
        limit = min(len(tokens) + (params.max_tokens or self.context), self.context)
        proposer = request.proposer or self._speculator.proposer(tokens)
        self._enqueue(Sequence(request, params, proposer, tokens, limit))

    def cancel(self, request: Request) -> None:
        self._updates = [update for update in self._updates if update.request is not request]
        sequence = self._sequences.pop(request, None)
        # Half-way through a chunk its rings fit no prefix, so it leaves at the chunk's end.
        if sequence and sequence is not self._paused:
            self._scheduler.remove(sequence, sound=not self._mid_step)

    def step(self) -> list[Update]:
        """Read the round in flight and start the next, which runs while the caller makes text."""
        self._advance()
        updates, self._updates = self._updates, []
        return updates

    def score(self, tokens: Tokens[int]) -> list[float]:
        """The log-probability of each token after the first. Other requests' updates wait."""
        if len(tokens) > self.context:
            raise PromptTooLongError(len(tokens), self.context)
        self._check_tokens("The text to score", tokens)
        if len(tokens) < 2:
            return []
        request = Request(list(map(int, tokens)), SamplingParams().resolved({}), reuse=False)
        scores: list[float] = []
        self._enqueue(
            Sequence(request, request.params, NoDrafts(), list(request.prompt), len(tokens), scores)
        )
        try:
            while request in self._sequences:
                self._advance()
            for update in self._updates:
                if update.request is request and update.error:
                    raise update.error
        finally:
            self.cancel(request)
        return scores

    def close(self) -> None:
        """Give the memory back."""
        if hasattr(self, "runner"):
            if self._in_flight:
                self.runner.finish_round()
            if disk := self._scheduler.disk:
                self._scheduler.disk = None
                disk.close(sound=not self._mid_step)
            gpu = self.runner.device.type == "cuda"
            self.runner.storage.close()
            del self.runner.executor, self.runner
            torch.cuda.empty_cache()
            if gpu and hasattr(torch.accelerator, "empty_host_cache"):
                torch.accelerator.empty_host_cache()  # older versions keep pinned memory for reuse

    def _check_tokens(self, what: str, tokens: Tokens[int]) -> None:
        whole = all(issubclass(kind, Integral) for kind in set(map(type, tokens)))
        if not whole or not 0 <= min(tokens, default=0) <= max(tokens, default=0) < self.vocab:
            bad = next(t for t in tokens if not isinstance(t, Integral) or not 0 <= t < self.vocab)
            raise ShoalError(
                f"{what} has the token id {bad!r:.40}. This model's are 0 to {self.vocab - 1:,}."
            )

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.request in self._sequences:
            raise ShoalError("This request is already running. Make a new one for each reply.")
        sequence.request.stats.prompt_tokens = len(sequence.tokens)
        self._sequences[sequence.request] = sequence
        self._scheduler.waiting.append(sequence)

    def _advance(self) -> None:
        broken, self._mid_step = self._mid_step, True
        self._finish_round()
        while sequence := self._scheduler.admit():
            self._pacer.restart()
            sequence.started_at = time.perf_counter() - sequence.disk_s
            masked = bool(sequence.request.constraint)
            self.runner.sampler.assign(sequence.slot, sequence.params, sequence.tokens, masked)
        if chunk := self._scheduler.next_chunk():
            self._prefill(*chunk, self._turn())
        self._start_round(timed=chunk is None)
        self._mid_step = broken

    def _turn(self) -> int | None:
        """The layers to prefill before the next round, if any request is waiting for one."""
        if any(sequence.decoding for sequence in self._scheduler.running):
            return self._pacer.layers(time.perf_counter(), self.runner.layers_left)
        return None

    def _prefill(self, sequence: Sequence, end: int, layers: int | None) -> None:
        start, tokens, self._paused = sequence.cached, sequence.tokens, None
        exact_from = (len(tokens) - 1 - EXACT_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
        fast = self.runner.capacity.policy.fast_prefill and start < exact_from
        end = min(end, exact_from) if fast else end
        try:
            span = Span(sequence.slot, start, tokens[start:end])
            states = self.runner.prefill(span, sequence.proposer.uses_drafter, fast, layers)
            if states is None:
                self._paused = sequence
                return
            if sequence.scores is not None:
                sequence.scores += self.runner.logprobs(states, tokens[start + 1 : end + 1])
        except (RuntimeError, MemoryError) as error:
            self._fail_for_memory([sequence], "prefill", error)
            return
        self._scheduler.prefilled(sequence, end)
        sequence.request.stats.prefilled_tokens = end + sequence.decoding
        if not self._is_wanted(sequence):
            self._scheduler.remove(sequence)
        elif sequence.decoding and sequence.scores is not None:
            self.cancel(sequence.request)
        else:
            self._updates.append(Update(sequence.request))

    def _start_round(self, timed: bool) -> None:
        began, rows, spans, sequences = time.perf_counter(), 0, [], []
        for sequence in self._scheduler.next_round():
            if sequence.request.constraint is None or self._constrain(sequence, rows):
                spans.append(
                    Span(sequence.slot, sequence.cached, [sequence.tokens[-1], *sequence.drafts])
                )
                sequences.append(sequence)
                rows += 1 + len(sequence.drafts)
        if not sequences:
            return
        drafts = max(
            (s.proposer.wanted for s in sequences if s.proposer.uses_drafter), default=None
        )
        alternatives = any(sequence.params.logprobs for sequence in sequences)
        kinds = kinds_of(spans, self.runner.capacity.policy.reach)
        shape = self.runner.shape(rows, len(spans), drafts, alternatives)._replace(kinds=kinds)
        try:
            self.runner.start_round(spans, shape)
        except (RuntimeError, MemoryError) as error:  # a shape's first round may allocate
            self._fail_for_memory(sequences, "decoding", error)
            return
        self._in_flight, longest = sequences, max(span.start for span in spans)
        cost = RoundCost(len(spans), rows, max(shape.block - 1, 0), longest, began)
        self._cost = cost if timed else None

    def _constrain(self, sequence: Sequence, first_row: int) -> bool:
        """Give each row the mask that the drafts before it imply. False if the request failed."""
        assert sequence.request.constraint
        masks = self.runner.sampler.open_masks(1 + len(sequence.drafts))
        try:
            allowed = sequence.request.constraint.fill_masks(sequence.drafts, masks)
            if allowed not in range(len(masks)):
                raise ShoalError(f"The constraint allowed {allowed!r} of {len(masks) - 1} drafts.")
        except Exception as error:
            self._fail(sequence, error)
            return False
        del sequence.drafts[allowed:]
        self.runner.sampler.set_masks(first_row, masks[: allowed + 1])
        return True

    def _finish_round(self) -> None:
        if not self._in_flight:
            return
        outcomes, now = self.runner.finish_round(), time.perf_counter()
        sequences, self._in_flight = self._in_flight, []
        if self._cost:
            self._speculator.observe(self._cost._replace(seconds=now - self._cost.seconds))
        for sequence, outcome in zip(sequences, outcomes, strict=True):
            if sequence.slot >= 0:  # not cancelled meanwhile
                try:
                    self._extend(sequence, outcome, now)
                except Exception as error:  # a constraint's or proposer's fault is its request's
                    self._fail(sequence, error)

    def _extend(self, sequence: Sequence, outcome: Outcome, now: float) -> None:
        request, params, new = sequence.request, sequence.params, outcome.tokens
        verified, accepted = len(sequence.drafts), len(new) - 1
        finish: FinishReason | None = None
        if not params.ignore_eos and not self._text.stop_ids.isdisjoint(new):
            stop = next(i for i, token in enumerate(new) if token in self._text.stop_ids)
            new, finish = new[:stop], "stop"
        elif len(sequence.tokens) + len(new) >= sequence.limit:
            finish = "length"
        self._scheduler.decoded(sequence, new)

        stats = request.stats
        stats.first_token_s = stats.first_token_s if stats.rounds else now - sequence.started_at
        stats.decode_s = now - sequence.started_at - stats.first_token_s
        stats.prefilled_tokens = stats.prompt_tokens
        stats.completion_tokens += len(new)
        stats.rounds += 1
        stats.drafted += verified
        stats.accepted += min(accepted, len(new))

        logprobs = []
        if params.logprobs is not None:
            logprobs = [TokenLogprobs(p, top[: params.logprobs]) for p, top in outcome.logprobs]
        if finish:
            self._scheduler.remove(self._sequences.pop(request))
        else:
            if request.constraint:
                request.constraint.advance(new)
            self._speculator.check_pairing(
                sequence.proposer, new[0], outcome.logprobs[0].logprob, _is_greedy(sequence)
            )
            drafts = sequence.proposer.propose(sequence.tokens, outcome.block, verified, accepted)
            self._check_tokens("A draft", drafts)  # or a kernel would read outside the embedding
            sequence.drafts = list(map(int, drafts))
        self._updates.append(
            Update(request, new, min(accepted, len(new)), logprobs[: len(new)], finish)
        )

    def _is_wanted(self, sequence: Sequence) -> bool:
        return self._sequences.get(sequence.request) is sequence

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._scheduler.remove(sequence, sound=False)
        if self._is_wanted(sequence):
            del self._sequences[sequence.request]
            self._updates.append(Update(sequence.request, finish_reason="error", error=error))

    def _fail_for_memory(self, sequences: list[Sequence], stage: str, error: Exception) -> None:
        """Any other fault is raised again."""
        if not ran_out_of_memory(error):
            raise error
        message = f"Memory ran out during {stage}. Close other programs, or lower --context."
        for sequence in sequences:
            self._fail(sequence, ShoalError(message))


def _is_greedy(sequence: Sequence) -> bool:
    """Whether each token is simply the model's likeliest."""
    params = sequence.params
    steered = sequence.request.constraint or params.logit_bias or params.repetition_penalty != 1
    return not (
        steered or params.temperature or params.presence_penalty or params.frequency_penalty
    )
