"""What keeps one run's keys and values on disk from being taken for another's."""

from __future__ import annotations

import hashlib
from pathlib import Path

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint

_PACKAGE = Path(__file__).parents[1]
_CODE_BEHIND_THE_BITS = ("checkpoint", "kernels", "kv", "models", "engine")


def fingerprint(checkpoint: Checkpoint | DraftCheckpoint, *settings: object) -> bytes:
    """Files count by their place, size and times: hashing 20 GB would slow every start."""
    tensors = sorted(checkpoint.tensors.items())
    paths = {extent.path for _, tensor in tensors for extent in tensor.extents}
    files = {path: _identity(path) for path in paths}
    weights = [
        (name, tensor.shape, tensor.encoding, [(files[path], *at) for path, *at in tensor.extents])
        for name, tensor in tensors
    ]
    digest = hashlib.sha256(repr((checkpoint.spec, weights, settings)).encode())
    for package in _CODE_BEHIND_THE_BITS:  # a block's layout can change with no new version
        for source in sorted((_PACKAGE / package).glob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _identity(path: Path) -> tuple[str, int, int, int]:
    found = path.stat()
    return str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns
