import io
import logging

import pytest
from rich.console import Console

from shoal.cli import progress
from shoal.progress import PREFILL_STAGE, PrefillClock
from shoal.server.prefill_log import PrefillLog

TOTAL, CHUNK = 262_144, 4096


def seconds_to(position, slowness=1):
    """The integral of a + b * position: 26 s of matmuls and 155 s of attention in all."""
    return slowness * (1e-4 * position + 4.5e-9 * position**2 / 2)


@pytest.mark.parametrize("cached", [0, 32 * CHUNK])
@pytest.mark.parametrize("stall_s", [0, 3])
def test_time_left_allows_for_rising_cost_a_cached_start_and_a_stall(cached, stall_s):
    clock, positions = PrefillClock(TOTAL, exact=True), range(cached, cached + 11 * CHUNK, CHUNK)
    for count, done in enumerate(positions):
        assert count > 4 or clock.seconds_left() is None
        for _ in range(2):  # a report may repeat
            clock.advance(done, seconds_to(done) + stall_s * (count > 8))
    assert clock.seconds_left() == pytest.approx(seconds_to(TOTAL) - seconds_to(done), rel=0.01)


@pytest.mark.parametrize(
    ("slowness", "exact", "left", "hints"),
    [
        (1, True, "about 3 min left", 1),
        (1, False, "about 3 min left", 0),
        (0.2, True, " s left", 0),
    ],
)
def test_the_command_and_the_log_give_time_left_and_one_hint_if_it_is_minutes(
    capsys, caplog, monkeypatch, slowness, exact, left, hints
):
    monkeypatch.setattr(progress, "console", Console(force_terminal=False))
    monkeypatch.setattr(progress.time, "monotonic", lambda: seconds_to(done, slowness))
    caplog.set_level(logging.INFO, "shoal")
    display, log = progress.ProgressDisplay(), PrefillLog(TOTAL, exact)
    display.exact_prefill = exact
    for done in range(CHUNK, TOTAL + 1, CHUNK):
        display(PREFILL_STAGE, done, TOTAL)
        log.advance(done, seconds_to(done, slowness))
    for text in (capsys.readouterr().err, caplog.text):
        assert left in text and text.count("--prefill fast") == hints
        assert text.count("\n") < 40


def test_the_bar_gives_time_left(monkeypatch):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", console)
    done = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: seconds_to(done))
    with progress.ProgressDisplay() as display:
        for done in range(CHUNK, 10 * CHUNK, CHUNK):
            display(PREFILL_STAGE, done, TOTAL)
    assert "about 3 min left" in screen.getvalue() and "--prefill fast" in screen.getvalue()
