"""Reads piped text, however the program that wrote it chose to encode it."""

from __future__ import annotations

import codecs
import re
import select
import sys
from contextlib import suppress

from shoal.cli.terminal import note
from shoal.errors import ShoalError

MAX_PIPED_BYTES = 16 * 2**20
_PATIENCE_S = 2
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_piped(encoding: str | None) -> str | None:
    """Standard input with its lines ended by LF, or None where it is a terminal."""
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        return None
    with suppress(OSError):  # not every kind of input can be polled
        if not select.select([sys.stdin], [], [], _PATIENCE_S)[0]:
            note("Waiting for piped input. If there is none, add </dev/null to the command.")
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise ShoalError(
            f"The piped input is over the limit of {MAX_PIPED_BYTES // 2**20} MiB. "
            "Pipe in only the part that matters."
        )
    return decode_text(data, encoding)


def decode_text(data: bytes, encoding: str | None = None) -> str:
    if encoding is None:
        text = _decode_unicode(data, _unicode_encoding(data))
    else:
        try:
            text = data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ShoalError(
                f"The piped input cannot be read as {encoding} ({error}). Check --encoding."
            ) from None
    if text.count("\0") > max(1, len(text) // 100):  # a log may have a stray one
        raise _not_text()
    text = _COLOUR_CODE.sub("", text.lstrip("\ufeff").replace("\0", ""))
    return re.sub(r"\r{1,2}\n|\r", "\n", text)


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in its spaces and line ends, whose zero bytes are all on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(8 * min(even, odd), len(data) // 100, 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decode_unicode(data: bytes, encoding: str) -> str:
    # The incremental decoder forgives a last character that `head -c` has cut in two.
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    text = decoder.decode(data)
    if text.isascii() and len(decoder.getstate()[0]) == 1:
        text += decoder.decode(b"", final=True)  # likelier a Windows accent than half a character
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    if damaged <= 0 or (encoding != "utf-8" and 100 * damaged < len(text)):
        return text
    if encoding != "utf-8" or b"\0" in data:
        raise _not_text()
    if len(re.findall(r"[^\0-\x7f\ufffd]", text)) > 2 * damaged:
        note("Some bytes of the piped input are not UTF-8, and were replaced.")
        return text
    # Western text has an accent here and there; other scripts fill whole words with high bytes.
    if not re.search(rb"[\x80-\xff]{4}", data) and 4 * damaged <= len(data):
        note("The piped input is not UTF-8, so it was read as Windows-1252. See --encoding.")
        return data.decode("cp1252", errors="replace")
    raise _not_text()


def _not_text() -> ShoalError:
    return ShoalError(
        "The piped input is not UTF-8 or UTF-16 text. If it is text, name its encoding, "
        "such as --encoding cp1251 or --encoding shift_jis."
    )
