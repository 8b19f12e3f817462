"""Which sequences run, and with how many rows. Plain Python: it knows no tensors."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.engine.params import SamplingParams
from shoal.engine.request import Request
from shoal.speculation.proposer import Proposer


@dataclass(eq=False)
class Sequence:
    """A request while the engine holds it."""

    request: Request
    params: SamplingParams  # resolved
    proposer: Proposer
    tokens: list[int]  # the prompt, then the reply
    limit: int  # the length at which it ends
    scores: list[float] | None = None  # a list, if the prompt is to be scored and not continued
    cached: int = 0  # tokens whose keys and values are valid
    drafts: list[int] = field(default_factory=list)
    slot: int = -1  # while it is running
    pages: list[int] = field(default_factory=list)
    started_at: float = 0.0

    @property
    def decoding(self) -> bool:
        """Prefill stops short of the last token, which is the first row of the first round."""
        return self.cached == len(self.tokens) - 1


class Limits(NamedTuple):
    slots: int
    pages: int
    page_tokens: int
    chunk_tokens: int
    span_rows: int
    round_rows: int


class Scheduler:
    """First come, first served. A sequence starts once all that it may need is free."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.free_pages = list(reversed(range(limits.pages)))
        self._free_slots = list(reversed(range(limits.slots)))

    def admit(self) -> Sequence | None:
        """Start the next waiting sequence, if there is room."""
        if not self.waiting or not self._free_slots:
            return None
        pages = -(-self.waiting[0].limit // self.limits.page_tokens)
        if pages > len(self.free_pages):
            return None
        sequence = self.waiting.popleft()
        sequence.slot = self._free_slots.pop()
        sequence.pages = [self.free_pages.pop() for _ in range(pages)]
        self.running.append(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.free_pages += reversed(sequence.pages)
        sequence.slot, sequence.pages = -1, []

    def next_chunk(self) -> tuple[Sequence, int] | None:
        """A sequence to prefill, and where the chunk ends: on a grid, so its bits are fixed."""
        for sequence in self.running:
            if not sequence.decoding:
                size = self.limits.chunk_tokens
                return sequence, min((sequence.cached // size + 1) * size, len(sequence.tokens) - 1)
        return None

    def next_round(self) -> list[Sequence]:
        """The sequences to decode, their drafts cut to what their limits and the round allow."""
        chosen = [sequence for sequence in self.running if sequence.decoding]
        spare = self.limits.round_rows - len(chosen)
        for i, sequence in enumerate(sorted(chosen, key=lambda s: len(s.drafts))):
            room = min(sequence.limit - len(sequence.tokens), self.limits.span_rows) - 1
            del sequence.drafts[min(room, spare // (len(chosen) - i)) :]
            spare -= len(sequence.drafts)
        return chosen
