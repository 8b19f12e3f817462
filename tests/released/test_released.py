"""What a release offered keeps working."""

import runpy
import sys
from pathlib import Path

import pytest

from shoal.server import app, limits
from tests.shared_data import TINY_PAIR


def test_a_program_written_against_the_first_release_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(TINY_PAIR / "target"), str(TINY_PAIR / "draft")])
    runpy.run_path(str(Path(__file__).with_name("program.py")))
    assert capsys.readouterr().out == "It ran to the end.\n"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module", ["shoal", "shoal.bench.accept_edits"])
def test_its_modules_still_run_as_commands(monkeypatch, capsys, module):
    monkeypatch.setattr(sys, "argv", [module, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(module, run_name="__main__")
    assert not ended.value.code and "usage" in capsys.readouterr().out.lower()


def test_a_program_that_embeds_the_server_finds_its_functions(monkeypatch):
    assert limits.checked_json(b'["a"]') == b'["a"]'
    assert limits.well_formed("a\ud83d") == "a\ufffd"
    server, calls = app.Server(None), []
    monkeypatch.setattr(app, "_prepare_process", lambda: None)
    monkeypatch.setattr(app, "on_stop_signal", calls.append)
    monkeypatch.setattr(server, "run", calls.append)
    server.run_until_signalled("listener")
    assert calls == [server.handle_exit, ["listener"]]
