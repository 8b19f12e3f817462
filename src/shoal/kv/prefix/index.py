"""The index of cached prefixes: which one a prompt starts from, and which to drop first.

It holds no tensors.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shoal.kv.prefix.pages import Page, PageAllocator, Storage

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PREFIXES = 256  # the index is a list, which each prompt searches
_REMEMBERED_SHORT_PROMPTS = 32


@dataclass(eq=False)
class Prefix:
    """The start of an earlier sequence: whole pages, which never change again, and a snapshot."""

    tokens: NDArray[np.int32]
    pages: Sequence[Page]
    snapshot: Sequence[int]  # host blocks; none if the model has no rings
    drafter: bool  # whether the snapshot includes the drafter's rings
    parent: Prefix | None  # the longest other prefix whose pages this one starts with
    used_at: int  # the count of requests when it was last used


class Match(NamedTuple):
    """The longest cached prefix that a prompt can start from."""

    prefix: Prefix | None
    pages: Sequence[Page]  # the prefix's pages that the prompt can use
    why: str  # why no more could be reused, for the log
    disk_pages: int = 0  # how many of the pages were read from disk for this prompt
    disk_s: float = 0.0


class PrefixIndex:
    def __init__(self, physical_pages: int, page_tokens: int, storage: Storage) -> None:
        self.pages = PageAllocator(physical_pages, storage, self.drop_one)
        self.page_tokens, self._storage = page_tokens, storage
        self.before_drop: Callable[[Prefix], None] = lambda _: None
        self._all: list[Prefix] = []  # oldest first
        self._clock = 0  # counts requests
        # Recent prompts of no more than a page, kept only to explain a later turn's miss.
        self._short_prompts: deque[bytes] = deque(maxlen=_REMEMBERED_SHORT_PROMPTS)
        self._unchecked: set[Prefix] = set()
        self._has_rings: dict[bool, bool] = {}  # without the drafter, and with it

    def __len__(self) -> int:
        return len(self._all)

    def needs_snapshot(self, drafter: bool) -> bool:
        """Whether a sequence has rings, so that it can resume only where one was taken."""
        if drafter not in self._has_rings:
            self._has_rings[drafter] = self._storage.ring_blocks(1, drafter) > 0
        return self._has_rings[drafter]

    def find(self, prompt: Sequence[int] | NDArray[np.int32], drafter: bool) -> Match:
        """The longest cached start of the prompt, short of its last token, which a round must run.

        `drafter` says that the request needs the drafter's rings too.
        """
        tokens, size = np.asarray(prompt, np.int32), self.page_tokens
        needs_snapshot = self.needs_snapshot(drafter)
        best, usable, agreed, differs = None, 0, 0, False
        for prefix, common in self._common_lengths(tokens).items():
            pages = min(common, len(tokens) - 1) // size
            if needs_snapshot and (pages < len(prefix.pages) or drafter > prefix.drafter):
                pages = 0
            if pages > usable and prefix not in self._unchecked:
                best, usable = prefix, pages
            agreed, differs = max((agreed, differs), (common, common < len(prefix.tokens)))

        if len(tokens) <= size:
            why = f"the prompt is too short to cache, at under {size + 1} tokens"
            if tokens.tobytes() not in self._short_prompts:
                self._short_prompts.append(tokens.tobytes())
        elif self._continues_short_prompt(tokens, agreed):
            why = "it continues a prompt that was too short to cache"
        elif not agreed:
            why = "nothing cached starts like it"
        elif agreed == len(tokens):
            why = "the whole prompt matches"
        else:
            why = f"{'the prompt differs' if differs else 'the cached text ends'} at {agreed:,}"
        if usable < min(agreed, len(tokens) - 1) // size:
            why += ", but no later snapshot fits"
        return Match(best, best.pages[:usable] if best else (), why)

    def resume(self, match: Match, slot: int, drafter: bool) -> list[Page]:
        """Load a match's snapshot into a slot, and return its pages, which the caller now holds."""
        self._clock += 1
        if match.prefix:
            match.prefix.used_at = self._clock
            self._storage.load_rings(slot, len(match.pages), drafter, match.prefix.snapshot)
            self.pages.hold(match.pages)
        return list(match.pages)

    def add(
        self, tokens: Sequence[int], pages: Sequence[Page], slot: int, drafter: bool,
        is_finite: Callable[[], bool | None] = lambda: True,
    ) -> Prefix | None:  # fmt: skip
        """Cache the first whole `pages` of the sequence in a slot, with a snapshot of the slot.

        Returns None if that would take dropping a more valuable prefix, or if the pages are not
        finite. `is_finite` may wait for the device, so it is asked once the copies are queued.
        If it does not know yet it gives None, and `find` passes the prefix over until `checked`.
        """
        length, parent = len(pages) * self.page_tokens, self._parent(pages)
        known = parent.tokens if parent else np.empty(0, np.int32)
        text = np.concatenate([known, np.array(tokens[len(known) : length], np.int32)])
        for prefix in self._all:
            if prefix.drafter >= drafter and np.array_equal(prefix.tokens, text):
                prefix.used_at = self._clock
                return prefix
        count = self._storage.ring_blocks(len(pages), drafter)
        if not self._make_room(count, length):
            return None
        snapshot, parent = self.pages.blocks.take(count), self._parent(pages)
        self._storage.save_rings(slot, len(pages), drafter, snapshot)
        if (finite := is_finite()) is not None and not finite:
            self.pages.blocks.give(snapshot)
            return None
        self.pages.hold(pages)
        self._all.append(Prefix(text, pages, snapshot, drafter, parent, self._clock))
        if finite is None:
            self._unchecked.add(self._all[-1])
        # Without snapshots a prompt can resume at any page, so the parent is now redundant.
        if parent and not parent.snapshot:
            self.drop(parent)
        return self._all[-1]

    def checked(self, prefix: Prefix, keep: bool) -> bool:
        """Settle a prefix that `add` was unsure of. Gives whether it is cached now."""
        if prefix in self._unchecked and not keep:
            self.drop(prefix)
        self._unchecked.discard(prefix)
        return prefix in self._all

    def receive(
        self, tokens: NDArray[np.int32], known: Sequence[Page], drafter: bool
    ) -> Prefix | None:
        """Add a prefix that is about to be read from disk, and whose first pages are `known`.

        The caller fills the host blocks of its other pages and its snapshot.
        """
        count = len(tokens) // self.page_tokens
        new, rings = count - len(known), self._storage.ring_blocks(count, drafter)
        self.pages.hold(known)
        if not self._make_room(new + rings, len(tokens)):
            self.pages.release(known)
            return None
        pages = [*known, *self.pages.new_on_host(new)]
        snapshot = self.pages.blocks.take(rings)
        self._all.append(Prefix(tokens, pages, snapshot, drafter, self._parent(pages), self._clock))
        return self._all[-1]

    def best_ends(self, count: int) -> list[Prefix]:
        """The `count` most valuable prefixes that end a conversation, the most valuable last."""
        ends, values = self._conversation_ends(), self._values()
        return sorted((p for p in self._all if p in ends), key=values.__getitem__)[-count:]

    def drop_one(self, max_value: float = np.inf) -> bool:
        """Drop the least valuable prefix. False if there is none of at most `max_value`."""
        values = self._values()
        least = min(values, key=values.__getitem__, default=None)
        if least is None or values[least] > max_value:
            return False
        self.drop(least)
        return True

    def drop(self, dropped: Prefix) -> None:
        self.before_drop(dropped)
        self._all.remove(dropped)
        self._unchecked.discard(dropped)
        for prefix in self._all:
            if prefix.parent is dropped:
                prefix.parent = dropped.parent
        self.pages.blocks.give(dropped.snapshot)
        self.pages.release(dropped.pages)

    def _continues_short_prompt(self, tokens: NDArray[np.int32], agreed: int) -> bool:
        """Whether an uncached short prompt matches further than the `agreed` cached tokens."""
        start = tokens[: self.page_tokens].tobytes()
        longer = (p for p in self._short_prompts if len(p) > agreed * tokens.itemsize)
        return any(map(start.startswith, longer))

    def _make_room(self, blocks: int, value: int) -> bool:
        """Free blocks and a place for one more prefix, dropping none of more than its `value`."""
        if blocks > self.pages.host_blocks:
            return False
        while len(self.pages.blocks) < blocks or len(self._all) == MAX_PREFIXES:
            if not self.drop_one(max_value=value):
                return False
        return True

    def _common_lengths(self, tokens: NDArray[np.int32]) -> dict[Prefix, int]:
        """How many leading tokens each prefix shares with `tokens`.

        A parent's count follows from its child's, so each conversation is compared only once.
        """
        lengths: dict[Prefix, int] = {}
        for prefix in reversed(self._all):
            if prefix not in lengths:
                unequal = prefix.tokens[: len(tokens)] != tokens[: len(prefix.tokens)]
                lengths[prefix] = int(unequal.argmax()) if unequal.any() else len(unequal)
            if prefix.parent:
                lengths[prefix.parent] = min(lengths[prefix], len(prefix.parent.tokens))
        return lengths

    def _values(self) -> dict[Prefix, float]:
        """The prefill tokens that each prefix would save, divided by the requests since its use.

        A conversation's last two prefixes count their whole length, so that it outlasts many short
        requests. Any other counts only the tokens that it adds to its parent.
        """
        ends, values = self._conversation_ends(), {}
        for prefix in self._all:
            start = len(prefix.parent.tokens) if prefix.parent and prefix not in ends else 0
            values[prefix] = (len(prefix.tokens) - start) / (1 + self._clock - prefix.used_at)
        return values

    def _conversation_ends(self) -> set[Prefix | None]:
        """The last two prefixes of each conversation: the ends of its latest prompt and reply."""
        newest_child = {prefix.parent: prefix for prefix in self._all if prefix.parent}
        tips = [
            prefix
            for prefix in self._all
            if prefix not in newest_child
            and (prefix.parent is None or newest_child[prefix.parent] is prefix)
        ]
        return {*tips, *(tip.parent for tip in tips)}

    def _parent(self, pages: Sequence[Page]) -> Prefix | None:
        starts = [
            prefix
            for prefix in self._all
            if len(prefix.pages) < len(pages) and prefix.pages[-1] is pages[len(prefix.pages) - 1]
        ]
        return max(starts, key=lambda prefix: len(prefix.pages), default=None)
