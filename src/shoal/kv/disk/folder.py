"""Reads and writes the disk cache's files: one for each page and each snapshot.

A file is a header (magic, version, CRC-32 of the data, key) and then the data. It appears by a
rename and never changes, so readers need no lock. Writers hold a lock, so that several processes
together stay within the size limit. Nothing is synced: a file torn by a power cut fails its
checksum and is dropped.
"""

from __future__ import annotations

import fcntl
import logging
import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.errors import ShoalError
from shoal.kv.disk.entries import KEY_BYTES, VERSION, Entry, EntryBlocks

_MAGIC = b"shoal-kv"
_HEADER = struct.Struct(f"<8sII{KEY_BYTES}s")
_NAME = re.compile(r"(\d{1,9})-[0-9a-f]{32}\.(page|rings)")
_LOCK_WAIT_S = 30.0

log = logging.getLogger("shoal")

Blocks = Sequence[memoryview]
BlockBytes = memoryview | tuple[memoryview, ...]  # under a layer split, a piece for each card
View = Callable[[int], BlockBytes]  # the bytes of a host block


def _pieces(blocks: Sequence[int], view: View) -> Blocks:
    viewed = (each if isinstance(each, tuple) else (each,) for each in map(view, blocks))
    return [piece for pieces in viewed for piece in pieces]


class CacheFolder:
    """The cache's folder, for use from any thread.

    Only opening it raises. A later failure is a cache miss and a line in the log.
    """

    def __init__(self, cache_dir: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = cache_dir / "prefixes", max_bytes
        self._warned: set[str] = set()
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            found = self.path.stat()
            if found.st_uid != os.geteuid() or found.st_mode & 0o077:
                raise ShoalError(
                    f"{self.path} is open to other users, and would hold your prompts' keys and "
                    "values. Make it yours with mode 700, or choose another --cache-dir."
                )
            os.close(self._open_lock())
        except OSError as error:
            raise ShoalError(
                f"Cannot use {self.path}: {error.strerror or error}. Choose another --cache-dir."
            ) from None

    def __contains__(self, entry: Entry) -> bool:
        return os.access(f"{self.path}/{entry.name}", os.F_OK)

    def fits(self, files: int, nbytes: int) -> bool:
        """Whether a prefix of this many files and bytes would fit the size limit by itself."""
        if files * _HEADER.size + nbytes > self._max_bytes:
            self._warn_once("A prefix is larger than --cache-disk. Raise it to keep all of it.")
            return False
        return True

    def load(self, entry: Entry, blocks: Sequence[int], view: View) -> bool:
        """Like `read`, with host blocks given by number."""
        return self.read(entry, _pieces(blocks, view))

    def store(self, prefix: Sequence[Entry], entry_blocks: EntryBlocks, view: View) -> None:
        """Like `write`, with host blocks given by number."""
        self.write(prefix, {entry: _pieces(blocks, view) for entry, blocks in entry_blocks.items()})

    def drop(self, entry: Entry) -> None:
        with suppress(OSError):
            (self.path / entry.name).unlink()

    def read(self, entry: Entry, blocks: Blocks) -> bool:
        """Fill the blocks from an entry's file.

        Returns False if it is missing or damaged. The blocks may then hold anything.
        """
        try:
            fault = _read(self.path / entry.name, entry, blocks)
        except FileNotFoundError:
            return False  # another process evicted it
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        if fault:
            self._warn_once(f"A file in {self.path} {fault}. It is dropped and computed again.")
            self.drop(entry)
        return not fault

    def write(self, prefix: Sequence[Entry], new: Mapping[Entry, Blocks]) -> None:
        """Write the `new` entries of a prefix, and mark all of its entries as just used."""
        try:
            with self._locked():
                new = {entry: blocks for entry, blocks in new.items() if entry not in self}
                needed = sum(_HEADER.size + sum(map(len, blocks)) for blocks in new.values())
                if self._make_room(needed, {entry.name for entry in prefix}):
                    for entry, blocks in new.items():
                        self._write(entry, blocks)
        except OSError as error:
            self._warn_once(
                f"Cannot write to {self.path}: {error.strerror or error}. Prefixes stay in memory "
                "only. Make room, lower --cache-disk or choose another --cache-dir."
            )
        self._stamp(prefix)

    def touch(self, prefix: Sequence[Entry]) -> None:
        """Mark the entries as just used, so that they are evicted last."""
        self._stamp(prefix)

    def _stamp(self, prefix: Sequence[Entry]) -> None:
        """Give all the entries one time, so that no page is evicted before those that follow it."""
        now = time.time_ns()
        for entry in prefix:
            with suppress(OSError):
                os.utime(f"{self.path}/{entry.name}", ns=(now, now))

    def _write(self, entry: Entry, blocks: Blocks) -> None:
        partial = self.path / "partial"
        partial.unlink(missing_ok=True)  # left by a killed writer, since the lock is now ours
        try:
            with open(partial, "xb", opener=_open_privately) as file:
                file.write(_HEADER.pack(_MAGIC, VERSION, _checksum(blocks), entry.key))
                file.writelines(blocks)
            partial.replace(self.path / entry.name)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, needed: int, kept: set[str]) -> bool:
        """Delete files, apart from those `kept`, until `needed` bytes fit. False if they cannot.

        The least recently used go first. A prefix goes from its end, so that its start stays
        usable.
        """
        excess, others = needed - self._max_bytes, []
        with os.scandir(self.path) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    if (name := _NAME.fullmatch(file.name)) and file.is_file():
                        found = file.stat()
                        excess += found.st_size
                        if file.name not in kept:
                            order = found.st_mtime_ns, -int(name[1]), name[2] == "page"
                            others.append((order, file.name, found.st_size))
        if excess > sum(size for _, _, size in others):
            return False
        for _, stale, size in sorted(others) if excess > 0 else ():
            (self.path / stale).unlink(missing_ok=True)
            if (excess := excess - size) <= 0:
                break
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the writers' lock.

        The wait has a limit, or a suspended process could keep this one from exiting.
        """
        lock, deadline = self._open_lock(), time.monotonic() + _LOCK_WAIT_S
        try:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked")
                time.sleep(0.005)
            yield
        finally:
            os.close(lock)

    def _open_lock(self) -> int:
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # users clear a cache by deleting it
        return _open_privately(f"{self.path}/lock", os.O_RDWR | os.O_CREAT)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _read(path: Path, entry: Entry, blocks: Blocks) -> str:
    """Fill the blocks from the file. Returns what is wrong with it, or "" if nothing is."""
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            return "is not a cache entry"
        _, version, checksum, key = _HEADER.unpack(header)
        if version != VERSION:
            return f"is not of format {VERSION}"
        if key != entry.key:
            return "is for another model or text"
        whole = all(file.readinto(block) == len(block) for block in blocks) and not file.read(1)
    return "" if whole and _checksum(blocks) == checksum else "is damaged"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _checksum(blocks: Blocks) -> int:
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum
