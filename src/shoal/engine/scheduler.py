"""Which sequences run, and with how many rows. Plain Python: it knows no tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from shoal.config import SamplingParams
from shoal.core import Proposer, Request
from shoal.kv.prefix.index import Match, Prefix, PrefixIndex
from shoal.kv.prefix.pages import Page, Storage
from shoal.token_ids import TokenIds

if TYPE_CHECKING:
    from shoal.kv.disk.tier import DiskTier

SAVE_EVERY_CHUNKS = 2  # bounds what an edit in the middle of a conversation recomputes
# A prompt's last tokens, which a template may render differently in the next turn. The prefix that
# is saved after prefill stops before them.
REWRITTEN_TOKENS = 8
_SHORT_PER_CHUNK = 8  # a short prompt has at most this fraction of a chunk left to read
_ENDS = 64  # of the queue's oldest, and of its newest, that may pass; so a batch takes linear time
_MAX_PASSES = 8  # of a prompt that waits for memory, since each may delay it by a reply


@dataclass(eq=False)
class SequenceState:
    """A request while the engine holds it."""

    request: Request
    params: SamplingParams  # resolved
    proposer: Proposer
    prompt: TokenIds
    tokens: list[int]  # the prompt, then the reply; it may be `prompt` itself until `unshare`
    limit: int  # the length at which it ends
    cached: int = 0  # tokens whose keys and values are valid
    drafts: list[int] = field(default_factory=list)
    slot: int = -1  # while it is running
    pages: list[Page] = field(default_factory=list)
    parked: bool = False  # preempted: it keeps its slot, but its pages may move to host RAM
    saved: int = 0  # tokens in the last prefix that it took from the cache or gave to it
    unchecked: bool = False  # its last chunk is launched, and may yet turn out to hold a NaN
    unread: int | None = None  # while it waits: its tokens past the prefix that was last found
    times_passed: int = 0  # while it waited for memory at the head of the queue
    started_at: float = 0.0
    disk_s: float = 0.0  # spent waiting for its prefix to be read from disk

    @property
    def decoding(self) -> bool:
        """Whether prefill is over. It leaves out the prompt's last token, for the first round."""
        return self.cached == len(self.tokens) - 1

    def unshare(self) -> None:
        """Make `tokens` a list that may grow. A long one takes milliseconds to copy."""
        if self.tokens is self.prompt:
            self.tokens = list(self.prompt)

    @cached_property
    def greedy(self) -> bool:
        """Whether each token is simply the model's likeliest."""
        params = self.params
        steered = self.request.constraint or params.logit_bias or params.repetition_penalty != 1
        return not (
            steered or params.temperature or params.presence_penalty or params.frequency_penalty
        )


class _Length(IntEnum):
    """How much of a prompt is left to prefill."""

    SHORT = 0
    CHUNK = 1  # at most
    LONG = 2


class Limits(NamedTuple):
    slots: int
    pages: int
    page_tokens: int
    chunk_tokens: int
    span_rows: int
    round_rows: int


class Scheduler:
    """Starts sequences in order, but lets short prompts pass. They take pages as they grow.

    When the pool runs out, the youngest sequence is parked: it stops decoding, and its pages may
    move to host RAM. The oldest is never parked, so none starves. A sequence starts only if the
    pool and the host could hold it and all the others at their limits, so parking always works.

    Prompts are prefilled one at a time, since the next may reuse this one's pages. That is how the
    choices of a request with `n` above 1 share their prompt. But between chunks, a waiting prompt
    of a lesser `_Length` goes first, and then counts as the older. Once those that passed add up
    to a chunk, the prompt that they passed reads one of its own. When no prompt is being read, the
    head of the queue is next, and while that waits for memory only a few short ones pass it. So
    long prompts do not starve either.
    """

    def __init__(self, limits: Limits, storage: Storage) -> None:
        self.limits, self._storage = limits, storage
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []  # oldest first, which puts the parked last
        self.prefixes = PrefixIndex(limits.pages, limits.page_tokens, storage)
        self.pages = self.prefixes.pages
        self.disk: DiskTier | None = None
        self._free_slots = list(reversed(range(limits.slots)))
        self._pool_is_short = False  # if so, the head of the queue waits until a sequence leaves
        self._mid_chunk: SequenceState | None = None  # its chunk has begun, and not yet ended
        self._passed_tokens = 0  # of the prompts that went first, since the one they passed moved
        # The queue's newest when none could pass its head. None can until one comes or goes.
        self._tried_up_to: SequenceState | None = None
        self._has_new_tokens = False  # a round has been read since the last `next_chunk`

    def admit(self) -> SequenceState | None:
        """Start a waiting sequence, if there is room, from the longest cached prefix."""
        if not self.waiting or not self._free_slots or any(s.parked for s in self.running):
            return None
        prefilling = self._prefilling()
        chosen = self._next_to_pass(prefilling) if prefilling else self._next_in_order()
        if not chosen:
            return None
        sequence, match = chosen
        drafter = sequence.proposer.uses_drafter
        self.waiting.remove(sequence)
        self.running.insert(len(self.running) - len(prefilling), sequence)
        sequence.slot = self._free_slots.pop()
        sequence.pages = self.prefixes.resume(match, sequence.slot, drafter)
        sequence.cached = sequence.saved = len(sequence.pages) * self.limits.page_tokens
        fetched = sum(page.physical < 0 for page in sequence.pages)
        self._pin(sequence)
        if sequence.pages:
            self._storage.restore_hot_pages(sequence.slot, len(sequence.pages))
        stats = sequence.request.stats
        stats.cached_tokens = stats.prefilled_tokens = sequence.cached
        sequence.disk_s = match.disk_s
        stats.disk_tokens = match.disk_pages * self.limits.page_tokens
        stats.host_tokens = max(fetched - match.disk_pages, 0) * self.limits.page_tokens
        stats.cache_note = f"read from disk; {match.why}" if match.disk_pages else match.why
        return sequence

    def remove(self, sequence: SequenceState, cacheable: bool = True) -> None:
        """Free its slot and pages. Its tokens stay cached, unless a fault may have spoilt them."""
        self._pool_is_short, self._tried_up_to = False, None
        if sequence is self._mid_chunk:
            self._mid_chunk = None
        if self.disk:
            self.disk.abandon(sequence.tokens)
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            if cacheable and not self._adds_little(sequence):
                self._save(sequence, sequence.cached)
            if not sequence.parked:
                self.pages.unpin(sequence.pages)
            self.pages.release(sequence.pages)
            self.running.remove(sequence)
            self._free_slots.append(sequence.slot)
            sequence.slot, sequence.pages = -1, []
        for parked in (s for s in self.running if s.parked):
            if self._pages_needed(parked, parked.pages) > self.pages.room:
                self._pool_is_short = True
                break
            self._pin(parked)

    def next_chunk(self) -> tuple[SequenceState, int] | None:
        """A sequence to prefill, and where its chunk ends.

        Chunks end at multiples of the chunk size, so that their rounding does not depend on load.
        """
        has_new_tokens, self._has_new_tokens = self._has_new_tokens, False
        if not (prefilling := self._prefilling()):
            return None
        # With no reply left to pause for, the chunk would run whole. So the step ends first, or
        # the tokens that ended the last reply would wait for it.
        if has_new_tokens and len(prefilling) == len(self.running):
            return None
        sequence, size = prefilling[0], self.limits.chunk_tokens
        end = min((sequence.cached // size + 1) * size, len(sequence.tokens) - 1)
        if not self._reserve(sequence, end):
            return None
        self._mid_chunk = sequence
        return sequence, end

    def prefilled(self, sequence: SequenceState, end: int) -> None:
        """Call it once a chunk is launched, and then `save_prefilled`."""
        if sequence is self.running[-1]:
            self._passed_tokens = 0
        sequence.cached, sequence.unchecked, self._mid_chunk = end, True, None
        sequence.unshare()  # while the device is busy

    def save_prefilled(self, sequence: SequenceState, is_finite: Callable[[], bool]) -> None:
        """Queue the copies that save a prefix, if one is due, while the device runs the chunk.

        `is_finite` waits for the chunk. If that is False, no prefix is kept. The sequence's first
        round may be launched already: its one row leaves the snapshot's pages as they were.
        """
        sequence.unchecked, end = False, sequence.cached
        if sequence.decoding:
            self._save(sequence, end - min(REWRITTEN_TOKENS, self.limits.page_tokens), is_finite)
        elif self._save_is_due(sequence):
            self._save(sequence, end, is_finite)

    def save_unchecked(self, sequence: SequenceState) -> Prefix | None:
        """In place of `save_prefilled`, for a chunk that nothing will wait for yet.

        No request can use the prefix until it has been `checked`.
        """
        if not self._save_is_due(sequence):
            return None
        return self._add_prefix(sequence, sequence.cached, lambda: None)

    def checked(self, prefix: Prefix | None, keep: bool) -> None:
        if prefix and self.prefixes.checked(prefix, keep) and self.disk:
            self.disk.offer(prefix)

    def decoded(self, sequence: SequenceState, tokens: list[int]) -> None:
        first, self._has_new_tokens = sequence.cached // self.limits.page_tokens, True
        sequence.unshare()
        sequence.tokens += tokens
        sequence.cached += len(tokens)
        if filled := sequence.cached // self.limits.page_tokens - first:
            self._storage.quantise_pages(sequence.slot, first, filled)

    def next_round(self) -> list[SequenceState]:
        """The sequences to decode, their drafts cut to what their limits and the round allow."""
        chosen = [s for s in self.running if s.decoding and not s.parked]
        spare = self.limits.round_rows - len(chosen)
        for i, sequence in enumerate(sorted(chosen, key=lambda s: len(s.drafts))):
            room = min(sequence.limit - len(sequence.tokens), self.limits.span_rows) - 1
            del sequence.drafts[min(room, spare // (len(chosen) - i)) :]
            spare -= len(sequence.drafts)
        return [s for s in chosen if self._reserve(s, len(s.tokens) + len(s.drafts))]

    def _prefilling(self) -> list[SequenceState]:
        """The last of those running: the one that is being read, and then those that it passed."""
        return [sequence for sequence in self.running if not sequence.decoding]

    def _next_in_order(self) -> tuple[SequenceState, Match] | None:
        """The head of the queue, unless it must wait for memory or for the disk."""
        sequence = self.waiting[0]
        if self._pool_is_short or not self._can_hold(sequence):
            return self._next_to_pass_head()
        if self.disk and self._reuses(sequence):
            drafter = sequence.proposer.uses_drafter
            sequence.unshare()  # the tier tells searches apart by their lists
            match = self.disk.find(sequence.tokens, drafter, idle=not self.running)
        else:
            match = self._find(sequence)
        if match is None:
            return None
        if self._pages_needed(sequence, match.pages) > self.pages.room:
            self._pool_is_short = True
            return self._next_to_pass_head()
        self._passed_tokens = 0
        return sequence, match

    def _next_to_pass_head(self) -> tuple[SequenceState, Match] | None:
        """A prompt that is short even without the cache."""
        head = self.waiting[0]
        if head.times_passed >= _MAX_PASSES or self._tried_up_to is self.waiting[-1]:
            return None
        for sequence in self._may_pass():
            short = self._length(len(sequence.tokens) - 1) == _Length.SHORT
            fits = short and self._pages_needed(sequence, ()) <= self.pages.room
            if fits and self._can_hold(sequence):
                head.times_passed += 1
                return sequence, self._find(sequence)
        self._tried_up_to = self.waiting[-1]
        return None

    def _next_to_pass(self, prefilling: list[SequenceState]) -> tuple[SequenceState, Match] | None:
        """The earliest of the shortest that may go before `prefilling`, with room for them all."""
        chunk = self.limits.chunk_tokens
        if self._mid_chunk or self._passed_tokens >= chunk:
            return None
        room = self.pages.room - sum(self._pages_needed(s, s.pages) for s in prefilling)
        chosen, tokens = None, len(prefilling[0].tokens) - 1 - prefilling[0].cached
        for sequence in self._may_pass():
            if self._length(tokens) == _Length.SHORT:
                break
            # A search compares it with every cached prefix, so only the head's is repeated.
            known = None if sequence is self.waiting[0] else sequence.unread
            too_long = known is not None and self._length(known) >= self._length(tokens)
            if too_long or not self._can_hold(sequence):
                continue
            match = self._find(sequence)
            unread = len(sequence.tokens) - 1 - len(match.pages) * self.limits.page_tokens
            sequence.unread = unread
            shorter = self._length(unread) < self._length(tokens)
            if shorter and self._pages_needed(sequence, match.pages) <= room:
                chosen, tokens = (sequence, match), unread
        if chosen:  # a pass over a few tokens takes about as long as one over any short prompt
            self._passed_tokens += max(tokens, chunk // _SHORT_PER_CHUNK)
        return chosen

    def _may_pass(self) -> list[SequenceState]:
        """Both ends of the queue, in order. Each request is at one of them when it arrives."""
        newest = islice(reversed(self.waiting), max(min(len(self.waiting) - _ENDS, _ENDS), 0))
        return [*islice(self.waiting, _ENDS), *reversed([*newest])]

    def _length(self, unread_tokens: int) -> _Length:
        if unread_tokens > self.limits.chunk_tokens:
            return _Length.LONG
        is_short = unread_tokens <= self.limits.chunk_tokens // _SHORT_PER_CHUNK
        return _Length.SHORT if is_short else _Length.CHUNK

    def _can_hold(self, sequence: SequenceState) -> bool:
        """Whether the pool and the host could hold it and those running, all at their limits."""
        pages = sum(self._pages_for(s.limit) for s in (*self.running, sequence))
        return pages <= self.pages.capacity

    def _find(self, sequence: SequenceState) -> Match:
        if not self._reuses(sequence):
            return Match(None, (), "reuse is off")
        return self.prefixes.find(sequence.prompt.converted, sequence.proposer.uses_drafter)

    def reserve_all(self, sequences: list[SequenceState], tokens: list[int]) -> bool:
        """Give each pages for so many tokens, unless that would park a sequence."""
        pairs = list(zip(sequences, tokens, strict=True))
        needed = sum(max(self._pages_for(count) - len(s.pages), 0) for s, count in pairs)
        return needed <= self.pages.room and all(self._reserve(*pair) for pair in pairs)

    def _reserve(self, sequence: SequenceState, tokens: int) -> bool:
        """Give it pages for this many tokens. False if it is parked instead."""
        if tokens > len(sequence.pages) * self.limits.page_tokens and not sequence.parked:
            self._grow(sequence, self._pages_for(tokens) - len(sequence.pages))
        return not sequence.parked

    def _grow(self, sequence: SequenceState, count: int) -> None:
        """Give it `count` more pages, parking the youngest sequences until there is room."""
        if self._save_is_due(sequence) and not sequence.unchecked:
            self._save(sequence, sequence.cached)
        while self.pages.room < count:
            youngest = next(s for s in reversed(self.running) if not s.parked)
            self.pages.unpin(youngest.pages)
            youngest.parked = self._pool_is_short = True
            if youngest is sequence:
                return
        new = self.pages.new(count)
        self._storage.map_pages(sequence.slot, len(sequence.pages), [page.physical for page in new])
        sequence.pages += new

    def _pin(self, sequence: SequenceState) -> None:
        """Bring its pages into the pool, and point its slot's page table at them."""
        sequence.parked = False
        if sequence.pages:
            self.pages.pin(sequence.pages)
            self._storage.map_pages(sequence.slot, 0, [page.physical for page in sequence.pages])

    def _pages_needed(self, sequence: SequenceState, pages: Iterable[Page]) -> int:
        """How many more pages must be pinned for its tokens and one round, if it has `pages`."""
        tokens = min(len(sequence.tokens) + self.limits.span_rows, sequence.limit)
        return self._pages_for(tokens) - sum(page.pins > 0 for page in pages)

    def _save_is_due(self, sequence: SequenceState) -> bool:
        interval = SAVE_EVERY_CHUNKS * self.limits.chunk_tokens
        return sequence.cached // interval > sequence.saved // interval

    def _adds_little(self, sequence: SequenceState) -> bool:
        """Whether a last snapshot would cost more than reading its tokens again.

        That is so if it adds just the page that the prompt's last token fills, in a sequence so
        short that a page is quick to read. The same prompt, sent again, could not use it anyway.
        """
        size, interval = self.limits.page_tokens, SAVE_EVERY_CHUNKS * self.limits.chunk_tokens
        end = sequence.cached // size * size
        one_page = sequence.saved + size == end == len(sequence.prompt) <= interval
        drafter = sequence.proposer.uses_drafter
        return one_page and self._reuses(sequence) and self.prefixes.needs_snapshot(drafter)

    def _save(
        self, sequence: SequenceState, tokens: int, is_finite: Callable[[], bool] = lambda: True
    ) -> None:
        if (prefix := self._add_prefix(sequence, tokens, is_finite)) and self.disk:
            self.disk.offer(prefix)

    def _add_prefix(
        self, sequence: SequenceState, tokens: int, is_finite: Callable[[], bool | None]
    ) -> Prefix | None:
        """Offer the prefix cache the whole pages among the sequence's first `tokens` tokens."""
        pages = tokens // self.limits.page_tokens
        if pages * self.limits.page_tokens <= sequence.saved or not self._reuses(sequence):
            return None
        sequence.saved = pages * self.limits.page_tokens
        last_page = slice(sequence.saved - self.limits.page_tokens, sequence.saved)
        for other in self._may_pass():  # one that continues this prefix has less to read now
            if other.unread and other.tokens[last_page] == sequence.tokens[last_page]:
                other.unread = None
        drafter, whole = sequence.proposer.uses_drafter, sequence.pages[:pages]
        return self.prefixes.add(sequence.tokens, whole, sequence.slot, drafter, is_finite)

    def _reuses(self, sequence: SequenceState) -> bool:
        return sequence.request.reuse and self._storage.host_blocks > 0

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_tokens)
