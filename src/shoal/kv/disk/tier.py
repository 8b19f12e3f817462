"""Decides which prefixes are written to disk, and reads them back for a matching prompt.

Its methods run on the engine's thread, which only queues copies. Other threads read and write the
files, using host blocks that nothing else touches meanwhile.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ShoalError
from shoal.kv.disk.entries import Entry, EntryBlocks, HashChain
from shoal.kv.disk.folder import BlockBytes, CacheFolder
from shoal.kv.prefix.index import Match, Prefix, PrefixIndex
from shoal.kv.prefix.pages import Storage
from shoal.token_ids import token_array

_READERS = 6
_KEPT_AT_CLOSE = 8  # the ends of the prompt and the reply, for four conversations
_IDLE_WAIT_S = 0.05

Fence = Callable[[], None]
"""Returns once the copies that were queued before it was made have run."""


class BlockStorage(Storage, Protocol):
    """A `Storage` whose host blocks can be read and written as bytes."""

    block_bytes: int

    def copy_pages(self, physical: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy physical pages to host blocks. Unlike with `save_pages`, the pages stay in use."""

    def copy_blocks(self, sources: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy host blocks to other host blocks."""

    def fence(self) -> Fence:
        """Mark the present point in the queue of copies."""

    def view(self, block: int) -> BlockBytes:
        """A block's bytes. Any thread may use them, once it has waited for a fence."""


class Fingerprints(NamedTuple):
    """Hashes of everything but the tokens that decides the cached bytes: weights and settings."""

    target: bytes
    drafter: bytes  # empty if there is none


@dataclass
class _Search:
    """The state of the disk lookup for the prompt at the head of the queue."""

    prompt: Sequence[int]
    tokens: NDArray[np.int32]
    max_pages: int  # the longest prefix, in pages, that is still worth looking for
    # The prefix being read. It is in the index already, which reserves its host blocks.
    arriving: Prefix | None = None
    new_pages: int = 0
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0  # from `began` until the reading ended
    # Each reader returns the entries that it could not read.
    reads: list[Future[list[Entry]]] = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)


class DiskTier:
    """Writes a snapshot about once in every `interval_pages` pages of a conversation."""

    def __init__(
        self, folder: CacheFolder, fingerprints: Fingerprints, prefixes: PrefixIndex,
        storage: BlockStorage, interval_pages: int,
    ) -> None:  # fmt: skip
        self._folder, self._drafter, self._interval = folder, fingerprints.drafter, interval_pages
        self._prefixes, self._storage, self._page_tokens = prefixes, storage, prefixes.page_tokens
        self._hashes = HashChain(fingerprints.target, prefixes.page_tokens)
        self._has_rings = [storage.ring_blocks(1, drafter) > 0 for drafter in (False, True)]
        snapshot = storage.ring_blocks(interval_pages, True)
        size = min(2 * (interval_pages + snapshot), prefixes.pages.host_blocks // 4)
        if size <= snapshot:
            # The write buffer gets a quarter of the RAM. Twice that allows for rounding to slabs.
            least = 8 * (snapshot + 1) * storage.block_bytes
            raise ShoalError(
                f"--cache-dir works through --cache-ram, which is too small for it. "
                f"Use --cache-ram {-(-least // 2**20)}MiB or more."
            )
        self._write_buffer, self._write_buffer_size = prefixes.pages.reserve_blocks(size), size
        self._writes: deque[tuple[Future[None], EntryBlocks]] = deque()
        self._writer = ThreadPoolExecutor(1, "cache writer")
        self._readers = ThreadPoolExecutor(_READERS, "cache reader")
        self._search: _Search | None = None
        prefixes.before_drop = self._stop_reading

    def find(self, prompt: Sequence[int], drafter: bool, idle: bool) -> Match | None:
        """Like `PrefixIndex.find`, but None while a longer match is being read: then call again.

        `idle` says that the caller has nothing else to do, so this may block briefly.
        """
        if not self._search or self._search.prompt is not prompt:
            tokens = token_array(prompt)
            self._search = _Search(prompt, tokens, (len(prompt) - 1) // self._page_tokens)
        search = self._search
        if search.arriving:
            if wait(search.reads, _IDLE_WAIT_S if idle else 0).not_done:
                return None
            unread = [entry for read in search.reads for entry in read.result()]
            arrived, search.arriving = search.arriving, None
            search.seconds = time.perf_counter() - search.began
            search.max_pages = min((entry.pages - 1 for entry in unread), default=0)
            if unread:
                search.new_pages = 0
                self._prefixes.drop(arrived)
        match = self._prefixes.find(search.tokens, drafter)
        if self._start_reading(search, drafter, match):
            return None
        read = min(search.new_pages, len(match.pages))
        return match._replace(disk_pages=read, disk_s=search.seconds)

    def abandon(self, prompt: Sequence[int]) -> None:
        """Stop looking for a prompt whose request has ended or been cancelled."""
        if self._search and self._search.prompt is prompt:
            if self._search.arriving:
                self._prefixes.drop(self._search.arriving)
            self._search = None

    def offer(self, prefix: Prefix) -> None:
        """Write a newly cached prefix, unless the disk has one that ends in the same interval.

        A snapshot for every turn would wear a drive out. One an interval still bounds what is lost
        if the process is killed. This never blocks: it writes what the write buffer has room for.
        """
        first = len(prefix.pages) // self._interval * self._interval
        if first:
            pages = self._hashes.pages(prefix.tokens)
            if not any(
                self._has(self._resume_entry(page, prefix.drafter)) for page in pages[first - 1 :]
            ):
                self._write(prefix, blocking=False)

    def finish_writing(self) -> None:
        wait([job for job, _ in self._writes])

    def close(self, sound: bool) -> None:
        """Write the ends of the most valuable conversations, and stop the threads.

        `sound` is False after a failure that may have corrupted the cache. Then nothing is written.
        """
        try:
            if self._search:
                self.abandon(self._search.prompt)
            ends = self._prefixes.best_ends(_KEPT_AT_CLOSE) if sound else []
            # Touch all first, so that writing one evicts other files before another of these.
            for prefix in ends:
                self._folder.touch(self._hashes.pages(prefix.tokens))
            for prefix in ends:
                # An earlier write may evict files that this prefix would otherwise skip as present.
                self.finish_writing()
                self._write(prefix, blocking=True)
        finally:
            self._readers.shutdown()
            self._writer.shutdown()
        self._reclaim_write_buffer()

    def _resume_entry(self, page: Entry, drafter: bool) -> Entry:
        """The file needed to resume after a page: its snapshot or, without rings, the page."""
        if not self._has_rings[drafter]:
            return page
        return page.rings(self._drafter if drafter else b"")

    def _start_reading(self, search: _Search, drafter: bool, match: Match) -> bool:
        """Start reading the longest prefix on disk. False if none is longer than `match`."""
        known, limit, search.max_pages = len(match.pages), search.max_pages, 0
        room = self._prefixes.pages.host_blocks - self._storage.ring_blocks(limit, True)
        limit = min(limit, known + room)
        if limit <= known:
            return False
        pages = self._hashes.pages(search.tokens)
        stored = next((i for i in range(known, limit) if pages[i] not in self._folder), limit)
        ends = (
            (with_drafter, end)
            for page in reversed(pages[known:stored])
            for with_drafter in sorted({drafter, True})
            if (end := self._resume_entry(page, with_drafter)) in self._folder
        )
        if (longest := next(ends, None)) is None:
            return False
        with_drafter, end = longest
        tokens = search.tokens[: end.pages * self._page_tokens]
        search.arriving = prefix = self._prefixes.receive(tokens, match.pages, with_drafter)
        if prefix is None:
            search.max_pages = min(end.pages - 1, known + len(self._prefixes.pages.blocks))
            return True
        entry_blocks = {pages[i]: [prefix.pages[i].block] for i in range(known, end.pages)}
        work, fence = list(({end: prefix.snapshot} | entry_blocks).items()), self._storage.fence()
        search.new_pages = len(entry_blocks)
        search.reads = [
            self._readers.submit(self._read, dict(work[i::_READERS]), fence, search.stop)
            for i in range(_READERS)
        ]
        self._writer.submit(self._folder.touch, [*pages[: end.pages], end])
        return True

    def _stop_reading(self, prefix: Prefix) -> None:
        """Called before a prefix is dropped, so that no reader writes to blocks that were freed."""
        if self._search and self._search.arriving is prefix:
            self._search.stop.set()
            wait(self._search.reads)
            self._search.arriving, self._search.new_pages = None, 0

    def _write(self, prefix: Prefix, blocking: bool) -> None:
        """Queue the files that the disk lacks: pages in order, and then the snapshot.

        Unless `blocking`, it stops when the write buffer is full. A later prefix writes the rest.
        """
        pages = self._hashes.pages(prefix.tokens)
        sizes = dict.fromkeys(pages, 1)
        if prefix.snapshot:
            sizes[self._resume_entry(pages[-1], prefix.drafter)] = len(prefix.snapshot)
        if not self._folder.fits(len(sizes), sum(sizes.values()) * self._storage.block_bytes):
            return
        self._reclaim_write_buffer()
        missing = deque(entry for entry in sizes if not self._has(entry))
        while True:
            entry_blocks: dict[Entry, list[int]] = {}
            while missing and sizes[missing[0]] <= len(self._write_buffer):
                entry = missing.popleft()
                entry_blocks[entry] = [self._write_buffer.pop() for _ in range(sizes[entry])]
            if entry_blocks or not missing:
                self._copy(prefix, entry_blocks)
                job = self._writer.submit(
                    self._store, list(sizes), entry_blocks, self._storage.fence()
                )
                self._writes.append((job, entry_blocks))
            if not missing or not blocking or sizes[missing[0]] > self._write_buffer_size:
                return
            wait([self._writes[0][0]])
            self._reclaim_write_buffer()

    def _copy(self, prefix: Prefix, entry_blocks: EntryBlocks) -> None:
        """Queue copies of a prefix's entries into blocks of the write buffer."""
        physical: dict[int, int] = {}  # sources, by the block that each is copied to
        sources: dict[int, int] = {}
        for entry, blocks in entry_blocks.items():
            page = prefix.pages[entry.pages - 1]
            if entry.kind == "rings":
                sources.update(zip(blocks, prefix.snapshot, strict=True))
            elif page.physical >= 0:
                physical[blocks[0]] = page.physical
            else:
                sources[blocks[0]] = page.block
        self._storage.copy_pages(list(physical.values()), list(physical))
        self._storage.copy_blocks(list(sources.values()), list(sources))

    def _reclaim_write_buffer(self) -> None:
        """Take back the blocks of writes that have finished."""
        while self._writes and self._writes[0][0].done():
            job, entry_blocks = self._writes.popleft()
            job.result()
            self._write_buffer += (block for blocks in entry_blocks.values() for block in blocks)
        # so that adjacent blocks are taken, and copied as one
        self._write_buffer.sort(reverse=True)

    def _has(self, entry: Entry) -> bool:
        being_written = any(
            entry in entry_blocks and not job.done() for job, entry_blocks in self._writes
        )
        return being_written or entry in self._folder

    # The methods below run on the reader and writer threads.

    def _store(self, prefix: Sequence[Entry], entry_blocks: EntryBlocks, fence: Fence) -> None:
        fence()
        self._folder.store(prefix, entry_blocks, self._storage.view)

    def _read(self, entry_blocks: EntryBlocks, fence: Fence, stop: threading.Event) -> list[Entry]:
        fence()
        return [
            entry
            for entry, blocks in entry_blocks.items()
            if stop.is_set() or not self._folder.load(entry, blocks, self._storage.view)
        ]
