import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from shoal import LLM
from shoal.config import Settings
from shoal.distributed.communicator import Communicator, Unconnected
from shoal.distributed.rank import RankContext, UnconnectedContext
from shoal.distributed.rendezvous import RankPlace
from shoal.distributed.routes import ROW_CLASSES, MailboxRoute
from shoal.distributed.shared_memory import HostMemory
from shoal.distributed.watchdog import Watchdog
from shoal.engine.fingerprints import target_fingerprint
from shoal.engine.graphs import Graphs
from shoal.engine.startup import start_engine
from shoal.kernels.backend import TorchBackend
from shoal.kernels.batch import Addend
from shoal.kv.pinned import shared_words
from shoal.models.opening import open_model
from shoal.models.tensor_parallel import TPGroup
from shoal.progress import silent
from shoal.speculation.replay import ReplayProposer
from tests.builders.folders import Heads, write_laguna
from tests.conftest import needs_gpu
from tests.distributed import sums
from tests.engine.support import VOCAB, generate, random_tokens


def test_four_ranks_add_in_rank_order_at_any_row_count(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run([sys.executable, sums.__file__, tmp_path], env=environment, check=True)
    a, b, c, d = map(sums.term_of, range(4))
    expected = ((a + b) + c) + d
    assert not torch.equal(expected[0], ((a + b) + (c + d))[0])
    a, b, c, d = (term.bfloat16().float() for term in (a, b, c, d))
    rounded = (((a + b) + c) + d).bfloat16()
    for rank in range(4):
        for rows, found in zip(sums.ROW_COUNTS, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            assert torch.equal(found[0], expected[:rows]) and torch.equal(found[1], rounded[:rows])


class Float32Sums(TPGroup):
    """Two equal shards, added as the first release added them."""

    def project_onto(self, ops, stream, own, gain, eps, counters):
        share = ops.total(ops.project(own))
        return ops.add_norm(stream, Addend((share + share)[:, None]), gain, eps, counters)

    def join(self, logits):
        return logits.repeat(1, 2)


def test_rounded_shares_leave_the_disk_caches_keys_as_they_were(tmp_path, device, monkeypatch):
    monkeypatch.setattr(TorchBackend, "share_type", torch.bfloat16)  # as on a GPU
    # The keys hash the scales of full layers, and the fifth is the first of those after a sum.
    model = write_laguna(tmp_path, heads=Heads(8, 12, kv=4, chosen_experts=2), layers=5)
    checkpoint = open_model(model)
    settings = Settings(model, draft="none", device=device, context=512, kv_bits=4)

    def key_and_scores(group):
        context = UnconnectedContext(2)
        context.group = group
        with closing(start_engine(checkpoint, settings, silent, context)) as engine:
            key = target_fingerprint(checkpoint, device, engine.runner.cache)
            return key, engine.score(random_tokens(20))

    released_key, released = key_and_scores(Float32Sums())
    with (group := Unconnected(2)).unrounded():
        assert key_and_scores(group) == (released_key, released)
    key, scores = key_and_scores(Unconnected(2))
    assert key == released_key and scores != released


@pytest.mark.parametrize(("exchange", "tested"), [("auto", True), ("nccl", False)])
def test_start_up_tests_the_routes_unless_nccl_is_named(model, monkeypatch, exchange, tested):
    pytest.importorskip("triton", reason="Triton has no build for this platform")
    from shoal.distributed import link_test

    for name, stand_in in {"device_count": lambda: 2, "set_device": lambda _: None}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("shoal.distributed.rank.arithmetic_of", lambda _: "GeForce sm_86")
    backends, chosen = [], []
    monkeypatch.setattr(dist, "init_process_group", lambda name, **_: backends.append(name))
    monkeypatch.setattr(Communicator, "adds_up", lambda *_: True)
    monkeypatch.setattr(link_test, "choose_routes", lambda library, *_: chosen.append(library))
    settings = Settings(model, device="cuda", exchange=exchange)
    with closing(Watchdog(0, {})) as watchdog:
        context = RankContext(RankPlace(0, 2, 0, 2), settings, watchdog, dist.HashStore())
        context.connect()
    assert backends == ["nccl"] and chosen == [context.group] * tested


@needs_gpu
def test_nccl_is_captured_in_a_group_of_one_and_a_mailbox_gives_its_bits(
    model, drafter, monkeypatch
):
    from shoal.kernels.exchange.mailbox import MAILBOX_BYTES, Mailboxes  # it needs Triton

    settings, prompt = {"draft": drafter, "device": "cuda", "context": 512}, random_tokens(200)
    params = {"max_tokens": 60, "temperature": 1, "seed": 1, "logprobs": 0}
    with LLM(model, **settings) as llm:
        checkpoint, alone = llm.checkpoint, generate(llm.engine, prompt, **params)
    settings, watchdog = Settings(model, **settings), Watchdog(0, {})
    context = RankContext(RankPlace(0, 1, 0, 1), settings, watchdog, dist.HashStore())
    engine = start_engine(checkpoint, settings, silent, context)
    try:
        assert dist.get_backend() == "nccl" and isinstance(engine.runner.launcher, Graphs)
        plain = generate(engine, prompt, **params)
        gather, gathers = context.group._all_gather, []
        monkeypatch.setattr(context.group, "_all_gather", lambda x: gathers.append(0) or gather(x))
        for _ in range(2):  # the second time, every shape has its graph
            gathers.clear()
            drafted = generate(
                engine, prompt, ReplayProposer(prompt + plain.tokens, 7, VOCAB), **params
            )
        assert len(gathers) == 2 * len(checkpoint.spec.layers)  # prefill's: the rest were replayed
        slices = torch.randn(1, 96, device="cuda")
        assert torch.equal(context.group._all_to_all(slices), slices)
    finally:
        engine.close()
        context.leave()
        watchdog.close()
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert plain.logprobs[0].logprob == pytest.approx(alone.logprobs[0].logprob, abs=0.05)
    assert plain.tokens[:8] == alone.tokens[:8]

    context, gpu = UnconnectedContext(1), torch.device("cuda", 0)
    context.group = Unconnected(1)
    with HostMemory(gpu).offer(MAILBOX_BYTES) as handle:
        block = HostMemory(gpu).open(handle, MAILBOX_BYTES, own=True)
    route = MailboxRoute("host memory", Mailboxes([block], 0, shared_words(2, gpu), 5), False)
    context.group.use(dict.fromkeys(ROW_CLASSES, route))
    with closing(start_engine(checkpoint, settings, silent, context)) as engine:
        mailed = generate(engine, prompt, **params)
    assert (mailed.tokens, mailed.logprobs) == (plain.tokens, plain.logprobs)
