"""Moving a few words between pinned host memory and the GPU. Its twin is `Tensor.copy_`."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.launch import launch
from shoal.kernels.matrix import cdiv

_BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _copy_kernel(source: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(source + i, i < count), i < count)


def copy_words(out: Tensor, source: Tensor) -> Tensor:
    """A kernel, because a graph that also holds copy nodes is slower to launch and to finish."""
    launch(_copy_kernel, (cdiv(len(source), _BLOCK),), source, out, len(source), BLOCK=_BLOCK)
    return out
