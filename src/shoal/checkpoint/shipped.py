"""The drafters that come with shoal, and the weights that each was trained for."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.files import Files
from shoal.checkpoint.tensors import StoredTensor

_FOLDER = Path(__file__).parents[1] / "drafters"
_SAMPLED, _SAMPLED_ROWS = ("blk.15.attn_v", "blk.15.ffn_down"), 4


class _Target(NamedTuple):
    embedding: tuple[int, int]  # its shape, which spares other models the read
    digest: str  # of the sampled rows


_TARGETS = {"smollm2-dflash": _Target((49152, 576), "ec8e9e42197165ac6e7b6ff45921e095")}


def shipped_folder(name: object) -> Path | None:
    return next((_FOLDER / known for known in _TARGETS if name == known), None)


def shipped_drafter(tensors: Mapping[str, StoredTensor], files: Files) -> str | None:
    """Goes by the weights: a copy may have any name, and a fine-tune has the same headers."""
    for name, target in _TARGETS.items():
        alike = tensors["token_embd"].shape == target.embedding and tensors.keys() >= {*_SAMPLED}
        if alike and _digest(tensors, files) == target.digest:
            return name
    return None


def _digest(tensors: Mapping[str, StoredTensor], files: Files) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for name in _SAMPLED:
        rows = tensors[name].select(0, _SAMPLED_ROWS)
        data = bytearray(rows.nbytes)
        rows.read_into(memoryview(data), files)
        digest.update(data)
    return digest.hexdigest()
