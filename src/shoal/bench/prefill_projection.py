"""Projects a prefill onto an RTX 3090, launch by launch, with no GPU.

The model runs on PyTorch's meta device, where launchers choose an RTX card's shapes. For each
kernel that uses the tensor cores, a function here says how many turns of which loops its blocks
run, and what bytes they move. Every other kernel is charged its tensors' bytes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from shoal.bench.machine_code import Code, Loop
from shoal.bench.rtx3090 import SMS, Estimate, Steps, Work, estimate, resident_blocks, streaming
from shoal.core import PAGE_TOKENS
from shoal.engine.rounds import Span
from shoal.engine.runner import Runner
from shoal.kernels.kv_quant.layout import PageFormat
from shoal.kernels.runtime import nvrtc
from shoal.kv.config import KVConfig
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import cdiv

_OUTLIER_SHARE = 0.1  # of layers, whose experts' down matmul reads outliers: Laguna XS's last four
_POOL_BYTES = 2**24  # the most that a light kernel touches of a cache or table: a chunk's KV
_MEAN_RUN, _SCAN_WARPS = 16, 4  # RUN in attend_cold.cu, and WARPS in scan.cu


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


class Launch(NamedTuple):
    kernel: nvrtc.Kernel | None  # None for Triton's and PyTorch's
    grid: tuple[int, ...]
    shared_bytes: int
    args: tuple[Any, ...]  # with a Shape for each tensor

    def shapes(self, dtype: torch.dtype | None = None) -> list[Shape]:
        return [a for a in self.args if isinstance(a, Shape) and dtype in (None, a.dtype)]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: Counter[Launch] = Counter()

    def note(self, kernel: nvrtc.Kernel | None, grid: Any, shared_bytes: int, args: Any) -> None:
        args = (Shape(tuple(a.shape), a.dtype) if isinstance(a, Tensor) else a for a in args)
        self.launches[Launch(kernel, tuple(grid), shared_bytes, tuple(args))] += 1

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), keywords: Any = None) -> Any:
        out = op(*args, **keywords or {})
        if isinstance(out, Tensor) and out.is_meta and not op.is_view and "empty" not in op.name():
            moved = args[-1] if "index_copy" in op.name() else out
            self.note(None, (), 0, (moved.flatten(), moved.flatten()))  # read, and written
        return out


def launches(run: Callable[[], object]) -> Counter[Launch]:
    """What `run` launches. Its tensors must be on the meta device."""
    recorder = _Recorder()

    def triton_launcher(*_: object) -> Callable[..., None]:
        return lambda *args, **_: recorder.note(None, (), 0, args)

    with (
        patch.object(nvrtc, "run", recorder.note),
        patch.object(KernelInterface, "__getitem__", triton_launcher),
        recorder,
    ):
        run()
    return recorder.launches


def chunks(tokens: int, size: int, fast: bool) -> Iterator[tuple[int, int, bool]]:
    """The start and end of each chunk of a prompt, and whether it is fast, as in engine/loop.py."""
    start, kv = 0, KVConfig(fast_prefill=fast)
    while start < tokens - 1:
        end, skips = kv.cut_chunk(start, min(start // size * size + size, tokens - 1), tokens)
        yield start, end, skips
        start = end


def project(
    runner: Runner, prompt: Iterable[tuple[int, int, bool]]
) -> dict[str, list[tuple[Estimate, int]]]:
    """For each kind of kernel, the estimates of its launches, and how often each is made."""
    kinds: dict[str, list[tuple[Estimate, int]]] = {}
    for start, end, fast in prompt:
        run = partial(runner.prefill, Span(0, start, [0] * (end - start)), True, fast)
        for launch, count in launches(run).items():
            kinds.setdefault(_kind(launch), []).append((time_of(launch, start), count))
    return kinds


def _kind(launch: Launch) -> str:
    name = launch.kernel.name if launch.kernel else ""
    if launch.kernel and name == "prefill_gemm":
        return "Experts" if dict(launch.kernel.constants)["ROUTED"] else "Projections and routers"
    return {
        "attend_chunk": "Windows, hot pages and the chunk", "attend_cold": "Cold pages",
        "attend_plain": "Cold pages", "scan": "Scan and pick", "pick": "Scan and pick",
    }.get(name, "Norms, rope, merges and copies")  # fmt: skip


@cache
def code_of(kernel: nvrtc.Kernel) -> Code:
    return Code.of(nvrtc.cubin(kernel, 86))


def time_of(launch: Launch, start: int) -> Estimate:
    """For a launch in the chunk that begins at position `start`."""
    if launch.kernel and launch.kernel.name in _WORK:
        return _heavy(launch, launch.kernel, 0 if launch.kernel.name == "prefill_gemm" else start)
    return streaming(sum(map(_touched, launch.shapes())))


@cache
def _heavy(launch: Launch, kernel: nvrtc.Kernel, start: int) -> Estimate:
    code = code_of(kernel)
    blocks, nbytes = _WORK[kernel.name](launch, kernel, code, start)
    return estimate(Work(code, kernel.threads, launch.shared_bytes, blocks, nbytes))


def _touched(shape: Shape) -> int:
    pooled = len(shape.sizes) > 4 or shape.dtype in (torch.uint8, torch.int32)
    return min(shape.nbytes, _POOL_BYTES) if pooled else shape.nbytes


def main_loop(code: Code) -> Loop:
    """The loop with the most products in a turn. Of equals, a slower one is a rare fallback."""
    return max(code.loops, key=lambda a: (code.turn(a)["operations"], -code.turn(a)["tensor"]))


def _turns(code: Code, loop: Loop, operations: float, threads: int) -> tuple[Loop, float]:
    """The turns in which a block does so many operations."""
    return loop, operations / (threads // 32) / code.turn(loop)["operations"]


def _gemm(launch: Launch, kernel: nvrtc.Kernel, code: Code, _: int) -> tuple[list[Steps], float]:
    """Blocks that run together share their reads through L2, and nothing stays there any longer."""
    sizes: dict[str, Any] = dict(kernel.constants)
    columns, outputs, tile = sizes["COLUMNS"], sizes["OUTPUTS"], 8 * sizes["GROUPS"]
    across, (rows, experts) = launch.grid[0], launch.args[-4:-2]
    counts = [rows]
    if sizes["ROUTED"]:  # experts get anything from no rows to twice the mean
        pairs = max(launch.shapes(torch.float16)[0].sizes[0], rows * sizes["FANOUT"])
        counts = [rows] if sizes["SECOND_OUTPUTS"] else []  # the shared expert's
        mean = (pairs - sum(counts)) / experts
        order = Random(0).sample(range(experts), experts)
        counts += [round(mean * (2 * i + 1) / experts) for i in order]
    items = [min(tile, count - first) for count in counts for first in range(0, count, tile)]

    # An expert's last rows run in a loop that is compiled for fewer.
    full = _turns(code, main_loop(code), 2 * tile * columns * outputs / across, kernel.threads)
    most = code.turn(full[0])["operations"]
    by_time = sorted(code.loops, key=lambda loop: code.turn(loop)["tensor"])
    outliers = _OUTLIER_SHARE * (sizes["ROUTED"] and sizes["EPILOGUE"] != "SWIGLU")
    blocks: list[Steps] = []
    for count in items:
        loop = next(a for a in by_time if code.turn(a)["operations"] * tile >= count * most)
        blocks += [((loop, full[1]), (by_time[-1], outliers * full[1]))] * across

    wave = SMS * resident_blocks(code, kernel.threads, launch.shared_bytes)
    reads = len(items) if sizes["ROUTED"] else cdiv(len(blocks), wave)
    weights = reads * Encoding[sizes["FIRST"].removeprefix("NARROW_")].nbytes(outputs * columns)
    inputs = 2 * columns * cdiv(across, wave)
    written = outputs * (4 if sizes["EPILOGUE"] == "FLOATS" else 2)
    return blocks, weights + sum(items) * (inputs + written)


def _attention(
    launch: Launch, kernel: nvrtc.Kernel, code: Code, start: int
) -> tuple[list[Steps], float]:
    """Every block is charged for reading its pages from memory, as if there were no L2."""
    sizes: dict[str, Any] = dict(kernel.constants)
    queries = next(shape for shape in launch.shapes(torch.bfloat16) if len(shape.sizes) == 3)
    (rows, heads, dim), kv_heads = queries.sizes, sizes["KV_HEADS"]
    each_warp = 16 * sizes["BLOCKS"] if kernel.name == "attend_cold" else 8 * sizes["EIGHTS"]
    tile, group = each_warp * kernel.threads // 32, heads // kv_heads
    pages = []
    if kernel.name == "attend_chunk":
        window, tail, _ = launch.args[-3:]
        cold = max(start // PAGE_TOKENS - tail, 0) if tail else 0
        for begin in reversed(range(0, rows * group, tile)):
            oldest = max(start + begin // group - window + 1, 0)
            newest = start + min((begin + tile - 1) // group, rows - 1)
            pages += [newest // PAGE_TOKENS - oldest // PAGE_TOKENS + 1 - cold] * kv_heads
    else:
        tail, count = launch.args[-2:]
        listed = min(start // PAGE_TOKENS - tail, count)
        pages = [cdiv(listed, launch.grid[1])] * math.prod(launch.grid)

    loop, turns = _turns(code, main_loop(code), 4 * tile * PAGE_TOKENS * dim, kernel.threads)
    blocks: list[Steps] = [((loop, n * turns),) for n in pages]
    if kernel.name == "attend_cold":
        runs = code.outer(loop), cdiv(pages[0], _MEAN_RUN)
        blocks = [(*blocks[0], runs)] * len(blocks)
    coding = PageFormat(sizes.get("BITS", 16), dim, 2)
    page_bytes = coding.record_bytes + coding.key_bytes(4) * (coding.bits == 4)
    return blocks, sum(pages) * page_bytes + len(pages) * tile * dim * (2 + 4)


def _scan(
    launch: Launch, kernel: nvrtc.Kernel, code: Code, start: int
) -> tuple[list[Steps], float]:
    sizes: dict[str, Any] = dict(kernel.constants)
    (tail, _, tiles, _), tile = launch.args[-4:], 16 * sizes["BLOCKS"]
    shares, turn_pages = launch.grid[0] // tiles, 8 * _SCAN_WARPS  # a run for each warp
    turns = cdiv(start // PAGE_TOKENS - tail, turn_pages)
    pages, means = code.loops
    blocks: list[Steps] = []
    for share in range(min(shares, turns)):
        keys = cdiv(turns - share, shares) * turn_pages * PAGE_TOKENS
        operations = 2 * tile * keys * sizes["WIDTH"]
        steps = (
            _turns(code, pages, operations, kernel.threads),
            _turns(code, means, operations / PAGE_TOKENS, kernel.threads),
        )
        blocks += [steps] * tiles * launch.grid[1]
    page_bytes = PageFormat(4, sizes["DIM"], 2).key_bytes(4) + 4 * tile
    return blocks, tiles * launch.grid[1] * turns * turn_pages * page_bytes


_WORK = {
    "prefill_gemm": _gemm, "attend_chunk": _attention, "attend_cold": _attention,
    "attend_plain": _attention, "scan": _scan,
}  # fmt: skip
