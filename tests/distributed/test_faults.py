"""A rank that dies or hangs ends them all."""

import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from shoal import LLM, ShoalError
from shoal.config import Settings
from shoal.distributed import rank as rank_module
from shoal.distributed import watchdog as watchdog_module
from shoal.distributed.channel import ControlChannel
from shoal.distributed.executor import BroadcastExecutor
from shoal.distributed.rank import RankContext, UnconnectedContext
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.watchdog import Watchdog
from shoal.engine import startup
from shoal.engine.rounds import Span
from shoal.engine.startup import start_engine
from shoal.models.opening import open_model
from shoal.progress import silent
from tests.builders.folders import write_llama
from tests.conftest import needs_gpu
from tests.engine.support import generate

_LISTENING, _LOOPBACK = "0A", ("0100007F", "00000000000000000000000001000000")


def listening_addresses(pid):
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    tables = (path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    own = [row for row in rows if row[3] == _LISTENING and f"socket:[{row[9]}]" in held]
    return [row[1].split(":")[0] for row in own]


def children_of(pid):
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            is_rank = b"shoal.isolated" not in status.with_name("cmdline").read_bytes()
            if is_rank and f"PPid:\t{pid}\n" in status.read_text():
                children.append(int(status.parent.name))
    return children


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_server_listens_on_loopback_and_ends_with_every_rank_when_one_is_killed(tmp_path):
    model = write_llama(tmp_path, heads=3, kv_heads=3, layers=1, mlp_width=192, vocab=768)
    flags = ["--device", "cpu", "--gpus", "3", "--context", "256", "--port", "0"]
    command = [sys.executable, "-m", "shoal", "serve", "-m", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[1] for line in server.stderr if (m := re.search(r"at (http\S+)\.", line)))
            body = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
            headers = {"content-type": "application/json"}
            request = urllib.request.Request(f"{url}/v1/completions", body, headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                assert json.load(reply)["choices"]
            others = children_of(server.pid)
            assert len(others) == 2
            for pid in (server.pid, *others):
                addresses = listening_addresses(pid)
                assert addresses and set(addresses) <= set(_LOOPBACK)
            os.kill(others[0], signal.SIGKILL)
            _, said = server.communicate(timeout=30)
        finally:
            server.kill()
    assert server.returncode == 1
    assert re.search(r"Error: Rank [12] has died, so all ranks have stopped", said), said
    assert not any(Path(f"/proc/{pid}").exists() for pid in others)


@pytest.fixture
def channels(monkeypatch):
    """Both ends of a channel, under quick ticks. `exits` gets the code in place of the system."""
    exits = queue.SimpleQueue()
    monkeypatch.setattr(watchdog_module, "TICK_S", 0.01)
    monkeypatch.setattr(watchdog_module.os, "_exit", exits.put)
    return *map(ControlChannel, socket.socketpair()), exits


def test_a_silent_rank_ends_the_process(channels, capsys):
    ours, theirs, exits = channels
    ended = []
    watchdog = Watchdog(0, {1: ours}, lambda: ended.append(1))
    watchdog.started()
    assert exits.get(timeout=30) == 1
    assert ended and "Rank 1 has not answered" in capsys.readouterr().err
    watchdog.close()
    theirs.close()


def test_a_rank_that_answers_but_does_no_work_is_named(channels, monkeypatch):
    ours, theirs, exits = channels
    monkeypatch.setattr(watchdog_module, "_STARTING_TICKS", 10**6)
    first, second = Watchdog(0, {1: ours}), Watchdog(1, {0: theirs})
    with pytest.raises(ShoalError, match="Rank 1 has hung"), first.working():
        first.receive(1)
    assert [exits.get(timeout=30) for _ in range(2)] == [1, 1]
    assert second.failure == first.failure
    first.close()
    second.close()


@pytest.fixture
def watchdog(monkeypatch):
    """Over a group of one, whose failure does not end the tests."""
    monkeypatch.setattr(watchdog_module, "TICK_S", 0.01)
    monkeypatch.setattr(watchdog_module, "_GRACE_TICKS", 10**6)
    monkeypatch.setattr(watchdog_module, "_STALLED_TICKS", 10**6)
    watchdog = Watchdog(0, {})
    yield watchdog
    watchdog.close()


def corrupts(own):
    return own[None] + 1


def breaks(own):
    raise dist.DistBackendError("Error in utils.cpp:94\nLast error:\nNo space left on device.\n")


@pytest.mark.parametrize(
    ("gather", "cause"),
    [(corrupts, "sum over the ranks came out wrong"), (breaks, "connect: No space left on device")],
)
def test_a_bad_link_is_named_before_anything_is_loaded(model, watchdog, gather, cause):
    settings, stages = Settings(model, device="cpu"), []
    context = RankContext(RankPlace(0, 1, 0, 1), settings, watchdog, dist.HashStore())
    context.group._all_gather = gather
    with pytest.raises(ShoalError, match=rf"{cause}\. Check the firewall"):
        start_engine(open_model(model), settings, lambda *stage: stages.append(stage), context)
    context.leave()
    assert not stages and not dist.is_initialized()


def test_a_link_that_hangs_at_its_first_sum_is_aborted_with_its_own_remedy(watchdog, monkeypatch):
    monkeypatch.setattr(watchdog_module, "_STALLED_TICKS", 3)
    aborted = queue.SimpleQueue()
    watchdog.on_failure = lambda: aborted.put(True)
    with watchdog.working("Try another way."):
        assert aborted.get(timeout=30)
    assert re.fullmatch(r"A rank has hung .* stopped\. Try another way\.", watchdog.failure)


@pytest.mark.parametrize(
    ("owner", "name", "limit"),
    [(dist, "init_process_group", "_STARTING_TICKS"), (startup, "_calibrate", "_WARMING_TICKS")],
)
def test_start_up_does_not_wait_for_ever(model, watchdog, monkeypatch, owner, name, limit):
    aborted = queue.SimpleQueue()

    def hang(*_, **__):
        aborted.get(timeout=30)
        watchdog.check()

    watchdog.on_failure = lambda: aborted.put(True)
    monkeypatch.setattr(watchdog_module, limit, 3)
    monkeypatch.setattr(owner, name, hang)
    settings = Settings(model, device="cpu", context=64)
    context = RankContext(RankPlace(0, 1, 0, 1), settings, watchdog, dist.HashStore())
    with pytest.raises(ShoalError, match="A rank has hung"):
        start_engine(open_model(model), settings, silent, context)
    context.leave()


def test_a_warm_up_that_reports_progress_is_no_hang(watchdog, monkeypatch):
    monkeypatch.setattr(watchdog_module, "_WARMING_TICKS", 2)
    ticks = queue.SimpleQueue()
    watchdog.missing_rank = lambda: watchdog.progressed() or ticks.put(1)  # asked at each tick
    with watchdog.warming_up():
        for _ in range(10):
            ticks.get(timeout=30)
    assert watchdog.failure is None


@pytest.mark.parametrize(("other", "float16"), [("GeForce sm_89", True), ("sm_86", False)])
def test_ranks_on_different_cards_are_warned_and_agree_on_float16_sums(
    model, watchdog, monkeypatch, caplog, other, float16
):
    monkeypatch.setattr(startup, "is_geforce", lambda _: True)
    monkeypatch.setattr(rank_module, "arithmetic_of", lambda _: "GeForce sm_86")
    settings = Settings(model, device="cpu", context=64)
    context = RankContext(RankPlace(0, 1, 0, 1), settings, watchdog, dist.HashStore())
    context._combined = lambda own, combine: combine(
        [own, other if own == "GeForce sm_86" else own]
    )
    engine = start_engine(open_model(model), settings, silent, context)
    assert {m.float16_sums for m in engine.runner.target.stack.routed_matrices} == {float16}
    assert ("float16 sums" in engine.summary) == float16
    assert f"round differently (GeForce sm_86, {other})" in caplog.text
    engine.close()
    context.leave()


def test_a_lone_rank_launches_no_round_ahead_since_real_ranks_do_not(model):
    settings = Settings(model, device="cpu", context=64)
    engine = start_engine(open_model(model), settings, silent, UnconnectedContext(2))
    assert not engine.executor.queues_rounds
    engine.close()


def test_a_round_that_ends_after_a_failure_gives_no_tokens(model, watchdog):
    with LLM(model, device="cpu", context=64) as llm:
        runner = llm.engine.runner
        wait = runner.launcher.wait
        runner.launcher.wait = lambda: watchdog.fail("Rank 1 has died.") or wait()
        executor = BroadcastExecutor(runner, watchdog)
        executor.start_round([Span(0, 0, [5])], runner.shape(1, 1, None, False))
        with pytest.raises(ShoalError, match="Rank 1 has died"):
            executor.finish_round()


@needs_gpu
def test_nccl_is_aborted_under_its_graphs_and_can_then_start_again(model, watchdog):
    settings = Settings(model, device="cuda", context=512)
    for each in (watchdog, Watchdog(0, {})):
        context = RankContext(RankPlace(0, 1, 0, 1), settings, each, dist.HashStore())
        engine = start_engine(open_model(model), settings, silent, context)
        assert len(generate(engine, [5, 6], max_tokens=4).tokens) == 4
        began = time.perf_counter()
        watchdog.fail("Rank 1 has died.")
        engine.close()
        context.leave()
        each.close()
        assert context._aborted == (each is watchdog) and not dist.is_initialized()
        assert time.perf_counter() - began < 4
