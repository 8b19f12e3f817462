"""Cuts a folder of text into passages for the model to continue."""

from __future__ import annotations

import codecs
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from shoal.errors import ShoalError

log = logging.getLogger("shoal")

PASSAGE_CHARACTERS = 1000
_MAX_FILE_BYTES = 64 * 2**20
_MARKS = {  # UTF-32's starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_passages(folder: Path, without: Path | None = None) -> list[str]:
    """From every text file under the folder, in a fixed order. Hidden ones are left out.

    So is the folder `without`, where a run's own output would change the data that it resumes on.
    """
    passages: list[str] = []
    skipped = []
    for path in _files(folder, without and without.resolve()):
        text = _text(path)
        if text is None:
            skipped.append(path)
        else:
            passages += _cut(text)
    if not passages:
        raise ShoalError(f"{folder} holds no text. Give text files, or a JSONL of prompts.")
    if skipped:
        log.warning(
            "Files left out as binary, unreadable or over %d MiB: %d, such as %s.",
            _MAX_FILE_BYTES >> 20, len(skipped), skipped[0],
        )  # fmt: skip
    return passages


def _files(folder: Path, without: Path | None) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        shown = (name for name in folders if name[0] != "." and name != "__pycache__")
        folders[:] = sorted(name for name in shown if Path(parent, name).resolve() != without)
        yield from (Path(parent, name) for name in sorted(files) if name[0] != ".")


def _text(path: Path) -> str | None:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        data = path.read_bytes()
    except OSError:
        return None
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
        if 5 * sum(byte > 127 for byte in data[:4096]) > len(data[:4096]):
            return None  # Western text has only an accent here and there
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def _cut(text: str) -> Iterator[str]:
    """Before a line break or a space where there is one, since a token starts there."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARACTERS
        if end < len(text):
            breaks = (text.rfind(gap, start + PASSAGE_CHARACTERS // 2, end) for gap in "\n ")
            end = next((place for place in breaks if place >= 0), end)
        if passage := text[start:end].strip("\n").rstrip():
            yield passage
        start = end
