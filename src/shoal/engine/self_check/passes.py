"""Runs single passes without the scheduler or CUDA graphs, so that each kernel call is checked."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shoal.core import MAX_SPAN_ROWS
from shoal.engine import rounds
from shoal.engine.rounds import Span
from shoal.engine.runner import Runner
from shoal.engine.self_check.comparison import Comparison


class Passes:
    def __init__(self, runner: Runner, comparison: Comparison, name: str) -> None:
        self.runner, self._comparison, self._name = runner, comparison, name

    def prefill(
        self, slot: int, tokens: Sequence[int], start: int, end: int, fast: bool = False
    ) -> None:
        """Prefill positions `start` to `end` of a prompt, in the engine's own chunks."""
        chunk = self.runner.capacity.chunk_tokens
        while start < end:
            stop = min(end, (start // chunk + 1) * chunk)
            self._comparison.label = f"a prefill of {stop - start} rows at {start}, {self._name}"
            self._comparison.batch = None
            self.runner.prefill(Span(slot, start, tokens[start:stop]), encodes=True, fast=fast)
            start = stop

    @torch.inference_mode()
    def fill_page(self, slot: int, number: int) -> None:
        """Quantise a hot page, as the scheduler does when a round has filled it."""
        self._comparison.label = f"quantising page {number}, {self._name}"
        self.runner.cache.full.quantise_pages(slot, number, 1)

    @torch.inference_mode()
    def round(self, spans: Sequence[Span], rows: int, drafts: int | None = MAX_SPAN_ROWS) -> None:
        """Run one round of these spans, padded to `rows` rows."""
        runner = self.runner
        kinds = rounds.kinds_of(spans, runner.capacity.kv.pattern)
        shape = runner.shape(rows, len(spans), drafts, alternatives=False, kinds=kinds)
        described = rounds.describe(spans, shape.rows, shape.sequences)
        metadata = torch.tensor(described, dtype=torch.int32, device=runner.device)
        self._comparison.label = f"a round of {shape.rows} rows, {self._name}"
        self._comparison.batch = shape.batch(metadata)
        results = runner.round_without_graph(shape, metadata)
        if runner.target.has_head:
            runner.rehearse_next_round(shape, len(spans), metadata, results)
        runner.cache.full.cold.update_pool()
