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

Describe = Callable[[Tensor, Tensor, Tensor], None]
"""Queues work that reads a run's inputs and outputs, and writes the next run's inputs."""


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: int  # how many words it writes


class Direct(Generic[Shape]):
    """Calls `function(shape, int32 inputs) -> int32 outputs` at once."""

    def __init__(self, function: Callable[[Shape, Tensor], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._inputs: Tensor
        self._prepared: Tensor  # on the host: the inputs that `prepare_next` has had worked out
        self._outputs: NDArray[np.int32]

    def start(self, shape: Shape, inputs: Sequence[int] | NDArray[np.int32] | None) -> None:
        """Without `inputs`, it takes those of `prepare_next`."""
        if inputs is not None:
            self._inputs = torch.tensor(inputs, dtype=torch.int32, device=self._device)
        self._outputs = self._function(shape, self._inputs).cpu().numpy()

    def prepare_next(self, size: int, describe: Describe) -> Callable[[], NDArray[np.int32]]:
        """Have the device work out the `size` inputs of a run that will be queued behind the last.

        Gives the last run's `wait`, which must be called before another run is prepared.
        """
        outputs, inputs = self._outputs, self._inputs.new_zeros(size)
        describe(self._inputs, torch.from_numpy(outputs).to(self._device), inputs)
        self._inputs, self._prepared = inputs, inputs.cpu()
        return lambda: outputs

    def copy_prepared(self, out: Tensor) -> None:
        """Queue a copy of the prepared inputs. The current stream may be another card's."""
        # By way of the card, since `out` may be in RAM too, and the host would wait for that copy.
        torch.add(self._prepared.to(out.device, non_blocking=True), 0, out=out)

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
        # A run's results move here before the run that was queued behind it overwrites them.
        self._kept, self._host_kept = shared_words(max_ints, device)
        self._was_prepared = torch.cuda.Event()

    def start(self, shape: Shape, inputs: Sequence[int] | NDArray[np.int32] | None) -> None:
        captured = self._graph_of(shape, len(self._prepared if inputs is None else inputs))
        if inputs is not None:
            self._host_inputs[: len(inputs)] = inputs
        captured.graph.replay()
        self._done.record()
        self._outputs = self._host_results[: captured.outputs]

    def prepare_next(self, size: int, describe: Describe) -> Callable[[], NDArray[np.int32]]:
        count, self._prepared = len(self._outputs), torch.from_numpy(self._host_inputs[:size])
        torch.add(self._results[:count], 0, out=self._kept[:count])
        describe(self._inputs, self._results, self._inputs[:size])
        self._was_prepared.record()

        def wait() -> NDArray[np.int32]:
            self._was_prepared.synchronize()
            return self._host_kept[:count]

        return wait

    def copy_prepared(self, out: Tensor) -> None:
        self._was_prepared.wait()
        super().copy_prepared(out)

    def wait(self) -> NDArray[np.int32]:
        self._done.synchronize()
        return self._outputs

    def _graph_of(self, shape: Shape, size: int) -> _Captured:
        captured = self._graphs.pop(shape, None) or self._capture(shape, size)
        self._graphs[shape] = captured  # reinserted, so the dict is in LRU order
        return captured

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
        return _Captured(graph, len(results))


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
