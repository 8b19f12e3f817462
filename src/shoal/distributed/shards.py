"""One rank's shard of a checkpoint: a narrower model, whose tensors are parts of the files'.

Heads and the inner width of every MLP and expert are divided. So each rank runs every chosen
expert, and the load is even whatever the routing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.checkpoint.files import ON_DISK, Files
from shoal.checkpoint.spec import ModelSpec
from shoal.checkpoint.tensors import Extent, StoredTensor
from shoal.errors import ShoalError

_BY_ROWS = {"attn_q", "attn_k", "attn_v", "attn_gate", "ffn_gate", "ffn_up"}
_BY_COLUMNS = {"attn_output", "ffn_down"}


@dataclass(frozen=True)
class _Columns(StoredTensor):
    """One rank's columns of a tensor.

    A row's part is shorter than a disk page, so whole rows are read and the rest is dropped.
    """

    rank: int = 0
    ranks: int = 1

    def select(self, first_row: int, rows: int) -> StoredTensor:
        return _columns(self._whole().select(first_row, rows), self.rank, self.ranks)

    def read_into(self, buffer: memoryview, files: Files = ON_DISK) -> None:
        data = np.empty((self.rows, self.ranks, self.row_bytes), np.uint8)
        self._whole().read_into(data.reshape(-1).data, files)
        np.frombuffer(buffer, np.uint8).reshape(self.rows, -1)[:] = data[:, self.rank]

    def _whole(self) -> StoredTensor:
        shape = (*self.shape[:-1], self.shape[-1] * self.ranks)
        return StoredTensor(shape, self.encoding, self.extents, self.scales, self.global_scales)


def shard(
    model: Checkpoint, drafter: DraftCheckpoint | None, rank: int, ranks: int
) -> tuple[Checkpoint, DraftCheckpoint | None]:
    if ranks == 1:
        return model, drafter
    check_divides(model, drafter, ranks)
    tensors = _cut(_untied(model), rank, ranks)
    model = replace(model, spec=_narrowed(model.spec, ranks), tensors=tensors)
    if drafter:
        spec = replace(drafter.spec, body=_narrowed(drafter.spec.body, ranks))
        drafter = replace(drafter, spec=spec, tensors=_cut(drafter.tensors, rank, ranks))
    return model, drafter


def obstacle(model: Checkpoint, drafter: DraftCheckpoint | None, ranks: int) -> str | None:
    """Why they cannot be cut into so many shards, if they cannot."""
    if cause := _obstacle(model.spec, _untied(model), ranks):
        return cause
    cause = _obstacle(drafter.spec.body, drafter.tensors, ranks) if drafter else None
    return cause and f"{cause} (the drafter)"


def check_divides(model: Checkpoint, drafter: DraftCheckpoint | None, ranks: int) -> None:
    parts = [(model.name, model.spec, _untied(model))]
    parts += [(drafter.name, drafter.spec.body, drafter.tensors)] if drafter else []
    for name, spec, tensors in parts:
        if cause := _obstacle(spec, tensors, ranks):
            counts = range(1, model.spec.kv_heads + 1)
            fitting = [str(n) for n in counts if not any(_obstacle(*p[1:], n) for p in parts)]
            layers = ", or --split layers" if ranks <= len(model.spec.layers) else ""
            alone = "" if spec is model.spec else ", or --draft lookup"
            raise ShoalError(
                f"{name} cannot be split over {ranks} GPUs: {cause}. "
                f"Use --gpus {' or '.join(fitting)}{alone}{layers}."
            )


def _obstacle(spec: ModelSpec, tensors: Mapping[str, StoredTensor], ranks: int) -> str | None:
    if spec.kv_heads % ranks:
        return f"it has {spec.kv_heads} KV heads"
    for name, tensor in tensors.items():
        if _kind(name) in _BY_ROWS and tensor.shape[-2] % ranks:
            return f"{name} has {tensor.shape[-2]:,} rows"
        block = tensor.encoding.block_weights
        if _kind(name) in _BY_COLUMNS and tensor.shape[-1] % (ranks * block):
            return (
                f"{name} has {tensor.shape[-1]:,} columns in {tensor.encoding.name} blocks "
                f"of {block}"
            )
    return None


def _untied(model: Checkpoint) -> Mapping[str, StoredTensor]:
    """Every rank keeps the whole embedding, so a tied head becomes a matrix of its own."""
    return {"output": model.tensors["token_embd"], **model.tensors}


def _kind(name: str) -> str:
    return name.rpartition(".")[2].removesuffix("_exps").removesuffix("_shexp")


def _narrowed(spec: ModelSpec, ranks: int) -> ModelSpec:
    layers = tuple(
        replace(layer, heads=layer.heads // ranks, mlp_width=layer.mlp_width // ranks)
        for layer in spec.layers
    )
    return replace(spec, kv_heads=spec.kv_heads // ranks, layers=layers, ranks=ranks)


def _cut(tensors: Mapping[str, StoredTensor], rank: int, ranks: int) -> dict[str, StoredTensor]:
    def cut(name: str, tensor: StoredTensor) -> StoredTensor:
        if name == "output":
            return _vocabulary_rows(tensor, rank, ranks)
        if _kind(name) in _BY_ROWS:
            return _rows(tensor, rank, ranks)
        return _columns(tensor, rank, ranks) if _kind(name) in _BY_COLUMNS else tensor

    return {name: cut(name, tensor) for name, tensor in tensors.items()}


def _columns(tensor: StoredTensor, rank: int, ranks: int) -> StoredTensor:
    shape = (*tensor.shape[:-1], tensor.shape[-1] // ranks)
    return _Columns(
        shape, tensor.encoding, tensor.extents, tensor.scales, tensor.global_scales, rank, ranks
    )


def _vocabulary_rows(head: StoredTensor, rank: int, ranks: int) -> StoredTensor:
    """One rank's rows of the head. Every rank gets equally many.

    If the vocabulary does not divide, the last rank repeats some rows of the one before it.
    `Target.logits` drops the repeats.
    """
    rows = -(-head.rows // ranks)
    return head.select(min(rank * rows, head.rows - rows), rows)


def _rows(tensor: StoredTensor, rank: int, ranks: int) -> StoredTensor:
    """One rank's rows of a matrix, or of each expert's matrix."""
    *experts, rows, columns = tensor.shape
    runs = tensor.rows // rows * ranks
    extents, scales = (_dealt(e, runs, rank, ranks) for e in (tensor.extents, tensor.scales))
    global_scales = tuple((extent, count // ranks) for extent, count in tensor.global_scales)
    shape = *experts, rows // ranks, columns
    return StoredTensor(shape, tensor.encoding, extents, scales, global_scales)


def _dealt(extents: Sequence[Extent], runs: int, rank: int, ranks: int) -> tuple[Extent, ...]:
    """What a rank gets when the bytes are cut into equal runs and dealt out in turn."""
    size, start, kept = sum(extent.nbytes for extent in extents) // runs, 0, []
    for path, offset, nbytes in extents:
        end = start + nbytes
        for run in range(start - start % (size * ranks) + rank * size, end, size * ranks):
            first, last = max(run, start), min(run + size, end)
            if first < last:
                kept.append(Extent(path, offset + first - start, last - first))
        start = end
    return tuple(kept)
