"""Turns a description of one matmul into a launch of decode_gemm, prefill_gemm or combine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels.batch import Activations, RouterLogits, Routing, uses_decode_kernels
from shoal.kernels.gemm import launch_shapes
from shoal.kernels.gemm.arithmetic import Arithmetic, arithmetic_for
from shoal.kernels.gemm.launch_shapes import CombineShape, GemmProblem, LaunchShape
from shoal.kernels.moe.routing import router_constants, router_fields
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import launch
from shoal.quant import codebooks
from shoal.quant.matrix import Matrix, cdiv

# How much of the next matmul's weights a kernel prefetches into L2. More would delay its own end.
_PREFETCH_BYTES = 6 * 2**20
_MULTI_ROW_PREFETCH_BYTES = 4 * 2**20  # with several rows, a matmul waits less for its weights
# Up to this many rows, an expert's band is seldom read by two blocks, so L2 need not keep it.
_READS_ONCE_ROWS = 16


class Epilogue(NamedTuple):
    """What the kernel does with its sums.

    FLOATS and BFLOAT16S store them in `out`. SWIGLU multiplies gate and up into `next_input`.
    RESIDUAL stores `stream` plus the sums in `out`, and begins the RMS norm of that in
    `next_input`.
    """

    kind: Literal["FLOATS", "BFLOAT16S", "SWIGLU", "RESIDUAL"]
    out: Tensor | None  # [rows or pairs, parts, outputs]; for RESIDUAL, [rows, outputs]
    next_input: Activations | None = None
    stream: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 0.0


class Gemm(NamedTuple):
    """One launch's work: x times `first`, which with a `routing` holds a matrix for each expert."""

    first: Matrix
    second: Matrix | None  # the shared expert; or, without routing, a matrix stacked below `first`
    x: Activations
    routing: Routing | None
    epilogue: Epilogue
    # For a single row, its router's logits and its position: the kernel then fills in `routing`.
    router: tuple[RouterLogits, Tensor] | None = None
    # For a single row: the epilogue gets the weighted sum of its experts' outputs, from combine.cu.
    combines: bool = False

    @property
    def rows(self) -> int:
        return (self.routing.ids if self.routing else self.x.planes).shape[0]

    @property
    def items_first(self) -> bool:
        """Whether the grid's first axis is over rows, so that blocks that share weights adjoin."""
        return uses_decode_kernels(self.rows) and not self.routing

    def arithmetic(self) -> Arithmetic:
        return arithmetic_for(self.first, self.second or self.first, self.rows)

    def problem(self) -> GemmProblem:
        first, second, x, routing, (kind, out, *_), *_ = self
        if first.columns % 8:
            raise ShoalError(
                f"This model has a matrix {first.columns} wide, and the GPU kernels need multiples "
                "of 8. Run it with --device cpu."
            )
        bands = first.bands_each + (second.bands_each if second and not routing else 0)
        parts = out.shape[1] if out is not None and kind == "FLOATS" else 1
        encodings, rows = (first.encoding, (second or first).encoding), self.rows
        max_rows = next(limit for limit in launch_shapes.ROW_CLASSES if limit >= rows)
        norms = x.squares is not None
        arithmetic = self.arithmetic()
        return GemmProblem(
            encodings, bands, first.columns, max_rows, bool(routing), parts, norms,
            arithmetic.uses_tf32, arithmetic.float16_sums, len(x.planes) if self.combines else 0,
        )  # fmt: skip

    def constants(self) -> dict[str, nvrtc.Constant]:
        """The macros that gemm.cuh lists."""
        first, second, x, routing, epilogue, router, _ = self
        written = epilogue.next_input.planes if epilogue.next_input else epilogue.out
        assert written is not None and (second or first).scale == first.scale
        one, other, float16_sums = self.arithmetic()
        return {
            "FIRST": one.unpacker, "SECOND": other.unpacker, "FLOAT16_SUMS": float16_sums,
            "ROUTED_EXPERTS": first.experts,
            "COLUMNS": first.columns, "OUTPUTS": first.rows, "WEIGHT_SCALE": first.scale,
            "SECOND_OUTPUTS": second.rows if second else 0, "OUT_STRIDE": written.stride(-2),
            "EPILOGUE": epilogue.kind, "NORMS": x.squares is not None, "ROUTED": bool(routing),
            "LISTED": bool(routing and routing.work), "ITEMS_FIRST": self.items_first,
            "PAIRED": x.paired is not None and not routing, "CACHED": first.offload is not None,
            "FANOUT": routing.ids.numel() // len(x.planes) if routing else 1,
            **codebooks.macros(first.encoding, (second or first).encoding),
            **(router_constants(router[0]) if router else {}),
        }  # fmt: skip

    def arguments(self, expert_outputs: Tensor | None = None) -> list[nvrtc.Argument]:
        """The fields of `Arguments` in gemm.cuh."""
        first, second, x, routing, (_, out, next_input, stream, norm_weight, eps), router, _ = self
        lists = (
            routing.work[1:] if routing and routing.work else (routing and routing.ids, None, None)
        )
        slots, places, staging, _ = first.offload or (first.experts, None, None, None)
        one, other, _ = self.arithmetic()
        return [
            first.bands, one.headroom, (second or first).bands, other.headroom,
            *x, *lists, routing and routing.topk_weights, expert_outputs, stream, norm_weight, out,
            *(next_input or (None,) * 4), *self._prefetch(), places, staging,
            self.rows, first.experts, slots, float(eps),
            *(router_fields(*router, routing) if router and routing else ()),
        ]  # fmt: skip

    def _prefetch(self) -> list[nvrtc.Argument]:
        """The fields of `Prefetch` in gemm.cuh.

        It covers the end of each of the next matrix's bands, which that kernel would load last.
        """
        following, budget = self.first.prefetch_next, _prefetch_bytes(self.first.bands.device)
        if following is None:
            return [None, 0, 0, 0, 0]
        if isinstance(following, Tensor):
            return [following, 1, 0, 0, cdiv(following.nbytes, 128)]
        if self.rows > 1:
            budget = min(budget, _MULTI_ROW_PREFETCH_BYTES)
        if following.experts > 1 and self.routing:
            # The chosen experts share half the budget, since memory is still busy at that point.
            budget //= 2 * self.routing.top_k
        band_bytes = following.bands.stride(0) * following.bands.itemsize
        lines = min(budget // following.bands_each, band_bytes) // 128
        return [following.bands, following.bands_each, band_bytes, band_bytes - 128 * lines, lines]


_recorded: ContextVar[list[Gemm] | None] = ContextVar("recorded", default=None)


@contextmanager
def listing() -> Iterator[list[Gemm]]:
    """Collect the gemms that are launched, for autotuning. Their activations keep only shapes."""
    gemms: list[Gemm] = []
    token = _recorded.set(gemms)
    try:
        yield gemms
    finally:
        _recorded.reset(token)


def launch_gemm(gemm: Gemm, shape: LaunchShape | None = None) -> None:
    if (recorded := _recorded.get()) is not None:
        recorded.append(
            map_tensors(gemm, lambda t: t.new_empty_strided(t.shape, t.stride(), device="meta"))
        )
    problem, (first, second, _, routing, *_) = gemm.problem(), gemm
    shape = shape or launch_shapes.shape_for(problem)
    if isinstance(shape, CombineShape):
        launch_combine(gemm, None, shape)
        return
    blocks = shape.blocks(first.bands_each)
    if routing and not uses_decode_kernels(gemm.rows):  # each expert's last block may not be full
        items = routing.ids.numel() // (8 * shape.groups) + first.experts + 1
    elif routing:
        items = len(routing.work.items) if routing.work else routing.ids.numel()
    else:
        items = cdiv(gemm.rows, 8 * shape.groups)
        blocks += shape.blocks(second.bands_each) if second else 0
    name = "decode_gemm" if uses_decode_kernels(gemm.rows) else "prefill_gemm"
    constants = gemm.constants() | {k.upper(): v for k, v in shape._asdict().items()}
    if routing and 1 < gemm.rows <= _READS_ONCE_ROWS:
        constants["READS_ONCE"] = True
    launch(
        nvrtc.kernel(name, 32 * shape.warps, **constants, PARTS=problem.parts),
        (*((items, blocks) if gemm.items_first else (blocks, items)), problem.parts),
        *gemm.arguments(), shared_bytes=shape.shared_bytes(problem),
    )  # fmt: skip


def launch_combine(gemm: Gemm, expert_outputs: Tensor | None, shape: CombineShape) -> None:
    """Give the epilogue each row's weighted sum of its experts' outputs.

    For a single row `expert_outputs` is None, and the kernel does the experts' matmuls itself.
    """
    problem, fanout = gemm.problem(), len(gemm.x.planes) // gemm.rows
    warps, resident = shape
    constants = {**gemm.constants(), "FANOUT": fanout, "SINGLE_ROW": expert_outputs is None}
    launch(
        nvrtc.kernel("combine", 32 * warps, **constants, WARPS=warps, RESIDENT=resident),
        (problem.bands, cdiv(gemm.rows, 2 * warps)), *gemm.arguments(expert_outputs),
    )  # fmt: skip


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same nest of tuples, with `change` applied to each tensor. Weights are left alone."""
    if not isinstance(value, tuple):
        return change(value) if isinstance(value, Tensor) else value
    items = (map_tensors(item, change) for item in value)
    return value._make(items) if hasattr(value, "_make") else tuple(items)


@cache
def _prefetch_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _PREFETCH_BYTES
    return min(_PREFETCH_BYTES, int(torch.cuda.get_device_properties(device).L2_cache_size) // 2)
