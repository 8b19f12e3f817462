"""The decode loop. One request is a batch of one, and plain decoding a round with no drafts.

A round is one forward pass over every decoding sequence's last token and its drafts. Each step
collects the round in flight, prefills at most one chunk of a prompt, and launches the next round.
Where there is no prompt to read, and the device can work the next round out for itself, that round
is launched first: see `ahead.py`.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from shoal.core import MAX_SPAN_ROWS, FinishReason, Request, TokenLogprobs, Update, check_tokens
from shoal.engine import ahead
from shoal.engine.ahead import NextSpan
from shoal.engine.device import out_of_memory, ran_out_of_memory
from shoal.engine.executor import Executor, PrefillChunk
from shoal.engine.rounds import Outcome, RoundShape, Span, kinds_of
from shoal.engine.scheduler import Scheduler, SequenceState
from shoal.errors import BrokenModelError, ShoalError
from shoal.kv.prefix.index import Prefix
from shoal.speculation.speculator import RoundCost, Speculator

SLICE_SECONDS = 0.1  # of prefill, between two rounds of the requests that are decoding
QUICK_TURN_CONTEXT = 32768  # tokens; after more, even a turn may take longer than a slice
_MIN_LAYERS = 4  # one of Laguna's full layers and its sliding ones, so that slices cost alike


class Pacer:
    """Cuts a prefill chunk into slices of layers, so that other requests' rounds run between them.

    Each slice is sized by how long the last one took. A pause changes none of the chunk's bits.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._layers = _MIN_LAYERS
        self._began: float | None = None
        self._work: object = None

    def pace(self, work: object) -> None:
        """Start afresh if `work` has changed, since a short chunk says nothing of a long one."""
        if work != self._work:
            self.restart()
            self._work = work

    def layers(self, now: float, left: int) -> int:
        """The size of a slice that begins now, when the chunk has `left` layers to go."""
        if self._began is not None:
            fitting = self._layers * SLICE_SECONDS / max(now - self._began, 1e-6)
            self._layers = max(int(fitting) // _MIN_LAYERS, 1) * _MIN_LAYERS
        self._layers, self._began = min(self._layers, left), now
        return self._layers


class _LeftRunning(NamedTuple):
    """A chunk that goes down a line of cards while the next is launched behind it."""

    sequence: SequenceState
    end: int
    is_finite: Callable[[], bool]  # waits for it
    prefix: Prefix | None  # that was saved after it


@dataclass
class _Round:
    """A round that has been launched, and not read."""

    sequences: list[SequenceState]
    most_rows: list[int]  # of each; the device may have chosen fewer
    shape: RoundShape
    launched_at: float | None  # None if its time will include other work
    whole: bool = True  # False if the device has left a sequence out, after a NaN


class Loop:
    """Has the executor run the chunks and rounds that the scheduler picks, and collects updates."""

    def __init__(
        self, executor: Executor, scheduler: Scheduler, speculator: Speculator,
        stop_ids: frozenset[int],
    ) -> None:  # fmt: skip
        self._executor, self._scheduler, self._speculator = executor, scheduler, speculator
        self._stop_ids, self._vocab = stop_ids, executor.runner.target.spec.vocab
        self.sequences: dict[Request, SequenceState] = {}
        self.updates: list[Update] = []
        self._pacer, self._kv = Pacer(), executor.runner.capacity.kv
        self._pattern = self._kv.pattern
        self._paused: SequenceState | None = None  # its chunk has stopped between two layers
        self._in_flight: deque[_Round] = deque()  # between steps, one at most
        self._read_at = 0.0  # when the last round was read
        self._ahead: deque[_LeftRunning] = deque()  # all of one sequence, the oldest first
        # For each runner, the traffic that requests' stats already count.
        self._charged = [runner.expert_traffic for runner in executor.runners]
        # True during `advance`. An exception leaves it set, so that half-written state never
        # reaches the prefix cache.
        self.mid_step = False

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.updates or self._paused)

    def enqueue(self, sequence: SequenceState) -> None:
        if sequence.request in self.sequences:
            raise ShoalError("This request is already running. Make a new one for each reply.")
        sequence.request.stats.prompt_tokens = len(sequence.tokens)
        self.sequences[sequence.request] = sequence
        self._scheduler.waiting.append(sequence)

    def cancel(self, request: Request) -> None:
        self.updates = [update for update in self.updates if update.request is not request]
        sequence = self.sequences.pop(request, None)
        # In a paused chunk some layers are ahead of others, which is no state to cache. So that
        # sequence runs to the end of its chunk, and `_finish_chunk` removes it.
        if sequence and sequence is not self._paused:
            launched = bool(self._ahead) and self._ahead[0].sequence is sequence
            if launched:
                self._catch_up()
            if not launched or sequence.slot >= 0:  # or a NaN has removed it
                self._scheduler.remove(sequence, cacheable=not self.mid_step)

    def drain(self) -> None:
        """Wait for the passes in flight. A round's tokens are dropped."""
        self._catch_up()
        while self._in_flight:
            self._in_flight.popleft()
            self._executor.finish_round()

    def advance(self) -> None:
        """One step. The GPU may be idle until the launch, so what can wait is done after it."""
        was_interrupted, self.mid_step = self.mid_step, True
        try:
            self._start_round_ahead()
            cost = self._finish_round()
        except (KeyboardInterrupt, SystemExit):
            if self._executor.queues_rounds:
                self._forget_rounds()
            raise
        if not self._in_flight:
            self._admit_and_launch()
        if cost:
            self._speculator.observe(cost)
        self.mid_step = was_interrupted

    def _forget_rounds(self) -> None:
        """After Ctrl-C, the device may be a round further on than the loop has recorded.

        Other requests go on from the tokens that they have, as if the rest were rejected drafts.
        """
        self._in_flight.clear()
        self._executor.storage.fence()()  # or the next round's inputs might be overwritten
        for sequence in self._scheduler.running:
            self._executor.recount(sequence.slot, sequence.tokens[len(sequence.prompt) :])

    def _admit_and_launch(self) -> None:
        while sequence := self._scheduler.admit():
            self._pacer.restart()
            sequence.started_at = time.perf_counter() - sequence.disk_s
            request = sequence.request
            request.stats.queued_s = max(sequence.started_at - request.made_at, 0)
            masked = bool(request.constraint)
            self._executor.assign(sequence.slot, sequence.params, sequence.tokens, masked)
        if len(self._scheduler.running) > 1:
            self._catch_up()
        if chunk := self._scheduler.next_chunk():
            self._prefill_and_start_round(*chunk)
        else:
            self._start_round(timed=True)

    def _next_chunk(self, sequence: SequenceState, end: int) -> PrefillChunk:
        request, start, tokens = sequence.request, sequence.cached, sequence.tokens
        end, fast = self._kv.cut_chunk(start, end, len(tokens))
        span = Span(sequence.slot, start, tokens[start:end])
        scored = tokens[start + 1 : end + 1] if request.scores_prompt else ()
        alternatives = sequence.params.logprobs or 0
        chunk = PrefillChunk(span, sequence.proposer.uses_drafter, fast, None, scored, alternatives)
        if not any(other.decoding for other in self._scheduler.running) or self._is_quick(chunk):
            return chunk
        self._pacer.pace((sequence.slot, end - start))
        layers = self._pacer.layers(time.perf_counter(), self._executor.layers_left)
        return chunk._replace(layers=layers)

    def _is_quick(self, chunk: PrefillChunk) -> bool:
        """Whether it is a turn whose graph is no longer than a slice. A graph cannot pause."""
        return not chunk.scored and chunk.span.start < QUICK_TURN_CONTEXT and all(
            runner.expert_cache is None  # or it may fetch most of the experts
            and runner.graph_for(chunk.span, chunk.uses_drafter, chunk.fast)
            for runner in self._executor.runners
        )  # fmt: skip

    def _prefill_and_start_round(self, sequence: SequenceState, end: int) -> None:
        logprobs = self._start_chunk(sequence, end)
        if logprobs is not None and self._may_run_ahead(sequence):
            is_finite, prefix = self._executor.last_chunk, self._scheduler.save_unchecked(sequence)
            self._ahead.append(_LeftRunning(sequence, sequence.cached, is_finite, prefix))
            self._catch_up(leaving=self._executor.chunks_ahead)
            return
        # A reply's first round is queued right behind its prompt, and the copies that save the
        # prompt behind that. So the first token waits for neither them nor the host.
        replies = self._is_wanted(sequence) and not sequence.request.scores_prompt
        round_first = replies and sequence.decoding
        if round_first:
            self._start_round(timed=False)
        self._catch_up()
        if logprobs is not None:
            self._finish_chunk(sequence, logprobs)
        if not round_first:
            self._start_round(timed=False)

    def _may_run_ahead(self, sequence: SequenceState) -> bool:
        """Whether its next chunk may be launched before this one ends. No round must be waiting."""
        alone = self._scheduler.running == [sequence] and self._is_wanted(sequence)
        more = not (sequence.decoding or sequence.request.scores_prompt)
        return self._executor.chunks_ahead > 0 and alone and more

    def _catch_up(self, leaving: int = 0) -> None:
        """Wait for the chunks that were left running, but for the last `leaving` of them."""
        while len(self._ahead) > leaving:
            sequence, end, is_finite, prefix = self._ahead.popleft()
            finite = is_finite()
            self._scheduler.checked(prefix, keep=finite and sequence.slot >= 0)
            self._charge_traffic([sequence])
            if not finite:
                leaving = 0  # the later chunks have read its keys
                self._executor.clear_nonfinite()
            if sequence.slot < 0:
                continue
            if not finite:
                self._fail(sequence, _broken_model("while reading the prompt"))
            elif self._is_wanted(sequence):
                sequence.request.stats.prefilled_tokens = end
                self.updates.append(Update(sequence.request, phase="prefill"))

    def _start_chunk(self, sequence: SequenceState, end: int) -> list[TokenLogprobs] | None:
        """Gives the scored tokens' log-probabilities, or None if the chunk has paused or failed."""
        chunk, self._paused = self._next_chunk(sequence, end), None
        try:
            logprobs = self._executor.prefill(chunk)
        except (RuntimeError, MemoryError) as error:
            self._fail_for_memory([sequence], "prefill", error)
            return None
        if logprobs is None:
            self._paused = sequence
        else:
            self._scheduler.prefilled(sequence, chunk.span.start + len(chunk.span.tokens))
        return logprobs

    def _finish_chunk(self, sequence: SequenceState, logprobs: list[TokenLogprobs]) -> None:
        request, is_finite = sequence.request, cache(self._executor.finish_prefill)
        if sequence.slot < 0:  # an earlier chunk had a NaN, or its first round did not launch
            if not is_finite():
                self._executor.clear_nonfinite()
            return
        self._scheduler.save_prefilled(sequence, is_finite)
        broken = not is_finite() or any(math.isnan(entry.logprob) for entry in logprobs)
        self._charge_traffic([sequence])
        if broken:
            self._executor.clear_nonfinite()
            self._fail(sequence, _broken_model("while reading the prompt"))
            return
        # The prompt's last token is left to the first round, but counts as read here.
        request.stats.prefilled_tokens = sequence.cached + sequence.decoding
        if not self._is_wanted(sequence):
            self._scheduler.remove(sequence)
        elif sequence.decoding and request.scores_prompt:
            self._scheduler.remove(self.sequences.pop(request))
            self.updates.append(Update(request, logprobs=logprobs, finish_reason="length"))
        else:
            self.updates.append(Update(request, logprobs=logprobs, phase="prefill"))

    def _start_round(self, timed: bool) -> None:
        """`timed` is False when prefill work is queued ahead, which would add to its time."""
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
        shape = self._shape(sequences, rows, spans)
        try:
            self._executor.start_round(spans, shape)
        except (RuntimeError, MemoryError) as error:  # a shape's first round may allocate
            self._fail_for_memory(sequences, "decoding", error)
            return
        lengths = [len(span.tokens) for span in spans]
        self._in_flight.append(_Round(sequences, lengths, shape, began if timed else None))

    def _start_round_ahead(self) -> None:
        """Launch the round after the one in flight, if nothing in it waits for the host."""
        began, spans = time.perf_counter(), self._next_spans()
        if not spans:
            return
        [last] = self._in_flight
        sequences = [last.sequences[span.source] for span in spans]
        lengths = [1 + span.rule.most for span in spans]
        reaches = [last.most_rows[span.source] + n for span, n in zip(spans, lengths, strict=True)]
        # Every position that it may write, from just after the first row of the round in flight.
        possible = []
        for sequence, reach in zip(sequences, reaches, strict=True):
            if reach > min(MAX_SPAN_ROWS, sequence.limit - len(sequence.tokens)):
                return
            possible.append(Span(sequence.slot, sequence.cached + 1, range(reach - 1)))
        if not self._scheduler.reserve_all(sequences, [s.start + len(s.tokens) for s in possible]):
            return
        shape = self._shape(sequences, ahead.rows_for(spans), possible)
        try:
            self._executor.start_next_round(spans, shape)
        except (RuntimeError, MemoryError) as error:
            self._fail_for_memory(sequences, "decoding", error)
            return
        self._in_flight.append(_Round(sequences, lengths, shape, began))

    def _next_spans(self) -> list[NextSpan]:
        """What goes on from the round in flight, or nothing if the host must read that first."""
        if len(self._in_flight) != 1 or not self._executor.queues_rounds:
            return []
        [last], scheduler, spans = self._in_flight, self._scheduler, []
        running = scheduler.running
        if not last.whole or (scheduler.waiting and len(running) < scheduler.limits.slots):
            return []
        for source, sequence in enumerate(last.sequences):
            if sequence.slot < 0:
                continue
            rule, request = self._speculator.rule(sequence.proposer), sequence.request
            # A first token waits for nothing, not even for the capture of a graph.
            if rule is None or request.constraint or not request.stats.rounds:
                return []
            rule = ahead.limited(rule, last.shape.block, len(running))
            if rule.chances and not self._executor.runner.padding_is_cheap:
                return []
            spans.append(NextSpan(source, rule))
        return spans if len(spans) == len(running) else []

    def _shape(self, sequences: list[SequenceState], rows: int, spans: list[Span]) -> RoundShape:
        drafts, alternatives = None, False
        for sequence in sequences:
            alternatives |= bool(sequence.params.logprobs)
            if sequence.proposer.uses_drafter:
                drafts = max(drafts or 0, sequence.proposer.wanted)
        modes = kinds_of(spans, self._pattern)
        return self._executor.runner.shape(rows, len(spans), drafts, alternatives, modes)

    def _constrain(self, sequence: SequenceState, first_row: int) -> bool:
        """Give each row the mask that the drafts before it imply. False if the request failed."""
        assert sequence.request.constraint
        sampler = self._executor.runner.sampler
        masks = sampler.open_masks(1 + len(sequence.drafts))
        try:
            allowed = sequence.request.constraint.fill_masks(sequence.drafts, masks)
            if allowed not in range(len(masks)):
                raise ShoalError(f"The constraint allowed {allowed!r} of {len(masks) - 1} drafts.")
        except Exception as error:
            self._fail(sequence, error)
            return False
        del sequence.drafts[allowed:]
        # A thinking budget's masks seldom change, and an upload would make the GPU wait.
        if not sampler.has_masks(first_row, masks[: allowed + 1]):
            self._executor.write_masks(first_row, masks[: allowed + 1])
        return True

    def _finish_round(self) -> RoundCost | None:
        """Apply the older round in flight, if there is one. Gives its cost if it was timed."""
        if not self._in_flight:
            return None
        outcomes, now = self._executor.finish_round(), time.perf_counter()
        done, earlier, self._read_at = self._in_flight.popleft(), self._read_at, now
        # A round that nobody waits for is read with the next request, which may be hours later.
        awaited = any(sequence.slot >= 0 for sequence in done.sequences)
        finite, fetch_s, rows, longest = True, self._charge_traffic(done.sequences), 0, 0
        for sequence, outcome in zip(done.sequences, outcomes, strict=True):
            finite &= outcome.finite
            rows, longest = rows + 1 + outcome.verified, max(longest, sequence.cached)
            if sequence.slot >= 0 and outcome.tokens:  # it has not ended meanwhile, and had rows
                try:
                    self._extend(sequence, outcome, now)
                except Exception as error:  # a constraint's or proposer's fault is its request's
                    self._fail(sequence, error)
        if not finite:
            self._executor.clear_nonfinite()
            for following in self._in_flight:
                following.whole = False
        if done.launched_at is None or not (done.whole and awaited):
            return None
        seconds = now - max(done.launched_at, earlier)
        drafts = max(done.shape.block - 1, 0)
        return RoundCost(len(outcomes), rows, drafts, longest, seconds, fetch_s)

    def _charge_traffic(self, sequences: list[SequenceState]) -> float:
        """Share out the experts fetched since the last call. Gives their seconds on the bus."""
        seconds = 0.0
        for card, runner in enumerate(self._executor.runners):
            if runner.expert_cache is None:
                continue
            new = runner.expert_traffic.since(self._charged[card])
            self._charged[card] = runner.expert_traffic
            for i, sequence in enumerate(sequences):
                hits, misses, nbytes = ((count + i) // len(sequences) for count in new)
                stats = sequence.request.stats
                stats.expert_hits += hits
                stats.expert_misses += misses
                stats.expert_fetched_bytes += nbytes
            seconds += new.fetched_bytes / runner.expert_cache.bus_bytes_per_s
        return seconds

    def _extend(self, sequence: SequenceState, outcome: Outcome, now: float) -> None:
        """Add a round's tokens to a sequence, then end it or choose its next drafts."""
        request, params, new = sequence.request, sequence.params, outcome.tokens
        verified, accepted = outcome.verified, len(new) - 1
        finish: FinishReason | None = None
        error = None
        if not outcome.finite:
            new, error = _before_failure(outcome, request.stats.completion_tokens)
        if not params.ignore_eos and not self._stop_ids.isdisjoint(new):
            stop = next(i for i, token in enumerate(new) if token in self._stop_ids)
            new, finish, error = new[:stop], "stop", None
        elif error:
            finish = "error"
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

        logprobs = [] if params.logprobs is None else outcome.token_logprobs(params.logprobs)
        if finish:
            self._scheduler.remove(sequence, cacheable=outcome.finite)
            del self.sequences[request]  # only now, so that an error in saving it is reported
        else:
            if request.constraint:
                request.constraint.advance(new)
            self._speculator.check_pairing(
                sequence.proposer, new[0], outcome.logprobs[0], sequence.greedy
            )
            drafts = sequence.proposer.propose(sequence.tokens, outcome.block, verified, accepted)
            check_tokens("A draft", drafts, self._vocab)  # or a kernel would read out of bounds
            sequence.drafts = list(map(int, drafts))
        self.updates.append(
            Update(request, new, min(accepted, len(new)), logprobs[: len(new)], finish, error)
        )

    def _is_wanted(self, sequence: SequenceState) -> bool:
        """False once it has been cancelled."""
        return self.sequences.get(sequence.request) is sequence

    def _fail(self, sequence: SequenceState, error: Exception) -> None:
        self._scheduler.remove(sequence, cacheable=False)
        if self._is_wanted(sequence):
            del self.sequences[sequence.request]
            self.updates.append(Update(sequence.request, finish_reason="error", error=error))

    def _fail_for_memory(
        self, sequences: list[SequenceState], stage: str, error: Exception
    ) -> None:
        """Fail these requests if `error` is a failed allocation, and otherwise raise it."""
        if not ran_out_of_memory(error):
            raise error
        for sequence in sequences:
            self._fail(sequence, out_of_memory(f"during {stage}", error))


def _before_failure(outcome: Outcome, written: int) -> tuple[list[int], ShoalError | None]:
    """The tokens before the first that could not be sampled, and why it could not.

    The sampler says why in that token's log-probability: see `SampledTokens`. There is no error
    if only rejected drafts failed. `written` counts the reply's tokens before this round.
    """
    for i, logprob in enumerate(outcome.logprobs):
        when = f"at token {written + i + 1:,} of the reply"
        if math.isnan(logprob):
            return outcome.tokens[:i], _broken_model(when)
        if logprob == -math.inf:
            return outcome.tokens[:i], ShoalError(
                f"No token is allowed {when}. Forbid fewer tokens in logit_bias, or loosen the "
                "schema or grammar."
            )
    return outcome.tokens, None


def _broken_model(when: str) -> BrokenModelError:
    return BrokenModelError(
        f"The model computed NaN or infinite values {when}. Its weights may be damaged: download "
        "or convert it again. `shoal doctor -m MODEL` checks the GPU too."
    )
