"""Launching the CUDA kernels that multiply weights by activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import nvrtc, tiling
from shoal.kernels.batch import MAX_ROUND_ROWS, Operand, Routing, Scores
from shoal.kernels.launch import launch
from shoal.kernels.matrix import Matrix, cdiv
from shoal.kernels.routing import router_constants, router_fields
from shoal.kernels.tiling import Problem, Tiling

_AHEAD_BYTES = 6 * 2**20  # asking for more holds up the kernel that asks
_AHEAD_BYTES_OF_SEVERAL = 4 * 2**20  # a product of several rows waits less for its weights


class Ending(NamedTuple):
    """What becomes of the sums."""

    kind: Literal["FLOATS", "BFLOAT16S", "SWIGLU", "STREAM"]
    out: Tensor | None  # [rows or pairs, parts, outputs]; for STREAM, the new stream
    made: Operand | None = None  # by SWIGLU and STREAM
    stream: Tensor | None = None
    gain: Tensor | None = None
    eps: float = 0.0


class Product(NamedTuple):
    first: Matrix
    second: Matrix | None  # the shared expert; or in a round, a matrix stacked below the first
    x: Operand
    routing: Routing | None
    ending: Ending
    router: tuple[Scores, Tensor] | None = None  # with a lone row's position, to fill its routing

    @property
    def rows(self) -> int:
        return (self.routing.ids if self.routing else self.x.planes).shape[0]

    @property
    def items_first(self) -> bool:
        return self.rows <= MAX_ROUND_ROWS and not self.routing

    def problem(self) -> Problem:
        first, second, x, routing, (kind, out, *_), _ = self
        if first.columns % 8:
            raise ShoalError(
                f"This model has a matrix {first.columns} wide, and the GPU kernels need multiples "
                "of 8. Run it with --device cpu."
            )
        bands = first.bands_each + (second.bands_each if second and not routing else 0)
        parts = out.shape[1] if out is not None and kind == "FLOATS" else 1
        encodings, rows = (first.encoding, (second or first).encoding), self.rows
        most_rows = next(most for most in tiling.ROW_CLASSES if most >= rows)
        norms = x.squares is not None
        return Problem(encodings, bands, first.columns, most_rows, bool(routing), parts, norms)

    def constants(self) -> dict[str, nvrtc.Constant]:
        first, second, x, routing, ending, router = self
        written = ending.made.planes if ending.made else ending.out
        assert written is not None
        return {
            "FIRST": first.encoding.name, "SECOND": (second or first).encoding.name,
            "COLUMNS": first.columns, "OUTPUTS": first.rows,
            "SECOND_OUTPUTS": second.rows if second else 0, "OUT_STRIDE": written.stride(-2),
            "ENDING": ending.kind, "NORMS": x.squares is not None, "ROUTED": bool(routing),
            "LISTED": bool(routing and routing.work), "ITEMS_FIRST": self.items_first,
            "PAIRED": x.paired is not None and not routing,
            "FANOUT": routing.ids.numel() // len(x.planes) if routing else 1,
            **(router_constants(router[0]) if router else {}),
        }  # fmt: skip

    def arguments(self, products: Tensor | None = None) -> list[nvrtc.Argument]:
        """`Arguments` in product.cuh."""
        first, second, x, routing, (_, out, made, stream, gain, eps), router = self
        lists = (
            routing.work[1:] if routing and routing.work else (routing and routing.ids, None, None)
        )
        return [
            first.bands, first.headroom, (second or first).bands, (second or first).headroom,
            *x, *lists, routing and routing.mix, products, stream, gain, out,
            *(made or (None,) * 4), *self._ahead(), self.rows, first.experts, float(eps),
            *(router_fields(*router, routing) if router and routing else ()),
        ]  # fmt: skip

    def _ahead(self) -> list[nvrtc.Argument]:
        """`Ahead` in product.cuh: the end of each band, which its block would come to last."""
        then, budget = self.first.then, _ahead_bytes(self.first.bands.device)
        if then is None:
            return [None, 0, 0, 0, 0]
        if isinstance(then, Tensor):
            return [then, 1, 0, 0, cdiv(then.nbytes, 128)]
        if self.rows > 1:
            budget = min(budget, _AHEAD_BYTES_OF_SEVERAL)
        if then.experts > 1 and self.routing:  # these are asked for while memory is still busy
            budget //= 2 * (self.routing.ids.shape[1] - 1)
        band_bytes = then.bands.stride(0) * then.bands.itemsize
        lines = min(budget // then.bands_each, band_bytes) // 128
        return [then.bands, then.bands_each, band_bytes, band_bytes - 128 * lines, lines]


_seen: ContextVar[list[Product] | None] = ContextVar("seen", default=None)


@contextmanager
def listing() -> Iterator[list[Product]]:
    """Collect the products that are taken, with their activations' shapes but not their memory."""
    products: list[Product] = []
    token = _seen.set(products)
    try:
        yield products
    finally:
        _seen.reset(token)


def multiply(product: Product, shape: Tiling | None = None) -> None:
    if (seen := _seen.get()) is not None:
        seen.append(
            mapped(product, lambda t: t.new_empty_strided(t.shape, t.stride(), device="meta"))
        )
    problem, (first, second, _, routing, *_) = product.problem(), product
    shape = shape or tiling.tiling_for(problem)
    blocks = shape.blocks(first.bands_each)
    if routing:
        items = len(routing.work.items) if routing.work else routing.ids.numel()
    else:
        items = cdiv(product.rows, 8 * shape.groups)
        blocks += shape.blocks(second.bands_each) if second else 0
    name = "round_product" if product.rows <= MAX_ROUND_ROWS else "prefill_product"
    constants = product.constants() | {k.upper(): v for k, v in shape._asdict().items()}
    launch(
        nvrtc.kernel(name, 32 * shape.warps, **constants, PARTS=problem.parts),
        (*((items, blocks) if product.items_first else (blocks, items)), problem.parts),
        *product.arguments(), shared_bytes=shape.shared_bytes(problem),
    )  # fmt: skip


def mix(product: Product, products: Tensor | None) -> None:
    """Gives the ending each row's weighted sum of its pairs' `products`. A lone row needs none."""
    problem, fanout = product.problem(), len(product.x.planes) // product.rows
    warps, resident = tiling.mixture_tiling(problem, fanout)
    constants = {**product.constants(), "FANOUT": fanout, "LONE": products is None}
    launch(
        nvrtc.kernel("mixture", 32 * warps, **constants, WARPS=warps, RESIDENT=resident),
        (problem.bands, cdiv(product.rows, 2 * warps)), *product.arguments(products),
    )  # fmt: skip


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same nest of tuples, with each tensor changed. Weights are no part of that."""
    if not isinstance(value, tuple):
        return change(value) if isinstance(value, Tensor) else value
    items = (mapped(item, change) for item in value)
    return value._make(items) if hasattr(value, "_make") else tuple(items)


@cache
def _ahead_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _AHEAD_BYTES
    return min(_AHEAD_BYTES, int(torch.cuda.get_device_properties(device).L2_cache_size) // 2)
