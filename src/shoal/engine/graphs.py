"""Launching a pass, a function of one int32 buffer: from a CUDA graph, or by a direct call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from shoal.engine.workspace import Workspace
from shoal.garbage import uncollected
from shoal.kv.pinned import shared_words

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_GRAPHS = 40  # of one function. Each takes GPU memory, which the plan must bound

Shape = TypeVar("Shape", bound=Hashable)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: NDArray[np.int32]


class Direct(Generic[Shape]):
    """Calls `function(shape, int32 inputs) -> int32 outputs` at once."""

    def __init__(self, function: Callable[[Shape, Tensor], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._outputs: NDArray[np.int32]

    def start(self, shape: Shape, inputs: Sequence[int] | NDArray[np.int32]) -> None:
        packed = torch.tensor(inputs, dtype=torch.int32, device=self._device)
        self._outputs = self._function(shape, packed).cpu().numpy()

    def wait(self) -> NDArray[np.int32]:
        """The outputs, valid until the next start."""
        return self._outputs


class Graphs(Direct[Shape]):
    """Captures the function once for each shape. A run is one launch and one synchronisation."""

    def __init__(
        self, function: Callable[[Shape, Tensor], Tensor], device: torch.device, max_ints: int,
        workspace: Workspace,
    ) -> None:  # fmt: skip
        super().__init__(function, device)
        self._graphs: dict[Shape, _Captured] = {}
        self._workspace, self._done = workspace, torch.cuda.Event()
        self._inputs, self._host_inputs = shared_words(max_ints, device)
        self._results, self._host_results = shared_words(max_ints, device)

    def start(self, shape: Shape, inputs: Sequence[int] | NDArray[np.int32]) -> None:
        captured = self._graphs.pop(shape, None) or self._capture(shape, len(inputs))
        self._graphs[shape] = captured  # reinserted, so the dict is in LRU order
        self._host_inputs[: len(inputs)] = inputs
        captured.graph.replay()
        self._done.record()
        self._outputs = captured.outputs

    def wait(self) -> NDArray[np.int32]:
        self._done.synchronize()
        return self._outputs

    def _capture(self, shape: Shape, size: int) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        with uncollected(), torch.cuda.stream(self._workspace.stream):
            graph.capture_begin(self._workspace.handle, capture_error_mode="relaxed")
            try:
                # Adding 0 makes a kernel copy from and to pinned memory. A memcpy node in the
                # graph would add 5 microseconds each.
                results = self._function(shape, self._inputs[:size] + 0)
                torch.add(results, 0, out=self._results[: len(results)])
            finally:
                graph.capture_end()
        if len(self._graphs) >= MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return _Captured(graph, self._host_results[: len(results)])


def read_later(words: Tensor) -> Callable[[], NDArray[np.int32]]:
    """Queue a copy to the host. The function waits for that, and for nothing queued after it."""
    if not words.is_cuda:
        return lambda: words.numpy()
    on_host, done = words.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> NDArray[np.int32]:
        done.synchronize()
        return on_host.numpy()

    return wait
