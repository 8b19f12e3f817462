"""Compares each call of a back end with the PyTorch reference's call on the same arguments.

The pass goes on with the kernel's results, so errors never add up from one call to the next. The
reference runs on host copies: it needs no GPU memory, and shares no fault with the card or driver.
How two values are compared depends only on their type, so a new operation needs no code here.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.kernels.backend import Backend, TorchBackend
from shoal.kernels.batch import Activations, Addend, Batch, Counters, ExpertBytes, Routing
from shoal.kernels.kv_quant import reference as kv_quant_reference
from shoal.kernels.kv_quant.layout import ColdKV
from shoal.kernels.norm import reference as norm_reference
from shoal.kernels.sampling.state import SampledTokens
from shoal.quant.matrix import Matrix
from shoal.quant.tiles import TILE_ROWS

OPERATIONS = tuple(
    n
    for n in vars(TorchBackend)
    if not n.startswith(("_", "takes_")) and callable(getattr(TorchBackend, n))
)


_HOST = torch.device("cpu")
_MAX_WEIGHTS = 2**26  # dequantised at once: a real model's head would take a gigabyte of RAM


# Tolerances of relative error. Each is 2.5 times the widest that the kernels' own tests allow on a
# GPU, since this check sees many more rows. A kernel that uses a wrong address is off by 0.3 or
# more.
_FLOAT16, _BFLOAT16, _QUANTISED = 0.015, 0.025, 0.1
_ROWS_PER_TIE = 8  # one row in this many may choose another expert, through a near-tie

# Pairs of a place and its relative error, which is infinite where integers or shapes differ.
Differences = Iterator[tuple[str, float]]


class Finding(NamedTuple):
    """The call of an operation whose error was largest, relative to its tolerance."""

    error: float
    tolerance: float
    where: str  # the part of the results or arguments that had the error
    call: str

    @property
    def ratio(self) -> float:
        """Above 1, the kernel is wrong."""
        return self.error / self.tolerance

    def __str__(self) -> str:
        size = f"is off by {self.error:.2g} (limit {self.tolerance:.2g})"
        return f"{self.where} {size if self.error < float('inf') else 'differs'} in {self.call}"


@contextmanager
def replaced(ops: Backend, replacement: Callable[[str], Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replace each operation of a back end with `replacement(its name)`.

    All layers and caches share that one object, so this intercepts every call.
    """
    before = dict(vars(ops))
    vars(ops).update({name: replacement(name) for name in OPERATIONS})
    try:
        yield
    finally:
        for name in OPERATIONS:
            del vars(ops)[name]
        vars(ops).update(before)


class Comparison:
    def __init__(self, slack: float = 1.0) -> None:
        """`slack` multiplies every tolerance."""
        self.worst: dict[str, Finding] = {}
        self.calls = 0
        # The reference itself gave NaN or infinity while every kernel was still right. The weights
        # are then at fault, and later findings say nothing of the kernels.
        self.model_is_broken = False
        self.label = ""  # describes the current pass, for findings
        # The current pass's batch, which tells operations that take none which rows are padding.
        self.batch: Batch | None = None
        self._slack, self._reference = slack, TorchBackend()

    @property
    def wrong(self) -> dict[str, Finding]:
        return {name: finding for name, finding in self.worst.items() if finding.ratio > 1}

    @property
    def unreached(self) -> list[str]:
        """Of the operations that every card runs, which `layer_tail` is not."""
        return [name for name in OPERATIONS if name not in (*self.worst, "layer_tail")]

    @contextmanager
    def watching(self, ops: Backend) -> Iterator[None]:
        self._reference.kv_type = ops.kv_type
        try:
            with replaced(ops, lambda name: partial(self._call, name, getattr(ops, name))):
                yield
        finally:
            self.batch = None  # its tensors may be in the workspace, which must be freed

    def _call(self, name: str, kernel: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        reference = getattr(self._reference, name)
        self._note_batch((args, named))
        live = None if self.batch is None else self.batch.positions.cpu() >= 0
        # A real layer's experts are too many to copy. The matmuls that read them are checked.
        cached = [each for each in _everything_in(args) if isinstance(each, ExpertBytes)]
        if sum(each.home.nbytes for each in cached) > _MAX_WEIGHTS:
            return kernel(*args, **named)
        reference_args, reference_named = _on_host((args, named))
        result = kernel(*args, **named)
        self._note_batch(result)
        try:
            expected = reference(*reference_args, **reference_named)
        except TooLargeError:
            return result

        if not self.wrong and not _is_finite(expected, live):
            self.model_is_broken = True
        found = list(_result_differences(_on_host(result), expected, live))
        bind = inspect.signature(reference).bind
        reference_state = bind(*reference_args, **reference_named).arguments
        returned = _addresses(result)
        for argument, value in bind(*args, **named).arguments.items():
            # Skip an argument that the kernel reused for its result, as the reference does not.
            if not _addresses(value) <= returned:
                found += _argument_differences(argument, _on_host(value), reference_state[argument])
        where, error = max(found, key=lambda difference: difference[1])
        limit = self._slack * tolerance(args, named, result)
        finding = Finding(error, limit, where, self.label)
        self.worst[name] = max(self.worst.get(name, finding), finding, key=lambda f: f.ratio)
        self.calls += 1
        return result

    def _note_batch(self, value: Any) -> None:
        self.batch = next((b for b in _everything_in(value) if isinstance(b, Batch)), self.batch)


def _is_finite(result: Any, live: Tensor | None) -> bool:
    if isinstance(result, Activations):
        result = result.values()
    if isinstance(result, Tensor):
        return bool(_rows(result, live).isfinite().all())
    # A dead row's share of these two is undefined. A NaN in them shows in the next result.
    parts = {} if isinstance(result, Routing | Addend) else _parts_of(result)
    return all(_is_finite(part, live) for part in parts.values())


def _addresses(value: Any) -> set[int]:
    return {each.data_ptr() for each in _everything_in(value) if isinstance(each, Tensor)}


class TooLargeError(Exception):
    """The reference would dequantise too many weights at once, so the call goes unchecked."""


class _DeviceMatrix(Matrix):
    """A matrix that stays on the GPU, and copies to the host only the rows that are read."""

    @cached_property
    def floats(self) -> Tensor:
        return self.read(0, self.bands_each)[: self.rows]

    def read(self, first_band: int, bands: int) -> Tensor:
        if bands * TILE_ROWS * self.columns > _MAX_WEIGHTS:
            raise TooLargeError
        near = replace(self, bands=self.bands[first_band : first_band + bands].cpu())
        return Matrix.read(near, 0, bands)

    def read_expert(self, expert: int) -> Tensor:
        """From RAM where that has every expert, so that a wrong fetch shows too."""
        if self.offload and len(self.offload.home) == self.experts * self.bands_each:
            return replace(self, bands=self.offload.home, offload=None).read_expert(expert)
        return super().read_expert(expert)


def _parts_of(value: Any) -> dict[Any, Any]:
    """A container's items, by name or index. A weight matrix is not taken apart."""
    if is_dataclass(value) and not isinstance(value, Matrix):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return value if isinstance(value, dict) else {}


def _everything_in(value: Any) -> list[Any]:
    """The value, its parts, their parts and so on."""
    return [value, *(each for part in _parts_of(value).values() for each in _everything_in(part))]


def _on_host(value: Any, copied: dict[object, Tensor] | None = None) -> Any:
    """A deep copy on the host. A tensor that appears twice is copied once, and stays shared."""
    copied = {} if copied is None else copied
    if isinstance(value, Tensor):
        place = value.data_ptr(), value.shape, value.stride(), value.dtype
        if place not in copied:
            copied[place] = value.to(_HOST, copy=True, memory_format=torch.contiguous_format)
        return copied[place]
    if isinstance(value, Matrix):
        return _DeviceMatrix(**{field.name: getattr(value, field.name) for field in fields(value)})
    if isinstance(value, Counters):
        return Counters(_HOST)
    parts = {name: _on_host(part, copied) for name, part in _parts_of(value).items()}
    # The reference indexes by every expert id, but a padding row's ids are undefined.
    if isinstance(value, Routing):
        parts["ids"] = parts["ids"] * parts["topk_weights"].any(1, keepdim=True)
    if not parts:
        return value
    if is_dataclass(value) or hasattr(value, "_fields"):
        return type(value)(**parts)
    return parts if isinstance(value, dict) else type(value)(parts.values())


def tolerance(*values: Any) -> float:
    """The tolerance for the least precise number format among a call's arguments and results."""
    found = _everything_in(values)
    stores = [each for each in found if isinstance(each, ColdKV)]
    if any(cold.coding.bits < 16 or cold.keys is not None for cold in stores):
        return _QUANTISED
    coarse = any(isinstance(each, Tensor) and each.dtype == torch.bfloat16 for each in found)
    return _BFLOAT16 if coarse else _FLOAT16


def _result_differences(actual: Any, expected: Any, live: Tensor | None) -> Differences:
    """Compare results. `live` marks the rows that are not padding, which kernels may skip."""
    routings = (
        [r for r in _everything_in(x) if isinstance(r, Routing)] for x in (actual, expected)
    )
    for routing, reference in zip(*routings, strict=True):
        yield "routing", _routing_error(routing, reference)
        # Rows that chose other experts have other results, so they are compared no further.
        live = reference.topk_weights.any(1) & (routing.ids == reference.ids).all(1)
    yield from _differences("result", actual, expected, live)


def _argument_differences(where: str, actual: Any, expected: Any) -> Differences:
    """Compare what the kernel and the reference each left in their copy of an argument."""
    if isinstance(expected, Tensor):
        yield where, _error(*(torch.atleast_2d(x).flatten(0, -2) for x in (actual, expected)))
    elif isinstance(expected, ColdKV):
        yield from _argument_differences(where, _dequantised(actual), _dequantised(expected))
    elif not isinstance(expected, Routing):  # only the kernels fill in a routing's work list
        actual_parts = _parts_of(actual)
        for name, part in _parts_of(expected).items():
            yield from _argument_differences(f"{where}.{name}", actual_parts[name], part)


def _differences(where: str, actual: Any, expected: Any, live: Tensor | None) -> Differences:
    if isinstance(expected, Tensor):
        if (
            actual.ndim == expected.ndim == 3 and actual.shape[1] != expected.shape[1]
        ):  # partial sums
            actual, expected = actual.sum(1), expected.sum(1)
        yield where, _error(_rows(actual, live), _rows(expected, live))
    elif isinstance(expected, Activations):
        yield from _differences(where, actual.values(), expected.values(), live)
    elif isinstance(expected, Addend):
        yield from _differences(
            where, norm_reference.total(actual), norm_reference.total(expected), live
        )
    elif isinstance(expected, SampledTokens):
        yield from _differences(f"{where}.tokens", actual.tokens, expected.tokens, live)
        # A near-certain token's log-probability is too near 0 for a relative error.
        yield from _differences(
            f"{where}.logprobs", actual.logprobs - 1, expected.logprobs - 1, live
        )
    elif isinstance(expected, Batch):
        yield from _differences(f"{where}.positions", actual.positions, expected.positions, None)
        yield from _differences(
            f"{where}.spans", actual.spans, expected.spans, expected.spans[:, 1] > 0
        )
        rows = ([batch.tokens, batch.slots, batch.depths] for batch in (actual, expected))
        yield from _differences(where, next(rows), next(rows), expected.positions >= 0)
    elif isinstance(expected, int | float | None):
        yield where, 0.0 if isinstance(actual, type(expected)) and actual == expected else math.inf
    elif not isinstance(expected, Routing | Counters):
        actual_parts, parts = _parts_of(actual), _parts_of(expected)
        if not parts:
            raise TypeError(f"There is no rule to compare a {type(expected).__name__}")
        for name, part in parts.items():
            yield from _differences(f"{where}.{name}", actual_parts[name], part, live)


def _rows(tensor: Tensor, live: Tensor | None) -> Tensor:
    """The live rows, each flattened. A tensor may have a row for each expert of each token."""
    rows = tensor.unsqueeze(-1).flatten(1)
    if live is None or len(rows) % len(live):
        return rows
    return rows[live.repeat_interleave(len(rows) // len(live))]


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row, so that large rows cannot hide a wrong small one.

    A row's norm counts as at least the median, since a sum that cancels keeps its terms' errors.
    """
    if actual.shape != expected.shape:
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    # Memory that neither has written may hold NaN in both.
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    differing = ~same.all(1)
    if not differing.any():
        return 0.0
    actual, expected, same = (
        actual[differing].double(),
        expected[differing].double(),
        same[differing],
    )
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=1)
    errors = (actual - expected).masked_fill(same, 0).norm(dim=1) / sizes.clamp(min=sizes.median())
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _routing_error(actual: Routing, expected: Routing) -> float:
    """The error of the experts' weights, or infinity if the choice of experts is wrong.

    A few rows may differ in the expert that the reference ranked last, and in no other.
    """
    if actual.ids.shape != expected.ids.shape:
        return math.inf
    live = expected.topk_weights.any(1)
    matches = expected.ids[live, :, None] == actual.ids[live, None, :]  # [rows, expected, actual]
    found = matches.any(2)
    agreed = found.all(1)
    found[:, expected.top_k - 1] = True
    if not found.all() or (~agreed).sum() > 1 + len(agreed) // _ROWS_PER_TIE:
        return math.inf
    weights = (matches * actual.topk_weights[live, None, :]).sum(2)
    return _error(weights[agreed], expected.topk_weights[live][agreed])


def _dequantised(cold: ColdKV) -> dict[str, Any]:
    """Cold pages as numbers, since a tiny difference in rounding changes their bytes."""
    physical_pages = torch.arange(cold.places.shape[1])
    evicted = cold._replace(places=torch.full_like(cold.places, -1))
    pages = {
        "pool": kv_quant_reference.read(cold, physical_pages),
        "home": kv_quant_reference.read(evicted, physical_pages),
    }
    if cold.keys is not None:
        pages["keys"] = kv_quant_reference.decode_keys(cold.keys, 4, cold)
    # Compare only which pages were read. A near miss's interest jumps at a threshold, and only
    # guides the pool.
    rest = cold._asdict() | {"interest": cold.interest >= 1}
    return rest | {name: numbers.flatten(-2) for name, numbers in pages.items()}
