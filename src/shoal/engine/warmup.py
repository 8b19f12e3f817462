"""Getting a GPU ready, so that the first request compiles nothing and finds its memory reserved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from shoal.core import MAX_ROUND_ROWS, MAX_SPAN_ROWS, PAGE_TOKENS
from shoal.engine import rounds
from shoal.engine.executor import Executor, PrefillChunk
from shoal.engine.rounds import Span
from shoal.engine.runner import TURN_BUCKETS, Runner
from shoal.kernels.gemm.arithmetic import plain_arithmetic
from shoal.kernels.kv_quant.layout import ColdAttentionModes
from shoal.kv.device import calibration
from shoal.progress import Progress

if TYPE_CHECKING:
    from shoal.kernels.runtime.launch import Launch

_ALL = MAX_SPAN_ROWS  # as a count of drafts: as many as the drafter's block holds
# Rows, sequences and drafts. Attention has forms for 1, up to 4, and more rows to a sequence.
_ROUNDS = ((1, 1, 1), (16, 16, _ALL), (4, 1, 7), (8, 1, 7), (16, 1, _ALL))


def launches(runner: Runner) -> list[Launch]:
    """A launch of every compiled form of every kernel that this runner can call for.

    The tuner times each matmul as it was launched last, so the usual sizes come last.
    """
    from shoal.kernels.runtime.launch import noting

    capacity, chunk = runner.capacity, runner.capacity.chunk_tokens
    cold = ColdAttentionModes(True, capacity.kv.pattern.selects(capacity.context - 1))
    with noting() as noted, torch.inference_mode():
        if capacity.kv.fast_prefill:
            rows = min(PAGE_TOKENS, chunk)
            runner.prefill(Span(0, capacity.context - rows, [0] * rows), encodes=True, fast=True)
        # Each doubling of a chunk's rows may divide its cold pages among half as many blocks.
        for rows in (min(size, chunk) for size in (1024, 2048, *TURN_BUCKETS, chunk)):
            runner.prefill(Span(0, capacity.context - rows, [0] * rows), encodes=True)
        for rows, sequences, drafts in _ROUNDS:
            shape = runner.shape(rows, sequences, drafts, alternatives=False)
            words = torch.tensor(rounds.describe([], rows, sequences), dtype=torch.int32)
            for kinds in (cold, cold._replace(sweeping=False), ColdAttentionModes(False, False)):
                runner.round_without_graph(shape._replace(kinds=kinds), words.to(runner.device))
        if runner.target.has_head:
            results = torch.zeros(rounds.MAX_RESULT_INTS, dtype=torch.int32, device=runner.device)
            runner.rehearse_next_round(shape, 0, words.to(runner.device), results)
        runner.cache.full.cold.update_pool()
        runner.cache.full.quantise_pages(0, 0, 1)
    return noted


def calibration_launches(runner: Runner) -> list[Launch]:
    """Those of the one pass that calibrates the keys, whose matmuls are not worth tuning."""
    from shoal.kernels.runtime.launch import noting

    with noting() as noted, plain_arithmetic():
        runner.prefill(_first_chunk(runner, calibration.TOKENS), encodes=False)
    return noted


def scoring_launches(runner: Runner) -> list[Launch]:
    """The head's, over a chunk's rows: a few or many of them, after either kind of matmul."""
    from shoal.kernels.runtime.launch import noting

    with noting() as noted:
        for size in (MAX_ROUND_ROWS, 2 * MAX_ROUND_ROWS) if runner.target.has_head else ():
            # Encoding, since a stage knows only the passes that the one before it has rehearsed.
            states = runner.prefill(chunk := _first_chunk(runner, size), encodes=True)
            assert states
            for rows in {min(n, len(chunk.tokens)) for n in (1, 8, 16, MAX_ROUND_ROWS)}:
                runner.logprobs(states.rows(slice(rows)), chunk.tokens[:rows], alternatives=1)
            del states  # they lie in the workspace
    return noted


def warm_up(runner: Runner, progress: Progress) -> None:
    prepare(runner, progress)
    capture(Executor(runner), progress)


def prepare(runner: Runner, progress: Progress) -> None:
    """Compile the kernels, time the gemms' launch shapes, and run the largest chunk."""
    from shoal.kernels.gemm.autotune import is_large, tune
    from shoal.kernels.gemm.launcher import launch_gemm, listing
    from shoal.kernels.runtime.launch import compile_ahead, noting

    with listing() as gemms:
        noted = launches(runner)
    if runner.capacity.kv.bits < 16 or runner.capacity.kv.is_indexed(runner.capacity.context):
        noted += calibration_launches(runner)
    # Triton builds a kernel's launcher with the C compiler at its first launch, which would hold
    # up every stream. Asking for the launcher builds it now.
    for kernel in compile_ahead(noted, progress):
        _ = kernel.run
    with torch.inference_mode():
        tune(gemms, runner.in_workspace, progress)
    with noting() as tuned:  # the tuner compiles a shape for only one of the gemms that share it
        for gemm in filter(is_large, gemms):
            launch_gemm(gemm)
    compile_ahead(tuned + scoring_launches(runner), progress)
    torch.cuda.empty_cache()
    runner.prefill(_first_chunk(runner, runner.capacity.chunk_tokens), encodes=True)


def capture(executor: Executor, progress: Progress) -> None:
    """Capture the usual graphs."""
    runner = executor.runner
    capacity, pattern = runner.capacity, runner.capacity.kv.pattern
    for rows in TURN_BUCKETS:
        if runner.graph_for(span := _first_chunk(runner, rows), encodes=True):
            executor.prefill(PrefillChunk(span, uses_drafter=True, fast=False, layers=None))
            executor.finish_prefill()
    lengths = (capacity.context - 1, pattern.cold_from, 0)
    shapes = [runner.shape(MAX_ROUND_ROWS, capacity.slots, _ALL, alternatives=True)]
    shapes += dict.fromkeys(
        runner.shape(rows, 1, drafts, alternatives=False, kinds=kinds)
        for kinds in (rounds.kinds_of([Span(0, length, [0])], pattern) for length in lengths)
        for rows in (16, 8, 4, 1)
        for drafts in ((_ALL, 7, 0, None) if rows == 1 else (_ALL, 7, 0))
    )
    for done, shape in enumerate(shapes, 1):
        executor.start_round([], shape)
        executor.finish_round()
        progress("Warming up", done, len(shapes))


def _first_chunk(runner: Runner, rows: int) -> Span:
    rows = min(rows, runner.capacity.chunk_tokens)
    return Span(0, 0, [i % runner.target.spec.vocab for i in range(rows)])
