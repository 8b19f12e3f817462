"""`slabs.py` in PyTorch."""

from torch import Tensor

from shoal.kernels.attention_twin import attend_over
from shoal.kernels.cold import Partial


def attend_slab(queries: Tensor, slab: Tensor, earlier: Partial | None) -> Partial:
    return attend_over(queries, slab.flatten(2, 3), None, earlier)
