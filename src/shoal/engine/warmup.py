"""Getting a GPU ready, so that the first request compiles nothing and finds its memory reserved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from shoal.engine import rounds
from shoal.engine.rounds import Span
from shoal.engine.runner import Runner
from shoal.kernels.batch import MAX_ROUND_ROWS, MAX_SPAN_ROWS
from shoal.kernels.cold import Kinds
from shoal.progress import Progress

if TYPE_CHECKING:
    from shoal.kernels.launch import Launch

_ALL = MAX_SPAN_ROWS  # drafts: whatever the drafter's block holds


def launches(runner: Runner) -> list[Launch]:
    """A launch of every compiled form of every kernel that this runner can call for."""
    from shoal.kernels.launch import noting

    capacity = runner.capacity
    kinds = Kinds(True, capacity.policy.reach.selects(capacity.context - 1))
    with noting() as noted, torch.inference_mode():
        for rows, sequences, drafts in ((1, 1, 1), (8, 1, _ALL), (16, 1, _ALL), (16, 16, _ALL)):
            shape = runner.shape(rows, sequences, drafts, alternatives=False)
            words = torch.tensor(rounds.describe([], rows, sequences), dtype=torch.int32)
            runner.round_without_graph(shape._replace(kinds=kinds), words.to(runner.device))
        runner.cache.full.cold.follow()
        chunk = capacity.chunk_tokens
        tokens = [0] * min(2 * MAX_ROUND_ROWS, chunk)
        runner.prefill(Span(0, 0, tokens), encodes=True)
        runner.prefill(Span(0, 1, [0]), encodes=True)
        if capacity.context > chunk:
            runner.prefill(Span(0, 3 * chunk, tokens), encodes=True)
    return noted


def warm_up(runner: Runner, progress: Progress) -> None:
    from shoal.kernels.launch import compile_ahead

    compile_ahead(launches(runner), progress)
    torch.cuda.empty_cache()
    # Prefill goes first, since what cuBLAS keeps for good must not lie where a graph writes.
    tokens = [i % runner.target.spec.vocab for i in range(runner.capacity.chunk_tokens)]
    runner.prefill(Span(0, 0, tokens), encodes=True)
    shapes = [runner.shape(MAX_ROUND_ROWS, runner.capacity.slots, _ALL, alternatives=True)]
    shapes += dict.fromkeys(
        runner.shape(rows, 1, drafts, alternatives=False)
        for rows in (16, 8, 4, 1)
        for drafts in (_ALL, 7, 0)
    )
    for done, shape in enumerate(shapes, 1):
        runner.start_round([], shape)
        runner.finish_round()
        progress("Warming up", done, len(shapes))
