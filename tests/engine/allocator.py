"""A model of how PyTorch's CUDA allocator carves up one block, for passes on the meta device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SMALL_BYTES = 2**20  # these come from blocks of their own, and no smaller remainder is split off


class Allocations(TorchDispatchMode):
    """Lists (number, bytes) as each large tensor is made, and (number, 0) as it is freed."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {storage._cdata for storage in storages((args, kwargs))}
        for storage in storages(result):
            if storage._cdata not in given and storage.nbytes() > SMALL_BYTES:
                weakref.finalize(storage, self.events.append, (len(self.events), 0))
                self.events.append((len(self.events), storage.nbytes()))
        return result

    def fit_in(self, nbytes):
        """Each takes the smallest gap that will do."""
        taken = {}
        for number, size in self.events:
            if not size:
                del taken[number]
                continue
            edges = [0, *(edge for span in sorted(taken.values()) for edge in span), nbytes]
            gaps = [
                (b - a, a) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= size
            ]
            if not gaps:
                return False
            gap, start = min(gaps)
            taken[number] = start, start + (size if gap - size > SMALL_BYTES else gap)
        return True


def storages(values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta)
    return [tensor.untyped_storage() for tensor in tensors]
