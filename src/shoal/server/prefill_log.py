"""Tells the log how a long prefill is going, since its client sees nothing until the end."""

from __future__ import annotations

from shoal.progress import FAST_PREFILL_HINT, PREFILL_STAGE, PrefillClock
from shoal.server.errors import log

_SECONDS_BETWEEN_LINES = 10


class PrefillLog:
    def __init__(self, total: int, exact: bool) -> None:
        self._clock = PrefillClock(total, exact)
        self._due_s: float | None = None

    def advance(self, done: int, now_s: float) -> None:
        clock = self._clock
        clock.advance(done, now_s)
        if self._due_s is None:
            self._due_s = now_s + _SECONDS_BETWEEN_LINES
        if now_s < self._due_s or done >= clock.total:
            return
        self._due_s, left = now_s + _SECONDS_BETWEEN_LINES, clock.time_left()
        log.info(f"{PREFILL_STAGE}: {done:,} of {clock.total:,} tokens{left and ', '}{left}")
        if clock.take_hint():
            log.info(FAST_PREFILL_HINT)
