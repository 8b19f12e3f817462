"""Rank 0's executor, which has every other rank make each of its calls too.

Only rank 0 has requests, a scheduler and a clock. The other ranks decide nothing, so they cannot
come to a different decision. A call travels as JSON: its method's name and its arguments.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from shoal.config import SamplingParams
from shoal.core import TokenLogprobs
from shoal.distributed.watchdog import Watchdog
from shoal.engine.ahead import NextSpan
from shoal.engine.executor import Executor, PrefillChunk
from shoal.engine.rounds import Outcome, RoundShape, Span
from shoal.engine.runner import Runner
from shoal.kernels.kv_quant.layout import ColdAttentionModes

if TYPE_CHECKING:
    from shoal.kv.disk.folder import BlockBytes
    from shoal.kv.disk.tier import BlockStorage, Fence

T = TypeVar("T")
Args = TypeVarTuple("Args")

_NAMED_TUPLES = {
    kind.__name__: kind for kind in (PrefillChunk, Span, RoundShape, ColdAttentionModes)
}


class BroadcastExecutor(Executor):
    """Sends each call to the other ranks, then makes it on this one."""

    queues_rounds = False  # every rank takes a round's tokens from rank 0, so they cannot differ

    def __init__(self, runner: Runner, watchdog: Watchdog) -> None:
        super().__init__(runner)
        self._watchdog = watchdog
        self.storage = BroadcastStorage(runner.storage, watchdog)

    def assign(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], masked: bool
    ) -> None:
        self._on_all_ranks(super().assign, slot, params, prompt, masked)

    def write_masks(self, first_row: int, masks: NDArray[np.int32]) -> None:
        self._on_all_ranks(super().write_masks, first_row, masks)

    def prefill(self, chunk: PrefillChunk) -> list[TokenLogprobs] | None:
        return self._on_all_ranks(super().prefill, chunk)

    def finish_prefill(self) -> bool:
        return self._on_all_ranks(super().finish_prefill)

    def start_round(self, spans: Sequence[Span], shape: RoundShape) -> None:
        self._on_all_ranks(super().start_round, spans, shape)

    def start_next_round(self, spans: Sequence[NextSpan], shape: RoundShape) -> None:
        raise NotImplementedError("`queues_rounds` is False in a tensor split.")

    def recount(self, slot: int, reply: Sequence[int]) -> None:
        raise NotImplementedError("Only rounds that were queued are ever dropped.")

    def finish_round(self) -> list[Outcome]:
        return self._on_all_ranks(super().finish_round)

    def clear_nonfinite(self) -> None:
        self._on_all_ranks(super().clear_nonfinite)

    def close(self) -> None:
        if not self._watchdog.failure:
            self._watchdog.dismiss()
        super().close()

    def _on_all_ranks(self, method: Callable[[*Args], T], *args: *Args) -> T:
        self._watchdog.check()
        result = _broadcast(self._watchdog, "executor", method, *args)
        self._watchdog.check()  # a collective that was aborted ends as if it had succeeded
        return result


class BroadcastStorage:
    """A `BlockStorage` whose copies every rank makes, each of its own KV heads."""

    def __init__(self, local: BlockStorage, watchdog: Watchdog) -> None:
        self._local, self._watchdog = local, watchdog
        self.host_blocks, self.block_bytes = local.host_blocks, local.block_bytes

    def map_pages(self, slot: int, first: int, physical: Sequence[int]) -> None:
        self._on_all_ranks(self._local.map_pages, slot, first, physical)

    def quantise_pages(self, slot: int, first: int, count: int) -> None:
        self._on_all_ranks(self._local.quantise_pages, slot, first, count)

    def restore_hot_pages(self, slot: int, pages: int) -> None:
        self._on_all_ranks(self._local.restore_hot_pages, slot, pages)

    def save_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.save_pages, physical, blocks)

    def load_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.load_pages, physical, blocks)

    def save_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.save_rings, slot, pages, drafter, blocks)

    def load_rings(self, slot: int, pages: int, drafter: bool, blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.load_rings, slot, pages, drafter, blocks)

    def copy_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.copy_pages, physical, blocks)

    def copy_blocks(self, sources: Sequence[int], blocks: Sequence[int]) -> None:
        self._on_all_ranks(self._local.copy_blocks, sources, blocks)

    def ring_blocks(self, pages: int, drafter: bool) -> int:
        return self._local.ring_blocks(pages, drafter)

    def fence(self) -> Fence:
        return self._local.fence()

    def view(self, block: int) -> BlockBytes:
        return self._local.view(block)

    def _on_all_ranks(self, method: Callable[[*Args], None], *args: *Args) -> None:
        """After a failure it copies nothing but does not raise, so requests can be cancelled."""
        if not self._watchdog.failure:
            _broadcast(self._watchdog, "storage", method, *args)


def follow_calls(
    executor: Executor, watchdog: Watchdog, answer: Callable[..., None] | None
) -> None:
    """Make rank 0's calls until it closes. `answer` takes its questions about the disk cache."""
    targets = {"executor": executor, "storage": executor.storage}
    while (message := watchdog.receive(0)) != ["close"]:
        if answer and message[0] == "ask":
            answer(*message[1:])
            continue
        target, name, args = message
        with watchdog.working():
            getattr(targets[target], name)(*_decode(args))


def _broadcast(watchdog: Watchdog, target: str, method: Callable[[*Args], T], *args: *Args) -> T:
    encoded = _encode(args)
    with watchdog.working():
        watchdog.send(target, method.__name__, encoded)
        return method(*args)


def _encode(value: Any) -> Any:
    """As JSON. A value that JSON has no type for becomes `{name of its type: its contents}`."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, np.ndarray):
        return {"int32": [value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, SamplingParams):
        return {"params": _encode(vars(value))}
    if isinstance(value, Mapping):
        return {"pairs": _encode(list(value.items()))}
    assert isinstance(value, Sequence)
    items = list(value) if set(map(type, value)) <= {int} else list(map(_encode, value))
    return {type(value).__name__: items} if type(value).__name__ in _NAMED_TUPLES else items


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, contents)] = value.items()
    contents = _decode(contents)
    match kind:
        case "int32":
            shape, data = contents
            return np.frombuffer(base64.b64decode(data), np.int32).reshape(shape).copy()
        case "params":
            return SamplingParams(**contents)
        case "pairs":
            return dict(contents)
    return _NAMED_TUPLES[kind](*contents)
