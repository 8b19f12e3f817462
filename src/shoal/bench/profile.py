"""`shoal bench profile`: where a round's time goes, and what CUDA graphs and rings save.

The same rounds run three times: timed by the wall clock, with their calls recorded, and under
PyTorch's profiler.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shoal.bench.acceptance import RealisticReplay
from shoal.bench.ahead import launching_ahead
from shoal.bench.context import ROUND_ROWS
from shoal.bench.op_calls import KernelEvent, by_kernel, profiled, recording
from shoal.bench.reports import show_table
from shoal.bench.timing import SAMPLED, random_prompt, read_prompt, timed_run, without_graphs
from shoal.checkpoint.spec import ModelSpec
from shoal.core import PAGE_TOKENS, NoDrafts, Proposer, Request
from shoal.engine.engine import Engine
from shoal.engine.rounds import Span, describe
from shoal.engine.runner import Runner
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, PagedKV, Queries
from shoal.progress import Progress, silent
from shoal.quant.matrix import cdiv

PROFILED_ROUNDS = 8
_LEADING_ROUNDS = 2  # run before the profile starts, since a reply's first round has no drafts


_ROWS = 16
_ROUNDS_WITHOUT_GRAPHS = 12  # at least; few, since they are slow


def reply_tokens() -> int:
    """A reply long enough for all the profiled rounds, even if every draft is accepted."""
    return (_LEADING_ROUNDS + PROFILED_ROUNDS + 2) * max(ROUND_ROWS)


class Rounds:
    """A plain reply to one prompt, and the same reply in rounds of each size."""

    def __init__(self, engine: Engine, length: int, progress: Progress = silent) -> None:
        """Times the rounds by the wall clock. So make every `Rounds` before the first `profile`."""
        self._engine, self._length = engine, length
        self._prompt = random_prompt(engine, length, seed=length)
        read_prompt(engine, self._prompt, progress)
        self._recorded = self._prompt + timed_run(engine, self._request(1)).tokens
        self.ms, self._missed_bytes = {}, {}
        for rows in (1, *ROUND_ROWS):
            before, request = engine.traffic().misses, self._request(rows)
            self.ms[rows] = self._median_ms(request, rows)
            misses = (engine.traffic().misses - before) / request.stats.rounds
            self._missed_bytes[rows] = (
                misses * engine.runner.cache.full.cold.all.coding.record_bytes
            )

    def time_again(self, rows: int, tokens: int) -> float:
        return self._median_ms(self._request(rows, tokens), rows)

    def profile(self, rows: int) -> dict[str, Any]:
        runner = self._engine.runner
        with recording(runner) as calls, self._under_way(rows) as go_on:
            calls.clear()
            go_on()
        if runner.device.type == "cuda":
            with self._under_way(rows) as go_on:
                events = profiled(go_on)
        else:
            events = [
                KernelEvent(kernel, call.host_us) for call in calls for kernel in call.kernels
            ]
        kernels = by_kernel(calls, events, PROFILED_ROUNDS)
        return {
            "length": self._length,
            "rows": rows,
            "ms": self.ms[rows],
            "remainder_ms": self.ms[rows] - sum(kernel["us"] for kernel in kernels) / 1e3,
            "missed_bytes": self._missed_bytes[rows],
            "kernels": kernels,
        }

    def _request(self, rows: int, tokens: int | None = None) -> Request:
        proposer: Proposer = NoDrafts()
        if rows > 1:
            proposer = RealisticReplay(self._recorded, rows - 1, self._engine.runner.target.spec)
        params = replace(SAMPLED, max_tokens=tokens or reply_tokens())
        return Request(self._prompt, params, proposer=proposer)

    def _median_ms(self, request: Request, rows: int) -> float:
        with launching_ahead(self._engine, request):
            rounds = timed_run(self._engine, request).rounds
        return statistics.median(ms for n, ms in rounds if n == rows)

    @contextmanager
    def _under_way(self, rows: int) -> Iterator[Callable[[], None]]:
        """Start a reply, and yield a function that runs the rounds to be profiled."""
        engine, request = self._engine, self._request(rows)

        def step() -> None:
            for update in engine.step():
                if update.error:
                    raise update.error

        def go_on() -> None:
            for _ in range(PROFILED_ROUNDS):
                step()

        engine.submit(request)
        try:
            while request.stats.rounds < _LEADING_ROUNDS:
                step()
            yield go_on
        finally:
            engine.cancel(request)
            engine.step()  # collects the round in flight, before graphs are switched back on


def graph_replay(runner: Runner, rounds: Rounds) -> list[dict[str, Any]]:
    """Rounds with CUDA graphs and without. Call it before anything is profiled."""
    if runner.device.type != "cuda" or not runner.target.group.capturable:
        return []
    with without_graphs(runner):
        return [
            _saving(
                "Graph replay", "a plain step" if rows == 1 else f"a round of {rows} rows", "ms",
                rounds.ms[rows], rounds.time_again(rows, _ROUNDS_WITHOUT_GRAPHS * rows),
            )
            for rows in (1, _ROWS)
        ]  # fmt: skip


@torch.inference_mode()
def drafter_ring(runner: Runner) -> list[dict[str, Any]]:
    """Encoding only a round's rows for the drafter, against encoding its whole window again.

    This overwrites slot 0's drafter ring.
    """
    drafter, config = runner.drafter, runner.capacity
    if drafter is None:
        return []
    window = max(layer.window or config.context for layer in drafter.spec.body.layers)
    window = min(window, config.chunk_tokens)  # the workspace has room for no more

    def encoding_ms(rows: int) -> float:
        with runner.in_workspace():
            shape = (len(drafter.spec.taps), rows, runner.target.spec.hidden_size)
            taps, batch = torch.randn(shape, device=runner.device), _batch(0, rows, runner.device)
            encode = partial(drafter.encode, taps.unbind(), batch, runner.draft_cache.layers)
            return _device_ms(encode, runner.device)

    what = f"encoding {_ROWS} rows, not {window:,}"
    return [_saving("Drafter's ring", what, "ms", encoding_ms(_ROWS), encoding_ms(window))]


class WindowRings:
    """Attention in sliding-window layers, against the same layers over the whole context."""

    def __init__(self, runner: Runner) -> None:
        """Keeps no reference to the engine, since `measure` needs the memory that it holds."""
        self._ops: Backend = runner.ops
        self._spec: ModelSpec = runner.target.spec
        self._device, self._context = runner.device, runner.capacity.context
        self._ring_bytes = runner.cache.ring_bytes

    @torch.inference_mode()
    def measure(self) -> list[dict[str, Any]]:
        spec, device, dtype = self._spec, self._device, self._ops.kv_type
        layers = [layer for layer in spec.layers if layer.window]
        if not layers:
            return []
        pages = cdiv(self._context, PAGE_TOKENS)
        ring = cdiv(max(layer.window or 0 for layer in layers), PAGE_TOKENS) + 2
        # Each ring has pages of its own, or the GPU's cache would serve all but the first.
        numbers = torch.arange(max(pages, len(layers) * ring), dtype=torch.int32, device=device)
        shape = (2, spec.kv_heads, len(numbers), PAGE_TOKENS, spec.head_dim)
        pool = torch.randn(shape, dtype=dtype, device=device)

        def attention_ms(rows: int, in_rings: bool) -> float:
            batch, calls = _batch(self._context - rows, rows, device), []
            for i, layer in enumerate(layers):
                heads = torch.randn(rows, layer.heads, spec.head_dim, dtype=dtype, device=device)
                gates = torch.ones(rows, layer.heads, device=device) if spec.gated else None
                table = numbers[i * ring : (i + 1) * ring] if in_rings else numbers[:pages]
                kv, window = PagedKV(pool, table[None]), layer.window if in_rings else None
                calls.append((Queries(heads, gates), kv, window))
            return _device_ms(lambda: [self._ops.attend(*c, True, batch) for c in calls], device)

        name, where = "Window rings", f"{len(layers)} layers at {self._context:,} tokens"
        whole_bytes = len(layers) * pages * pool[:, :, 0].nbytes
        return [
            *(
                _saving(
                    name, f"attention of {rows} row{'s' * (rows > 1)}, {where}", "ms",
                    attention_ms(rows, in_rings=True), attention_ms(rows, in_rings=False),
                )
                for rows in (1, _ROWS)
            ),
            _saving(name, f"memory, {where}", "MiB", self._ring_bytes / 2**20, whole_bytes / 2**20),
        ]  # fmt: skip


def _saving(feature: str, what: str, unit: str, with_it: float, without: float) -> dict[str, Any]:
    return {"feature": feature, "what": what, "unit": unit, "with": with_it, "without": without}


def _batch(start: int, rows: int, device: torch.device) -> Batch:
    metadata = describe([Span(0, start, [0] * rows)], rows, 1)
    return Batch.over(torch.tensor(metadata, dtype=torch.int32, device=device), rows, rows)


def _device_ms(work: Callable[[], object], device: torch.device) -> float:
    """The time of `work`. On a GPU, only its kernels count, since a graph hides the launches."""
    work()
    if device.type == "cuda":
        repeats = 5
        events = profiled(lambda: [work() for _ in range(repeats)])
        return sum(event.us for event in events) / repeats / 1e3
    began = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - began)


def show_profile(profile: dict[str, Any], bandwidth: float) -> None:
    def line(name: str, kernels: Sequence[dict[str, Any]], more_us: float = 0) -> list[str]:
        launches, us, read = (sum(k[key] for k in kernels) for key in ("launches", "us", "bytes"))
        us += more_us
        streamed = [f"{read / 1e6:,.1f}", f"{1e8 * read / us / bandwidth:.0f}" if us else ""]
        each = f"{us / launches:,.1f}" if len(kernels) == 1 and launches else ""
        return [name, f"{launches:.0f}", f"{us:,.0f}", each, *(streamed if read else ())]

    def lines() -> Iterator[list[str]]:
        parts: dict[str, list[dict[str, Any]]] = {}
        for kernel in sorted(profile["kernels"], key=lambda kernel: -kernel["us"]):
            parts.setdefault(kernel["part"], []).append(kernel)
        for part, kernels in sorted(parts.items(), key=lambda p: -sum(k["us"] for k in p[1])):
            yield line(part, kernels)
            if len(kernels) > 1:
                yield from (line(f"  {kernel['kernel']}", [kernel]) for kernel in kernels)
        yield ["Gaps and host", "", f"{1e3 * profile['remainder_ms']:,.0f}"]
        yield line("In all, by the wall clock", profile["kernels"], 1e3 * profile["remainder_ms"])

    show_table([_title(profile), "launches", "us", "us each", "MB", "% of copy"], lines())


def show_projection(projection: dict[str, Any]) -> None:
    print(f"A projection for {projection['cards']}, not a measurement:")
    show_table(
        ["", "ms", "tokens/s (at tokens a round)"],
        (
            [
                _title(each) + (each["link"] and f", {each['link']} link"),
                f"{each['ms']:.1f}",
                ", ".join(f"{speed:.0f} ({tokens})" for tokens, speed in each["tokens_s"].items()),
            ]
            for each in projection["rounds"]
        ),
    )
    print(*projection["assumptions"], "", sep="\n")


def show_savings(savings: Sequence[dict[str, Any]]) -> None:
    def line(each: dict[str, Any]) -> list[str]:
        figures = each["with"], each["without"], each["without"] - each["with"]
        name = f"{each['feature']}: {each['what']}, {each['unit']}"
        return [name, *(f"{figure:,.{3 if each['unit'] == 'ms' else 1}f}" for figure in figures)]

    if savings:
        show_table(["", "with", "without", "saved"], map(line, savings))


def _title(round_: dict[str, Any]) -> str:
    name = "Plain step" if round_["rows"] == 1 else f"Round of {round_['rows']} rows"
    return f"{name} at {round_['length']:,} tokens"
