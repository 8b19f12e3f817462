"""Start-up's test of the routes between the cards, and doctor's account of it."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from shoal.distributed import watchdog as watchdog_module
from shoal.distributed.communicator import Unconnected
from shoal.distributed.link_test import Effort, LinkReport, LinkTest, Refusal, choose_routes
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.shared_memory import PeerMemory
from shoal.distributed.watchdog import Watchdog
from shoal.doctor import links
from shoal.errors import ShoalError
from tests.conftest import needs_gpu
from tests.kernels.mutants import EDITS

ONE_STEP, TWO_STEPS = "host memory, one step", "host memory, two steps"
RANKS_PROGRAM = [sys.executable, "-m", "tests.distributed.links"]


@pytest.fixture(scope="module")
def found():
    """By each of four processes, which run the real kernel's source in the emulator."""
    changes = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        RANKS_PROGRAM, env=os.environ | changes, stdout=subprocess.PIPE, check=True, timeout=300
    )
    return json.loads(done.stdout)


def agreed(found, case):
    assert all(each[case] == found[0][case] for each in found)
    return LinkReport(*found[0][case])


def test_both_mailbox_routes_give_the_librarys_bits_and_the_quickest_is_taken(found):
    report = agreed(found, "sound")
    assert list(report.us) == ["Gloo", ONE_STEP, TWO_STEPS] and not report.refused
    assert report.quickest("8") in (ONE_STEP, TWO_STEPS)  # Gloo is slowed at that size
    assert [each["stopped"][:2] for each in found] == [[True, None]] * 4  # a model's sum, after it


@pytest.mark.parametrize("fault", EDITS)
def test_a_fault_in_the_protocol_is_found_and_all_ranks_fall_back(found, fault):
    report = agreed(found, fault)
    cause, expected = report.refused["host memory"]
    assert list(report.us) == ["Gloo"] and "differed from Gloo's" in cause and not expected


def test_all_ranks_fall_back_when_one_cannot_map_the_memory(found):
    report = agreed(found, "full")
    assert list(report.us) == ["Gloo"]
    assert report.refused == {"host memory": ["on rank 2, no room", False]}


def test_ranks_that_wait_in_vain_say_so_and_give_no_numbers(found):
    assert [each["stopped"][2:] for each in found[:3]] == [[True, True]] * 3


def test_rank_0_warns_of_a_route_that_failed_but_not_of_one_that_is_absent(monkeypatch, caplog):
    refused = {"host memory": Refusal("no room", False), "peer access": Refusal("none", True)}
    monkeypatch.setattr(LinkTest, "run", lambda _: LinkReport(0, {}, refused))
    for rank in range(2):
        choose_routes(Unconnected(2), RankPlace(rank, 2, rank, 2), torch.device("cpu"), 8)
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "will not add through host memory: no room" in warning


def test_ranks_on_several_hosts_stay_with_the_library():
    effort = Effort(stress_rows=(), row_classes=(200, 300))
    test = LinkTest(Unconnected(2), RankPlace(0, 2, 0, 1), torch.device("cpu"), 8, effort)
    report = test.run()
    assert list(report.us) == ["NCCL"]
    assert set(report.refused.values()) == {Refusal("the ranks are on several hosts", True)}


@pytest.mark.parametrize(
    ("name", "value"),
    [("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC"), ("NCCL_P2P_LEVEL", "NVL")],
)
def test_peer_access_is_left_alone_where_the_user_has_limited_it_for_nccl(monkeypatch, name, value):
    monkeypatch.setenv(name, "")  # so that it is restored
    os.putenv(name, value)  # past `os.environ`, as NCCL sets what nccl.conf says
    effort, cpu = Effort(stress_rows=(), row_classes=(200, 300)), torch.device("cpu")
    report = LinkTest(Unconnected(2), RankPlace(0, 2, 0, 2), cpu, 8, effort).run([PeerMemory(cpu)])
    assert report.refused == {"peer access": Refusal(f"on rank 0, {name} is set", True)}


@pytest.mark.parametrize(("us", "warned"), [(1500, False), (3000, True)])
def test_a_slow_link_earns_the_advice_to_split_by_layers(monkeypatch, caplog, us, warned):
    report = LinkReport(0, {"NCCL": {1024: 9000}, ONE_STEP: {1024: us}}, {})
    monkeypatch.setattr(LinkTest, "run", lambda _: report)
    choose_routes(Unconnected(2), RankPlace(0, 2, 0, 2), torch.device("cpu"), 3072)
    assert ("only 2.1 GB/s" in caplog.text) == ("--split layers" in caplog.text) == warned


@pytest.mark.parametrize("asked", [False, True])
def test_the_watchdog_reports_a_missing_share_before_any_result_is_used(monkeypatch, asked):
    monkeypatch.setattr(watchdog_module, "TICK_S", 60 if asked else 0.01)
    monkeypatch.setattr(watchdog_module, "_GRACE_TICKS", 10**6)
    watchdog, limit = Watchdog(1, {}), time.monotonic() + 10
    watchdog.check()
    watchdog.missing_rank = lambda: 0
    while not (asked or watchdog.failure):
        assert time.monotonic() < limit
        time.sleep(0.01)
    with pytest.raises(ShoalError, match="Rank 0 never sent its share"):
        watchdog.check()
    watchdog.close()


def test_doctor_marks_the_route_taken_and_fails_only_for_a_route_that_should_work():
    us = {"NCCL": {1: 23.0, 1024: 800.0}, ONE_STEP: {1: 12.6, 1024: 950.0}}
    report = LinkReport(1900, us, {"peer access": Refusal("on rank 0, not supported", True)})
    check = links.described(report)
    assert check.status == "ok" and check.found.splitlines()[-4:] == [
        "                           1    1024",
        "NCCL                      23     800*",
        "host memory, one step     13*    950",
        "No peer access: on rank 0, not supported",
    ]
    wrong = report._replace(refused={"peer access": Refusal("on rank 1, a sum differed", False)})
    assert links.described(wrong).status == "failed"


@pytest.mark.parametrize(
    ("second_rank", "message"),
    [("exit('no bus')", "Rank 1 failed in the test: no bus. Try"), ("pass", "hung for")],
)
def test_doctor_ends_its_ranks_when_one_fails_or_hangs(monkeypatch, second_rank, message):
    monkeypatch.setattr(links, "_LIMIT_S", 0.3 if message == "hung for" else 60)
    program = f"import sys, time\nif sys.argv[1] == '1': {second_rank}\ntime.sleep(600)"
    with pytest.raises(ShoalError, match=message):
        links.run_ranks([sys.executable, "-c", program], 2)


@needs_gpu
def test_three_processes_on_one_gpu_add_through_ram_and_through_each_others_memory(record_property):
    report = LinkReport(*json.loads(links.run_ranks(RANKS_PROGRAM, 3)))
    record_property("report", str(report))
    assert not report.refused and len(report.us) == 5


@needs_gpu
def test_doctor_times_nccl_on_as_many_cards_as_there_are(record_property):
    [check] = links.check_links(torch.cuda.device_count())
    record_property("found", str(check.found))
    assert check.status == "ok" and "NCCL" in check.figures["us"]
