"""A runner for some of a model's layers, whose passes come from one card and go on to another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from shoal.distributed.layers.link import Link
from shoal.engine.graphs import Graphs
from shoal.engine.rounds import RoundShape
from shoal.engine.runner import Runner, TurnShape
from shoal.kernels.batch import Activations, Batch
from shoal.kv.device.layer import LayerCache
from shoal.kv.prefix.storage import TensorStorage
from shoal.models.dflash import DFlash
from shoal.models.layers import ForwardState

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Links(NamedTuple):
    """A stage's two links for one kind of pass. Each is None at its end of the line."""

    inbound: Link | None = None
    outbound: Link | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps the replay of a graph that reads the one and writes the other."""
        reading = self.inbound.reading() if self.inbound else nullcontext()
        with reading, self.outbound.writing() if self.outbound else nullcontext():
            yield


class Card:
    """A stage's device and CUDA stream. Stages that share a GPU still have a stream each."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def current(self) -> AbstractContextManager[object]:
        """Kernels, graphs and memory pools all go to the current device, so every call needs it."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()


class Stage(Runner):
    """Only the last stage samples and drafts. Call `connect` first, and work on its card."""

    def connect(
        self, taps: Sequence[int], tapped_rows: int, for_rounds: Links, for_chunks: Links
    ) -> None:
        """Chunks have links of their own, since one may wait in a link while rounds go by."""
        self._all_taps, self._tapped_rows = taps, tapped_rows
        self._for_rounds, self._for_chunks = for_rounds, for_chunks
        self._last_turn: Callable[[], object] = lambda: None

    def open_prefix_cache(self, host_bytes: int) -> None:
        """Apart from the constructor, so that it takes no pinned RAM that a later stage needs."""
        self.storage.close()
        self.capacity = self.capacity._replace(host_bytes=host_bytes)
        draft_cache = self.draft_cache if self.drafter else None
        self.storage = TensorStorage(self.cache, draft_cache, host_bytes, self.device)

    def close(self) -> None:
        super().close()
        del self._last_turn, self._for_rounds, self._for_chunks

    def alone(self) -> Self:
        detached = super().alone()
        detached.connect((), 0, Links(), Links())
        return detached

    @torch.inference_mode()
    def round(self, shape: RoundShape, packed: Tensor) -> Tensor:
        if self.target.has_head:
            return super().round(shape, packed)
        batch, caches = shape.batch(packed), self.cache.for_round(shape.kinds)
        self._run_layers(self._for_rounds, batch, caches, self._taps(shape.encodes))
        return self.expert_cache.counters.view(torch.int32) if self.expert_cache else packed[:1]

    def follow(self, last: Stage, shape: RoundShape) -> None:
        """`prepare_next_round` for a stage before the last, which takes that one's description."""
        self._prepare(shape, lambda _described, _results, out: last.launcher.copy_prepared(out))

    def read_traffic(self) -> None:
        """`finish_round` for a stage before the last."""
        self._read_round()

    @property
    def tapped_rows(self) -> int:
        return self._tapped_rows

    def _taps(self, encodes: bool) -> Sequence[int]:
        return self._all_taps if encodes else ()

    def _verify(
        self, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int]
    ) -> tuple[Activations, list[Tensor]]:
        state = self._run_layers(self._for_rounds, batch, caches, taps)
        return state.normed, [state.tapped[i] for i in taps]

    def _calibration_pass(self, batch: Batch, caches: Sequence[LayerCache]) -> None:
        self._run_layers(self._for_chunks, batch, caches, ())

    def _begin_chunk(self, batch: Batch, taps: Sequence[int], skipped: int) -> ForwardState:
        self._tapped_in_chunk = batch.rows - skipped if taps else 0
        return self._enter(self._for_chunks, batch, taps, skipped)

    def _end_chunk(
        self, state: ForwardState, batch: Batch, drafter: DFlash | None, encoded: Batch
    ) -> Tensor:
        if link := self._for_chunks.outbound:
            link.send(state, self._tapped_in_chunk)
        return super()._end_chunk(state, batch, drafter, encoded)

    def _run_layers(
        self, links: Links, batch: Batch, caches: Sequence[LayerCache], taps: Sequence[int]
    ) -> ForwardState:
        stack, state = self.target.stack, self._enter(links, batch, taps, 0)
        stack.advance(state, len(stack.layers), batch, caches, taps)
        if links.outbound:
            links.outbound.send(state, batch.rows if taps else 0)
        return state

    def _enter(self, links: Links, batch: Batch, taps: Sequence[int], skipped: int) -> ForwardState:
        target, layers = self.target, len(self.target.stack.layers)
        if links.inbound:
            return links.inbound.receive(batch.rows, taps, skipped, layers, self.device)
        if target.has_embedding:
            x = target.embed(batch)
        else:  # it is `alone`, and any stream that follows from the tokens will do
            channels = torch.arange(target.spec.hidden_size, device=self.device)
            x = ((batch.tokens[:, None] % 97 + 1) * channels**2 % 101 - 50) / 50
        return target.stack.enter(x, batch, [i for i in taps if i < layers], skipped)

    def _launch_round(self, shape: RoundShape, described: Sequence[int] | None) -> None:
        if not self.target.has_head:  # so that one graph serves for every draft length
            shape = shape._replace(block=0, alternatives=0)
        with self._for_rounds.in_use():
            super()._launch_round(shape, described)

    def _launch_turn(
        self, turns: Graphs[TurnShape], shape: TurnShape, described: NDArray[np.int32]
    ) -> None:
        self._last_turn()  # it may have been left running, and all turns share their two buffers
        with self._for_chunks.in_use():
            turns.start(shape, described)
        self._chunk_result = self._last_turn = cache(lambda: turns.wait().copy())

    def _upload(self, words: Tensor) -> Tensor:
        """A plain copy would make the host wait for the stages before this one."""
        gpu = self.device.type == "cuda"
        return words.pin_memory().to(self.device, non_blocking=True) if gpu else words
