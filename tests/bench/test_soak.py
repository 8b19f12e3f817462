import json
from contextlib import nullcontext

import psutil
import pytest

from shoal.bench import soak
from shoal.bench.soak_traffic import KINDS, Call, Reply, Script, fault_in
from shoal.cli import main
from shoal.cli.bench import soak as command
from shoal.cli.local_server import ServedModel
from shoal.errors import ShoalError
from tests.server.harness import serving
from tests.shared_data import TINY_PAIR


def test_the_command_sends_every_kind_and_fails_only_if_a_request_does(tmp_path, monkeypatch):
    def run():
        try:
            main(["bench", "soak", "--device=cpu", "--seconds=1", f"--json={tmp_path / 'out'}"])
            code = 0
        except SystemExit as end:
            code = end.code
        return code, json.loads((tmp_path / "out").read_text())

    with serving(TINY_PAIR / "target", None, context=512) as server:
        served = nullcontext(ServedModel("tiny", 512, False))
        monkeypatch.setattr(command, "started_server", lambda *_: served)
        monkeypatch.setattr(command, "free_port", lambda: server.port)
        monkeypatch.setattr(soak, "server_process", psutil.Process)
        code, report = run()
        assert not code and report["errors"] == []
        assert {kind.split(",")[0] for kind in report["kinds"]} == set(KINDS)
        assert report["all"]["longest_pause_s"] is not None

        def refuse_scoring(*_):
            raise ShoalError("No scores today.")

        monkeypatch.setattr(server.service, "score", refuse_scoring)
        code, report = run()
        assert code and "No scores today." in report["errors"][0]
        assert [kind for kind, row in report["kinds"].items() if row["errors"]] == ["scoring"]


@pytest.mark.parametrize("context", [512, 262_144])
def test_requests_fit_the_context_and_depend_on_the_seed_alone(context):
    def sent(seed, reply_ids):
        script, calls = Script(seed, 1, context, range(50)), []
        for _ in range(60):
            calls.append(call := script.next_call())
            script.answered(call, Reply("text"), lambda _: reply_ids)
        return [(c.kind, len(c.body["prompt"]), c.body["max_tokens"]) for c in calls]

    calls = sent(0, [1])
    assert calls == sent(0, [2] * 999) != sent(1, [1])
    assert all(prompt + reply <= context for _, prompt, reply in calls)
    assert {"conversation, turn", "conversation, branch"} <= {kind for kind, *_ in calls}


@pytest.mark.parametrize(
    ("kind", "fields", "right", "wrong"),
    [
        ("short", {}, {}, {"usage": {"prompt_tokens": 2, "completion_tokens": 0}}),
        ("grammar", {}, {"text": "abcdefgh-1234"}, {"text": "abcdefgh-123"}),
        ("logprobs", {"logprobs": 0}, {"logprobs": [-1.0]}, {"logprobs": [float("nan")]}),
        ("scoring", {"logprobs": 1, "echo": True}, {"logprobs": [None, -1, -1]}, {}),
    ],
)
def test_a_wrong_reply_is_a_fault(kind, fields, right, wrong):
    call = Call(kind, {"prompt": [5, 6], "max_tokens": 1} | fields)
    usage = {"usage": {"prompt_tokens": 2, "completion_tokens": 1}}
    assert fault_in(call, Reply(**usage | right)) is None
    assert fault_in(call, Reply(**usage | wrong))


def test_only_short_requests_with_a_slot_free_count_for_that_figure():
    cases = [("short", True, 0.25), ("short", False, 9.0), ("grammar", True, 5.0)]
    rows = [
        {"kind": kind, "slot_free": free, "first_token_s": s, "pause_s": s / 2, "error": None}
        for kind, free, s in cases
    ]
    figures = soak.summarise(rows)
    assert figures["short_with_slot_free"]["longest_first_token_s"] == 0.25
    assert figures["all"]["longest_pause_s"] == 4.5
