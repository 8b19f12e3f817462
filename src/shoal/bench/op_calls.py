"""Attributes a round's kernel times and bytes read to the parts of the model, for the profile.

One run records each call of a back-end operation: the kernels that it launches, and what they must
read. A second run, under PyTorch's profiler, gives the kernels' times, which are matched to the
calls by name and order.

A call's part and bytes follow from the types of its arguments, so fusing operations needs no change
here. Only weights and KV count as reads: activations are small enough to stay in the GPU's cache.
"""

from __future__ import annotations

import inspect
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from shoal.bench.timing import without_graphs
from shoal.core import PAGE_TOKENS
from shoal.engine.runner import Runner
from shoal.kernels.backend import TorchBackend
from shoal.kernels.batch import Batch, PagedKV, Routing
from shoal.kernels.kv_quant.layout import ColdKV, SparsePattern
from shoal.models.target import Target
from shoal.quant.matrix import Experts, Matrix

T = TypeVar("T")

HEAD, TAIL = "Head", "Layer tails"
_BY_NAME = {
    "fetch_experts": "Expert cache", "route_and_fetch": "Expert cache",
    "prefetch_experts": "Expert cache",
    "attend": "Attention", "route": "Router", "sample": "Sampling", "accept": "Sampling",
    "admit": "Paging", "fetch": "Paging",
}  # fmt: skip


UNMATCHED, FOREIGN = "Not matched to calls", "PyTorch and copies"


class OpCall(NamedTuple):
    part: str  # of the model
    kernels: list[str]  # in launch order; on the PyTorch reference, just the operation's name
    reads: dict[str, int]  # as `bytes_read` gives them
    host_us: float  # on the CPU, this is all of the call's time


class _Recorder:
    def __init__(self, runner: Runner) -> None:
        self.calls: list[OpCall] = []
        self._target, self._on_reference = runner.target, type(runner.ops) is TorchBackend
        self._routing: Routing | None = None
        self._drafting = False

    def op(self, name: str, op: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        kernels = [name] if self._on_reference else _launched_by(partial(op, *args, **keywords))
        began = time.perf_counter()
        result = op(*args, **keywords)
        host_us = 1e6 * (time.perf_counter() - began)
        arguments = inspect.signature(op).bind(*args, **keywords).arguments
        self._routing = next(found(Routing, [result, *arguments.values()]), self._routing)
        part = part_of(name, arguments, self._target)
        if self._drafting:
            part = "Drafter's head" if part == HEAD else "Drafter"
        self.calls.append(
            OpCall(part, kernels, bytes_read(name, arguments, self._routing), host_us)
        )
        return result

    def encode(self, encode: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        self._drafting = True  # everything from here to the round's end is drafting
        return encode(*args, **keywords)

    def round(self, round_: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        try:
            return round_(*args, **keywords)
        finally:
            self._drafting, self._routing = False, None


@contextmanager
def recording(runner: Runner) -> Iterator[list[OpCall]]:
    """Run rounds without graphs, and list their calls."""
    recorder = _Recorder(runner)
    with ExitStack() as undoing:

        def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
            setattr(owner, name, partial(wrapper, getattr(owner, name)))
            undoing.callback(delattr, owner, name)

        for name in dir(type(runner.ops)):
            if not name.startswith("_") and callable(getattr(runner.ops, name)):
                wrap(runner.ops, name, partial(recorder.op, name))
        if runner.drafter:
            wrap(runner.drafter, "encode", recorder.encode)
        wrap(runner, "round_without_graph", recorder.round)
        with without_graphs(runner):
            yield recorder.calls


def _launched_by(call: Callable[[], object]) -> list[str]:
    """The names of the kernels that a call would launch. None is run."""
    from shoal.kernels.runtime.launch import noting

    with noting() as noted:
        call()
    return [launch.name for launch in noted]


def found(kind: type[T], value: object) -> Iterator[T]:
    """Every `kind` in a value, however deep in lists and tuples."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from found(kind, item)


def part_of(op: str, arguments: Mapping[str, Any], target: Target) -> str:
    """The name of the part of the model that a call computes, such as "Attention"."""
    if op == "layer_tail":
        return TAIL
    values, spec, parts = list(arguments.values()), target.spec, []
    for experts in found(Experts, values):
        parts.append(
            f"Experts, {'gate/up' if experts.routed.columns == spec.hidden_size else 'down'}"
        )
    matrices = [] if op == "embed" else list(found(Matrix, values))
    if any(matrix.bands is target.head.bands for matrix in matrices):
        parts.append(HEAD)
    elif matrices:
        known = {layer.experts.count: "Router" for layer in spec.layers if layer.experts}
        known[spec.hidden_size] = "Projections out"
        parts.append(known.get(sum(matrix.rows for matrix in matrices), "Projections in"))
    named = (part for word, part in _BY_NAME.items() if word in op)
    return " + ".join(dict.fromkeys(parts)) or next(named, "Norms, rope and sums")


def bytes_read(op: str, arguments: Mapping[str, Any], routing: Routing | None) -> dict[str, int]:
    """The bytes that a call must read, keyed by a word in the name of the kernel that does.

    The weights are under "", which matches any kernel.
    """
    values = list(arguments.values())
    weights = 0 if op == "embed" else sum(map(_matrix_bytes, found(Matrix, values)))
    for experts in found(Experts, values):
        distinct = _distinct_experts(routing) if routing else 0
        weights += distinct * _matrix_bytes(experts.routed)
        weights += _matrix_bytes(experts.shared) if experts.shared else 0
    return {"": weights} | (_kv_bytes(arguments) if "attend" in op else {})


def _matrix_bytes(matrix: Matrix) -> int:
    """The bytes of a matrix, or of one expert in a stack of them."""
    return matrix.encoding.nbytes(matrix.rows * matrix.columns)


def _distinct_experts(routing: Routing) -> int:
    """How many routed experts the rows use, leaving out padding rows."""
    rows = zip(routing.ids.tolist(), routing.topk_weights.tolist(), strict=True)
    return len({expert for ids, weights in rows if any(weights) for expert in ids[: routing.top_k]})


def _kv_bytes(arguments: Mapping[str, Any]) -> dict[str, int]:
    values = list(arguments.values())
    batch, kv = next(found(Batch, values), None), next(found(PagedKV, values), None)
    cold, pattern = next(found(ColdKV, values), None), next(found(SparsePattern, values), None)
    if batch is None or kv is None:
        return {}
    plain_tokens = cold_pages = scanned_pages = 0
    for _, rows, start, _ in batch.spans.tolist():
        end, own = start + rows, (start + rows - 1) // PAGE_TOKENS
        window, pages = arguments.get("window"), max(own - pattern.tail, 0) if pattern else 0
        plain_tokens += min(end, window + rows - 1) if window else end - pages * PAGE_TOKENS
        if pattern and own >= pattern.dense:
            scanned_pages += 0 if pattern.recent else pages
            # Each row selects its own pages, so count the worst case, in which none is shared.
            pages = min(pages, pattern.picks * (1 if pattern.recent else rows))
        cold_pages += pages
    _, kv_heads, _, _, dim = kv.pool.shape
    read = {"attend": plain_tokens * 2 * kv_heads * dim * kv.pool.element_size()}
    if cold:
        index_bytes = cold.coding.key_bytes(4)
        page_bytes = cold.coding.record_bytes + (index_bytes if cold.coding.bits == 4 else 0)
        read["cold"] = cold_pages * kv_heads * page_bytes
        read["scan"] = scanned_pages * kv_heads * index_bytes
    return read


class KernelEvent(NamedTuple):
    kernel: str
    us: float


def profiled(work: Callable[[], object]) -> list[KernelEvent]:
    """The kernels that the GPU ran for `work`. Every later launch in this process is slower."""
    from torch.profiler import ProfilerActivity, profile

    torch.cuda.synchronize()
    # There is one cycle, but without `acc_events` PyTorch 2.11 warns of losing earlier ones.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    return in_order(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or ()
        if event.device_type.name == "CUDA"
    )


def in_order(spans: Iterable[tuple[float, float, str]]) -> list[KernelEvent]:
    """Events from (start, end, name). An overlap counts for the earlier kernel alone.

    So the events' times add up to the time that the GPU was busy.
    """
    events, busy_until = [], float("-inf")
    for start, end, name in sorted(spans):
        events.append(KernelEvent(_short(name), max(end - max(start, busy_until), 0)))
        busy_until = max(busy_until, end)
    return events


def by_kernel(
    calls: Sequence[OpCall], events: Sequence[KernelEvent], rounds: int
) -> list[dict[str, Any]]:
    """A round's mean launches, microseconds and bytes, for each kernel in each part of the model.

    The calls and the events must be of the same rounds. A kernel's nth event is matched to its nth
    launch. If their numbers differ, the kernel is reported under `UNMATCHED`.
    """
    launched = [_short(kernel) for call in calls for kernel in call.kernels]
    counts, times = Counter(launched), defaultdict(list)
    for event in _with_lost_events(events, launched, rounds):
        times[event.kernel].append(event.us)
    totals: dict[tuple[str, str], dict[str, float]] = defaultdict(
        lambda: {"launches": 0, "us": 0, "bytes": 0}
    )
    matched = {name: iter(us) for name, us in times.items() if len(us) == counts[name]}
    for call in calls:
        own = []
        for kernel in map(_short, call.kernels):
            key = call.part if kernel in matched else UNMATCHED, kernel
            us = next(matched[kernel]) if kernel in matched else 0
            totals[key]["launches"] += kernel in matched
            totals[key]["us"] += us
            own.append((us if kernel in matched else max(times[kernel], default=0), key))
        for word, nbytes in call.reads.items():
            named = [each for each in own if word in each[1][1]]
            _, slowest = max(named or own, default=(0, (FOREIGN, "any")))
            if nbytes:
                totals[slowest]["bytes"] += nbytes
    for kernel in times.keys() - matched.keys():
        total = totals[(UNMATCHED, kernel) if counts[kernel] else (FOREIGN, "any")]
        total["launches"] += len(times[kernel])
        total["us"] += sum(times[kernel])
    return [
        {"part": part, "kernel": kernel} | {name: value / rounds for name, value in total.items()}
        for (part, kernel), total in totals.items()
    ]


def _with_lost_events(
    events: Sequence[KernelEvent], launched: list[str], rounds: int
) -> Sequence[KernelEvent]:
    """The profiler may lose its first or last events. Fill them in from the nearest round."""
    known, size = set(launched), len(launched) // rounds
    ours = [event for event in events if event.kernel in known]
    names, lost = [event.kernel for event in ours], len(launched) - len(ours)
    if 0 < lost <= size <= len(ours):
        if names == launched[lost:]:
            return [*ours[size - lost : size], *events]
        if names == launched[:-lost]:
            return [*events, *ours[-size:][:lost]]
    return events


def _short(name: str) -> str:
    """A kernel's name without its C++ signature or its `_kernel` suffix."""
    return re.split(r"[<(]", name.removeprefix("void "))[0].removesuffix("_kernel").strip("_ ")
