"""Shows slow work on stderr: a bar on a terminal, and occasional lines elsewhere."""

from __future__ import annotations

import time
from typing import Self

import rich.progress

from shoal.cli.terminal import console, note
from shoal.progress import FAST_PREFILL_HINT, PREFILL_STAGE, PrefillClock

_SECONDS_BETWEEN_LINES = 5


class ProgressDisplay:
    """A `Progress` that shows the latest stage, and leaves the screen when that stage is done."""

    def __init__(self) -> None:
        self.exact_prefill = True
        self._clock: PrefillClock | None = None
        self._stage: str | None = None
        self._bar: rich.progress.Progress | None = None
        self._last_line_s = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if 0 < total <= done:
            self.clear()
            return
        if stage != self._stage:
            self._begin(stage)
        left = self._time_left(done, total) if stage == PREFILL_STAGE else ""
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None, left=left)
        elif total and time.monotonic() - self._last_line_s > _SECONDS_BETWEEN_LINES:
            self._write_line(f"{stage}: {done / total:.0%}{left and ', '}{left}")

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._stage = self._bar = self._clock = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _time_left(self, done: int, total: int) -> str:
        if self._clock is None or total != self._clock.total or done < self._clock.done:
            self._clock = PrefillClock(total, self.exact_prefill)
        self._clock.advance(done, time.monotonic())
        if self._clock.take_hint():
            if self._bar is None:
                note(FAST_PREFILL_HINT)
            else:
                console.print(FAST_PREFILL_HINT, style="dim")  # above the bar
        return self._clock.time_left()

    def _begin(self, stage: str) -> None:
        self.clear()
        self._stage = stage
        if not console.is_interactive:
            self._write_line(f"{stage}...")
            return
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(stage, total=None, left="")
        self._bar.start()

    def _write_line(self, line: str) -> None:
        note(line)
        self._last_line_s = time.monotonic()
