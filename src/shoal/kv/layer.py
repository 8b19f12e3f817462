"""What a layer asks of its cache."""

from __future__ import annotations

from typing import Protocol

from shoal.checkpoint.spec import LayerSpec
from shoal.kernels.batch import Batch, Operand, PagedKV, Projected, Queries
from shoal.kernels.twins import Twins


class LayerCache(Protocol):
    """One layer's cache for one pass."""

    @property
    def kv(self) -> PagedKV:
        """Where the pass writes its keys and values."""

    def attend(
        self, ops: Twins, queries: Queries | Projected, spec: LayerSpec, batch: Batch
    ) -> Operand:
        """Call before the next layer writes its own. It writes a projected row's itself."""
