"""Small records in the user's cache folder, of work that need not be done again on this machine."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


def cache_home() -> Path:
    """shoal's own cache folder, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")


class Remembered(NamedTuple):
    """A file that is absent, damaged or read-only only means that the work is done again."""

    name: str
    version: int
    most: int  # entries; the oldest give way

    @property
    def path(self) -> Path:
        return cache_home() / self.name

    def read(self) -> dict[str, Any]:
        return self._entries() or {}

    def update(self, new: Mapping[str, Any]) -> None:
        if not new or (earlier := self._entries()) is None:
            return
        entries = dict(list((earlier | dict(new)).items())[-self.most :])
        with contextlib.suppress(OSError, RuntimeError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(f".{os.getpid()}")
            try:
                partial.write_text(
                    json.dumps({"format": self.version, "entries": entries}, indent=1)
                )
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    def _entries(self) -> dict[str, Any] | None:
        """None if the file is of another format, which its own version of shoal may still want."""
        try:
            contents = json.loads(self.path.read_bytes())
            return dict(contents["entries"]) if contents["format"] == self.version else None
        except (OSError, RuntimeError, ValueError, LookupError, TypeError):
            return {}
