"""The executor of a layer split, which takes each pass through the stages in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shoal.config import SamplingParams
from shoal.core import TokenLogprobs
from shoal.distributed.layers.stage import Card, Stage
from shoal.engine.ahead import NextSpan
from shoal.engine.executor import Executor, PrefillChunk
from shoal.engine.rounds import Outcome, RoundShape, Span
from shoal.kv.prefix.storage import TensorStorage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class PipelineExecutor(Executor):
    """It queues a pass on every card at once, and the links make each card wait for its input."""

    def __init__(self, cards: Sequence[Card], stages: Sequence[Stage]) -> None:
        super().__init__(stages[-1])
        self._cards, self._stages = cards, stages
        self.storage = PipelineStorage(cards, [stage.storage for stage in stages])
        self.chunks_ahead = len(stages)  # one for each card while the host launches the next
        self._reached = 0  # the stage in or before which a chunk has paused

    @property
    def runners(self) -> Sequence[Stage]:
        return self._stages

    @property
    def layers_left(self) -> int:
        return sum(stage.layers_left for stage in self._stages[self._reached :])

    @property
    def last_chunk(self) -> Callable[[], bool]:
        waits = [stage.last_chunk for stage in self._stages]
        return lambda: all([wait() for wait in waits])  # noqa: C419 (each also reads its traffic)

    def assign(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], masked: bool
    ) -> None:
        with self._cards[-1].current():
            super().assign(slot, params, prompt, masked)

    def write_masks(self, first_row: int, masks: NDArray[np.int32]) -> None:
        with self._cards[-1].current():
            super().write_masks(first_row, masks)

    def prefill(self, chunk: PrefillChunk) -> list[TokenLogprobs] | None:
        layers = chunk.layers or self.layers_left
        first, self._reached = self._reached, 0  # after an error, the next chunk starts afresh
        for number, stage in enumerate(self._stages[first:], first):
            own, logprobs = min(layers, stage.layers_left), None
            scored = chunk.scored if stage is self.runner else ()
            if own:
                with self._launching(self._cards[number]):
                    logprobs = Executor(stage).prefill(chunk._replace(layers=own, scored=scored))
            if logprobs is None:
                self._reached = number
                break
            layers -= own
        return logprobs

    def finish_prefill(self) -> bool:
        return self.last_chunk()

    def start_round(self, spans: Sequence[Span], shape: RoundShape) -> None:
        for card, stage in zip(self._cards, self._stages, strict=True):
            with self._launching(card):
                stage.start_round(spans, shape)

    def start_next_round(self, spans: Sequence[NextSpan], shape: RoundShape) -> None:
        """The last card, which samples, describes the round, and the others wait for that."""
        last = self._stages[-1]
        with self._launching(self._cards[-1]):
            lengths = last.prepare_next_round(spans, shape)
        for card, stage in zip(self._cards, self._stages, strict=True):
            with self._launching(card):
                if stage is not last:
                    stage.follow(last, shape)
                stage.start_prepared_round(shape, lengths)

    def recount(self, slot: int, reply: Sequence[int]) -> None:
        with self._cards[-1].current():
            super().recount(slot, reply)

    def finish_round(self) -> list[Outcome]:
        outcomes = super().finish_round()
        for stage in self._stages[:-1]:
            stage.read_traffic()
        return outcomes

    def clear_nonfinite(self) -> None:
        for card, stage in zip(self._cards, self._stages, strict=True):
            with card.current():
                stage.clear_nonfinite()

    def close(self) -> None:
        self._synchronize()
        for card, stage in zip(self._cards, self._stages, strict=True):
            with card.current():
                stage.close()
        del self._stages, self.runner, self.storage

    @contextmanager
    def _launching(self, card: Card) -> Iterator[None]:
        try:
            with card.current():
                yield
        except BaseException:
            self._synchronize()  # nothing will wait for the stages that have begun the pass
            raise

    def _synchronize(self) -> None:
        for card in self._cards:
            card.synchronize()


class PipelineStorage:
    """A `BlockStorage` whose pages and host blocks each have a part on every stage."""

    def __init__(self, cards: Sequence[Card], parts: Sequence[TensorStorage]) -> None:
        self._cards, self._parts = cards, parts
        self.host_blocks = min(part.host_blocks for part in parts)
        self.block_bytes = sum(part.block_bytes for part in parts)

    def map_pages(self, slot: int, first: int, physical: Sequence[int]) -> None:
        self._on_each(lambda part: part.map_pages(slot, first, physical))

    def quantise_pages(self, slot: int, first: int, count: int) -> None:
        self._on_each(lambda part: part.quantise_pages(slot, first, count))

    def restore_hot_pages(self, slot: int, pages: int) -> None:
        self._on_each(lambda part: part.restore_hot_pages(slot, pages))

    def save_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.save_pages(physical, blocks))

    def load_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.load_pages(physical, blocks))

    def ring_blocks(self, pages: int, drafter: bool) -> int:
        """A stage that needs fewer fills its part of the first ones."""
        return max(part.ring_blocks(pages, drafter) for part in self._parts)

    def save_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.save_rings(slot, pages, drafter, blocks))

    def load_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.load_rings(slot, pages, drafter, blocks))

    def copy_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.copy_pages(physical, blocks))

    def copy_blocks(self, sources: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_each(lambda part: part.copy_blocks(sources, blocks))

    def fence(self) -> Callable[[], None]:
        fences: list[Callable[[], None]] = []
        self._on_each(lambda part: fences.append(part.fence()))

        def wait() -> None:
            for fence in fences:
                fence()

        return wait

    def view(self, block: int) -> tuple[memoryview, ...]:
        return tuple(part.view(block) for part in self._parts)

    def _on_each(self, call: Callable[[TensorStorage], None]) -> None:
        for card, part in zip(self._cards, self._parts, strict=True):
            with card.current():
                call(part)
