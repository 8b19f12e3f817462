"""Runs passes on the device: prefill chunks, and whole rounds."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from shoal.config import MAX_LOGPROBS
from shoal.core import MAX_DRAFTS, MAX_ROUND_ROWS, ExpertTraffic, TokenLogprobs
from shoal.engine import rounds
from shoal.engine.ahead import NextSpan, NextSpansBuffers, limited
from shoal.engine.graphs import Describe, Direct, Graphs, read_later
from shoal.engine.rounds import Outcome, RoundShape, Span
from shoal.engine.sampler import Sampler
from shoal.engine.workspace import Workspace
from shoal.kernels.batch import Activations, Batch
from shoal.kernels.kv_quant.layout import ColdAttentionModes
from shoal.kernels.sampling.state import NextSpans, SampledTokens
from shoal.kv.config import CacheConfig
from shoal.kv.device.cache import KVCache
from shoal.kv.device.calibration import CalibratingCache
from shoal.kv.device.full import PagedPrefillCache
from shoal.kv.device.layer import LayerCache
from shoal.kv.prefix.storage import TensorStorage
from shoal.models.dflash import DFlash
from shoal.models.layers import ForwardState
from shoal.models.target import Target
from shoal.speculation.blocks import DraftRule

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A turn is a chunk so short that launching its kernels one by one would take longer than they run.
# It is padded to one of these sizes, each of which has a CUDA graph. The last holds 500 new tokens
# and those since the last snapshot, and is within what a drafter with a window of 512 encodes.
TURN_BUCKETS = (16, 32, 64, MAX_ROUND_ROWS, 256, 384, 512, 576)
_ROW_BUCKETS = (1, 4, 8, 16, 32, 64, MAX_ROUND_ROWS)  # padding reads no experts, so it is cheap
_DEFAULT_MODES = ColdAttentionModes()


class TurnShape(NamedTuple):
    """The key of a turn's CUDA graph."""

    rows: int  # with padding
    encodes: bool  # whether the rows enter the drafter's context


class _Launched(NamedTuple):
    """A round that the host has not read."""

    shape: RoundShape
    lengths: Callable[[], list[int]]  # of its spans, once it has run
    wait: Callable[[], NDArray[np.int32]]


class Runner:
    """One device's models, KV caches and sampler."""

    def __init__(
        self, target: Target, drafter: DFlash | None, capacity: CacheConfig, device: torch.device,
        workspace_bytes: int = 0,
    ) -> None:  # fmt: skip
        self.target, self.drafter, self.ops = target, drafter, target.ops
        self.capacity, self.device = capacity, device
        self.expert_cache = target.stack.expert_cache
        self.expert_traffic = ExpertTraffic()  # since start-up, as of the last pass that was read
        self.cache = KVCache(target.spec, capacity, self.ops, device)
        if drafter:
            self.draft_cache = KVCache(drafter.spec.body, capacity, self.ops, device)
        self.sampler = Sampler(capacity.slots, target.spec.vocab, device)
        self._greedy_slots = torch.full(
            (MAX_ROUND_ROWS,), self.sampler.greedy_slot, dtype=torch.int32, device=device
        )
        self._next_spans = NextSpansBuffers(capacity.slots, device)
        self.launcher = Direct(self.round, device)
        self.turns: Graphs[TurnShape] | None = None
        self.in_workspace: Callable[[], AbstractContextManager[None]] = nullcontext
        if device.type == "cuda":
            workspace = Workspace(workspace_bytes, device)
            self.launcher = Graphs(self.round, device, rounds.MAX_RESULT_INTS, workspace)
            self.in_workspace = workspace.entered
            if not target.group.capturable:
                self.launcher = Direct(self.round_without_graph, device)
            if target.spec.ranks == 1:  # the ranks' sums of many rows wait for the device
                self.turns = Graphs(self.turn, device, Batch.words(TURN_BUCKETS[-1], 1), workspace)
        # Last, since its pinned RAM is optional, and must not take what the graphs need.
        self.storage = TensorStorage(
            self.cache, self.draft_cache if drafter else None, capacity.host_bytes, device
        )
        # The kernels pad a turn with or without its graph, so that both give the same bits.
        self.pads_turns = self.ops.kv_type != torch.float32
        # The kernels skip most of a dead row's work. The reference does all of it.
        self.padding_is_cheap = device.type == "cuda"
        # In a causal drafter the first drafts do not depend on the block's length.
        self._shortens_blocks = drafter and all(layer.causal for layer in drafter.spec.body.layers)
        self._paused: ForwardState | None = None  # a chunk that stopped between two layers
        # Waits for the last whole chunk, and gives the words of its `_end_chunk`.
        self._chunk_result: Callable[[], NDArray[np.int32]]
        self._in_flight: list[_Launched] = []  # one round, or two

    def close(self) -> None:
        """Free the host store and the CUDA graphs, which would keep the weights alive."""
        self.storage.close()
        del self.launcher, self.turns, self._in_flight, self._next_spans
        vars(self).pop("_chunk_result", None)

    def alone(self) -> Self:
        """A shallow copy without the drafter, whose passes need no other stage of a layer split."""
        detached = copy(self)
        detached.drafter = None
        return detached

    @torch.inference_mode()
    def round(self, shape: RoundShape, packed: Tensor) -> Tensor:
        """Verify, sample, accept, draft. Plain decoding is a round with no drafts."""
        ops, drafter, state = self.ops, self.drafter if shape.encodes else None, self.sampler.state
        batch, caches = shape.batch(packed), self.cache.for_round(shape.kinds)
        states, taps = self._verify(batch, caches, self._taps(shape.encodes))
        logits = self.target.logits(states)
        choices = ops.sample(logits, batch, state)
        accepted = ops.accept(batch, choices.tokens, state.counts)
        drafts = alternatives = None
        if drafter:
            drafter.encode(taps, batch, self.draft_cache.layers)
        if drafter and shape.block:
            mask_token = drafter.spec.mask_token
            blocks = ops.open_blocks(batch, choices.tokens, accepted, shape.block, mask_token)
            guesses = drafter(blocks, self.draft_cache.layers)
            greedy = replace(blocks, slots=self._greedy_slots[: blocks.rows])
            drafts = ops.sample(guesses, greedy, state)
        if shape.alternatives:
            best, ids = logits.topk(shape.alternatives)
            offset = choices.logprobs[:, None] - logits.gather(1, choices.tokens[:, None].long())
            alternatives = SampledTokens(ids.int(), best + offset)
        counters = self.expert_cache.counters if self.expert_cache else None
        return rounds.pack(accepted, choices, drafts, alternatives, counters)

    def _verify(
        self, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int]
    ) -> tuple[Activations, list[Tensor]]:
        return self.target(batch, caches, taps)

    def round_without_graph(self, shape: RoundShape, packed: Tensor) -> Tensor:
        with self.in_workspace():
            return self.round(shape, packed)

    def shape(
        self, rows: int, sequences: int, drafts: int | None, alternatives: bool,
        kinds: ColdAttentionModes = _DEFAULT_MODES,
    ) -> RoundShape:  # fmt: skip
        """The shape of the graph that will run a round of this size.

        `drafts` is how many the drafter should give each sequence. With 0 it only takes the new
        tokens into its context, and with None it does not run at all.
        """
        if isinstance(self.launcher, Graphs):
            rows = _ROW_BUCKETS[bisect_left(_ROW_BUCKETS, rows)]
            sequences = 1 << (sequences - 1).bit_length()
        block, encodes = 0, bool(self._taps(drafts is not None))
        if self.drafter and drafts:
            whole = self.drafter.spec.block
            block = min(drafts + 1 if self._shortens_blocks else whole, whole)
            block = min(block, MAX_ROUND_ROWS // sequences)
        top = min(MAX_LOGPROBS, self.target.spec.vocab) if alternatives else 0
        return RoundShape(rows, sequences, encodes, block, top, kinds)

    def start_round(self, spans: Sequence[Span], shape: RoundShape) -> None:
        self._launch_round(shape, rounds.describe(spans, shape.rows, shape.sequences))
        lengths = [len(span.tokens) for span in spans]
        self._in_flight = [_Launched(shape, lambda: lengths, self.launcher.wait)]
        self._update_pool(shape)

    def start_next_round(self, spans: Sequence[NextSpan], shape: RoundShape) -> None:
        """Queue a round behind the one in flight, from which it takes its tokens and positions."""
        self.start_prepared_round(shape, self.prepare_next_round(spans, shape))

    def prepare_next_round(
        self, spans: Sequence[NextSpan], shape: RoundShape
    ) -> Callable[[], list[int]]:
        """Have the device describe it. Gives a function that later reads its spans' lengths."""
        wanted, lengths = self._next_spans.write(spans)
        self._prepare(shape, partial(self.describe_next, self._in_flight[-1].shape, shape, wanted))
        return lengths

    def _prepare(self, shape: RoundShape, describe: Describe) -> None:
        wait = self.launcher.prepare_next(shape.words, describe)
        self._in_flight = [self._in_flight[-1]._replace(wait=wait)]

    def start_prepared_round(self, shape: RoundShape, lengths: Callable[[], list[int]]) -> None:
        self._launch_round(shape, None)
        self._in_flight.append(_Launched(shape, lengths, self.launcher.wait))
        self._update_pool(shape)

    @torch.inference_mode()
    def describe_next(
        self, last: RoundShape, shape: RoundShape, wanted: NextSpans, described: Tensor,
        results: Tensor, out: Tensor,
    ) -> None:  # fmt: skip
        self.ops.next_round(rounds.finished(last, described, results), wanted, shape.batch(out))

    def rehearse_next_round(
        self, shape: RoundShape, spans: int, described: Tensor, results: Tensor
    ) -> None:
        """Describe a round that would follow this one, to compile or check that kernel."""
        rule = limited(DraftRule(MAX_DRAFTS), shape.block, max(spans, 1))
        wanted, _ = self._next_spans.write([NextSpan(source, rule) for source in range(spans)])
        self.describe_next(shape, shape, wanted, described, results, torch.zeros_like(described))
        if self.device.type == "cuda":  # before the buffer is written again
            torch.cuda.current_stream(self.device).synchronize()

    def _update_pool(self, shape: RoundShape) -> None:
        if any(shape.kinds):
            with torch.inference_mode():
                self.cache.full.cold.update_pool()

    def _launch_round(self, shape: RoundShape, described: Sequence[int] | None) -> None:
        self.launcher.start(shape, described)

    def finish_round(self) -> list[Outcome]:
        """Wait for the older round in flight."""
        shape, lengths, _ = self._in_flight[0]
        return rounds.unpack(self._read_round(), shape, lengths())

    def _read_round(self) -> NDArray[np.int32]:
        packed = self._in_flight[0].wait()
        if self.expert_cache:
            self.expert_traffic = rounds.unpack_traffic(packed)
        del self._in_flight[:-1]  # the latest stays, so that an interrupted call can be made again
        return packed

    @torch.inference_mode()
    def prefill(
        self, span: Span, encodes: bool, fast: bool = False, layers: int | None = None
    ) -> Activations | None:
        """Cache one chunk of one sequence, and give its final states, valid until the next pass.

        `encodes` fills the drafter's context too. If `layers` are fewer than those left, it pauses
        after them and gives None. Rounds may then run before the next call goes on.
        """
        (slot, start, tokens), stack = span, self.target.stack
        drafter, layers = self.drafter if encodes else None, layers or self.layers_left
        taps, turn = self._taps(encodes), self.turn_shape(span, encodes, fast)
        pattern = self.capacity.kv.chunk_pattern(None if turn else start, fast)
        skip = self._unencoded_rows(span, encodes)
        paused, self._paused = self._paused, None
        with self.in_workspace():
            batch = self._batch(span, turn.rows if turn else len(tokens))
            encoded = Span(slot, start + skip, tokens[skip:])
            tail = self._batch(encoded, batch.rows - skip) if skip else batch
            caches = self.cache.for_prefill(batch, pattern)
            state = self._resume(paused) if paused else self._begin_chunk(batch, taps, skip)
            stack.advance(state, layers, batch, caches, taps)
            if state.layer < len(stack.layers):
                self._paused = state.to(torch.device("cpu"))  # a round needs the workspace
                return None
            words = self._end_chunk(state, batch, drafter, tail)
        self._chunk_result = read_later(words)  # not on the workspace's stream: see `Workspace`
        return state.normed.rows(slice(len(tokens)))

    def _resume(self, paused: ForwardState) -> ForwardState:
        try:
            return paused.to(self.device)
        finally:
            paused.free()  # it is pinned, and the workspace's stream has used it: see `Workspace`

    def turn_shape(self, span: Span, encodes: bool, fast: bool = False) -> TurnShape | None:
        """None unless the chunk is a turn."""
        kv, rows = self.capacity.kv, next((n for n in TURN_BUCKETS if n >= len(span.tokens)), 0)
        if not (self.pads_turns and rows) or (fast and kv.skips_pages(span.start)):
            return None
        return TurnShape(min(rows, self.capacity.chunk_tokens), bool(self._taps(encodes)))

    def _unencoded_rows(self, span: Span, encodes: bool) -> int:
        """The drafter keeps only a window, so a chunk's rows before that need no encoding."""
        return max(0, len(span.tokens) - self.tapped_rows) if self._taps(encodes) else 0

    def graph_for(self, span: Span, encodes: bool, fast: bool = False) -> TurnShape | None:
        """None unless the chunk can be replayed from a CUDA graph."""
        has_graphs = self.turns and isinstance(self.launcher, Graphs)
        if not has_graphs or self._paused or self._unencoded_rows(span, encodes):
            return None
        return self.turn_shape(span, encodes, fast)

    def replay_prefill(self, span: Span, encodes: bool, fast: bool = False) -> bool:
        """Cache a whole chunk from a CUDA graph, which keeps no states. False if it has none."""
        shape = self.graph_for(span, encodes, fast)
        if not (shape and self.turns):
            return False
        self._launch_turn(self.turns, shape, rounds.describe_chunk(span, shape.rows))
        return True

    def _launch_turn(
        self, turns: Graphs[TurnShape], shape: TurnShape, described: NDArray[np.int32]
    ) -> None:
        turns.start(shape, described)
        self._chunk_result = turns.wait

    @torch.inference_mode()
    def turn(self, shape: TurnShape, packed: Tensor) -> Tensor:
        """`prefill` as a graph captures it: only the device knows the chunk's place and length."""
        batch, stack = Batch.over(packed, shape.rows, shape.rows), self.target.stack
        drafter, taps = self.drafter if shape.encodes else None, self._taps(shape.encodes)
        caches = self.cache.for_prefill(batch, self.capacity.kv.chunk_pattern(None))
        state = self._begin_chunk(batch, taps, 0)
        stack.advance(state, len(stack.layers), batch, caches, taps)
        return self._end_chunk(state, batch, drafter, batch)

    def _taps(self, encodes: bool) -> Sequence[int]:
        return self.drafter.spec.taps if encodes and self.drafter else ()

    @property
    def tapped_rows(self) -> int:
        """How many of a chunk's last rows the drafter takes in."""
        return self.draft_cache.ring_tokens

    def _begin_chunk(self, batch: Batch, taps: Sequence[int], skipped: int) -> ForwardState:
        return self.target.stack.enter(self.target.embed(batch), batch, taps, skipped)

    def _end_chunk(
        self, state: ForwardState, batch: Batch, drafter: DFlash | None, encoded: Batch
    ) -> Tensor:
        """Encode the drafter's rows, and give the words that `finish_prefill` reads."""
        if drafter:
            taps = [state.tapped[i] for i in drafter.spec.taps]
            drafter.encode(taps, encoded, self.draft_cache.layers)
        # A NaN in any layer's keys or values reaches the residual stream, and so its sums.
        finite = (state.x.sum(1).isfinite() | (batch.positions < 0)).all(0, keepdim=True).int()
        cache = self.expert_cache
        return torch.cat([finite, cache.counters.view(torch.int32)]) if cache else finite

    def finish_prefill(self) -> bool:
        """Wait for the last whole chunk. False if it computed a NaN or an infinity."""
        return self.last_chunk()

    @property
    def last_chunk(self) -> Callable[[], bool]:
        return partial(self._read_chunk, self._chunk_result)

    def _read_chunk(self, result: Callable[[], NDArray[np.int32]]) -> bool:
        packed = result()
        if self.expert_cache:
            self.expert_traffic = rounds.unpack_traffic(packed)
        return bool(packed[0])

    @torch.inference_mode()
    def clear_nonfinite(self) -> None:
        self.cache.clear_nonfinite()
        if self.drafter:
            self.draft_cache.clear_nonfinite()

    @property
    def layers_left(self) -> int:
        """The layers that the paused chunk still has to run, or all if none is paused."""
        return len(self.target.spec.layers) - (self._paused.layer if self._paused else 0)

    @torch.inference_mode()
    def calibrate(self, tokens: Sequence[int]) -> None:
        """Fit the scales of quantised keys to these tokens. Call it before any request."""
        with self.in_workspace():
            batch = self._batch(Span(0, 0, tokens))
            caches = self.cache.for_prefill(batch, self.capacity.kv.chunk_pattern(0))
            calibrating = [
                CalibratingCache(c) if isinstance(c, PagedPrefillCache) else c for c in caches
            ]
            self._calibration_pass(batch, calibrating)

    def _calibration_pass(self, batch: Batch, caches: Sequence[LayerCache]) -> None:
        self.target(batch, caches)

    @torch.inference_mode()
    def logprobs(
        self, states: Activations, following: Sequence[int], alternatives: int = 0
    ) -> list[TokenLogprobs]:
        """For each row, the log-probability of the token that follows it, and the likeliest."""
        tokens = torch.tensor(following, device=self.device)[:, None]
        alternatives = min(alternatives, self.target.spec.vocab)

        def score(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            table = self.target.logits(states.rows(rows)).log_softmax(1)  # [rows, vocab]
            best, ids = table.topk(alternatives)
            # As in the sampler, any logit that is not finite makes the row's result NaN.
            return table.gather(1, tokens[rows])[:, 0] + 0 * table.amin(1), ids, best

        with self.in_workspace():
            starts = range(0, len(tokens), MAX_ROUND_ROWS)
            parts = [score(slice(start, start + MAX_ROUND_ROWS)) for start in starts]
            columns = [torch.cat(column).tolist() for column in zip(*parts, strict=True)]
        return [
            TokenLogprobs(own, tuple(zip(ids, best, strict=True)))
            for own, ids, best in zip(*columns, strict=True)
        ]

    def _batch(self, span: Span, rows: int | None = None) -> Batch:
        rows = rows or len(span.tokens)
        packed = torch.from_numpy(rounds.describe_chunk(span, rows))
        return Batch.over(self._upload(packed), rows, rows)

    def _upload(self, words: Tensor) -> Tensor:
        return words.to(self.device)
