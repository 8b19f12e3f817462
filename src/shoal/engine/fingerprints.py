"""What keeps one run's keys and values on disk from being taken for another's."""

from __future__ import annotations

import hashlib
from pathlib import Path

from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint


def fingerprint(checkpoint: Checkpoint | DraftCheckpoint, *settings: object) -> bytes:
    """Files count by their place, size and times: hashing 20 GB would slow every start.

    Caches outlive releases, so what goes in here is part of their format.
    """
    stored = {name: t.extents + t.scales for name, t in sorted(checkpoint.tensors.items())}
    files = {path: _identity(path) for path in {e.path for each in stored.values() for e in each}}
    weights = [(name, [(files[path], *at) for path, *at in each]) for name, each in stored.items()]
    return hashlib.sha256(repr((checkpoint.spec, weights, settings)).encode()).digest()


def _identity(path: Path) -> tuple[str, int, int, int]:
    found = path.stat()
    return str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns
