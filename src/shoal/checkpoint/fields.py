"""Typed, range-checked access to settings that came from a file: JSON or GGUF metadata."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.checkpoint.faults import MAX_HEADER_BYTES, damaged, refuse_placeholder, shown
from shoal.errors import ShoalError

MAX_SIZE = 1 << 24  # of any width, count or length in tokens


@dataclass(frozen=True)
class Fields:
    """Null counts as absent. A getter with no default insists on its key."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # what stands before these keys in the file, for messages

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def spelling(self, *keys: str) -> str:
        """The first of several names for one setting that the file uses."""
        return next((key for key in keys if key in self), keys[0])

    def section(self, key: str) -> Fields:
        """A nested JSON object, empty where absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Fields(self.path, values, f"{self.prefix}{shown(key)}.")

    def under(self, prefix: str) -> Fields:
        """The GGUF keys that start with a prefix."""
        values = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        return Fields(self.path, values, self.prefix + prefix)

    def integer(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.invalid(key, f"a whole number from {low} to {high:,}")
        return value

    def number(
        self, key: str, default: float | None = None, *, low: float = 1e-12, high: float = 1e12
    ) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.invalid(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (False, True):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "text")
        return value

    def texts(self, key: str) -> list[str]:
        values = self.get(key)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.invalid(key, "a list of strings")
        return values

    def integers(self, key: str, *, low: int = 0, high: int = MAX_SIZE) -> list[int]:
        """A list of whole numbers, or a lone one as a list."""
        values = self.get(key)
        values = values if isinstance(values, list) else [values]
        if not all(isinstance(value, int) and low <= value <= high for value in values):
            raise self.invalid(key, f"whole numbers from {low} to {high:,}")
        return [int(value) for value in values]

    def per_layer(self, key: str, layers: int, *, low: int = 1, high: int = MAX_SIZE) -> list[int]:
        """A number for each layer, stored as a list or once for all."""
        values = self.integers(key, low=low, high=high)
        if not isinstance(self.get(key), list):
            return values * layers
        if len(values) != layers:
            raise self.invalid(key, f"one entry for each of {layers} layers")
        return values

    def layer_kinds(self, key: str, kinds: Collection[str], default: list[str]) -> list[str]:
        """One of `kinds` for each layer."""
        values = self.texts(key) if key in self else default
        if len(values) != len(default) or not set(values) <= set(kinds):
            raise self.invalid(key, f"{' or '.join(kinds)} for each of {len(default)} layers")
        return values

    def allow_only(self, key: str, *allowed: object) -> None:
        """Refuse a setting that, ignored, would give wrong answers."""
        if key in self and self.values[key] not in allowed:
            raise self.unsupported(key, ", ".join(map(shown, allowed)))

    def unsupported(self, key: str, supported: str) -> ShoalError:
        return ShoalError(
            f"{self.path} sets {self.prefix}{key} to {shown(self.get(key))}, which is not "
            f"supported (supported: {supported}). Use another checkpoint."
        )

    def invalid(self, key: str, expected: str) -> ShoalError:
        value = self.get(key, "missing")
        found = f'"{shown(value)}"' if key in self and isinstance(value, str) else shown(value)
        return ShoalError(
            f"In {self.path}, {self.prefix}{shown(key)} is {found}; expected {expected}. "
            "Correct it, or download the file again."
        )


def read_text(path: Path) -> str:
    refuse_placeholder(path)
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise damaged(path, f"it is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise damaged(path, "it is not UTF-8 text") from None


def parse_json(path: Path, text: str | bytes) -> Fields:
    try:
        values = json.loads(text)
    except RecursionError:
        raise damaged(path, "its JSON is nested too deeply") from None
    except ValueError as error:
        raise damaged(path, f"its JSON is invalid ({shown(str(error))})") from None
    if not isinstance(values, dict):
        raise damaged(path, "its JSON is not an object")
    return Fields(path, values)


def read_json(path: Path, *, optional: bool = False) -> Fields:
    if optional and not path.exists():
        return Fields(path, {})
    return parse_json(path, read_text(path))
