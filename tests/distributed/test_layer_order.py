"""What separate cards need of the layer split, checked on a model of CUDA's streams and events.

On a CPU everything runs in the order of the calls, so a missing wait would change no result.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from shoal import LLM
from shoal.core import NoDrafts
from shoal.distributed.layers import check, link, stage, startup
from shoal.engine import warmup
from shoal.engine.graphs import Direct, Graphs
from shoal.engine.self_check.first_start import compare_first_layers
from shoal.errors import ShoalError
from shoal.kernels.backend import TorchBackend
from shoal.progress import silent
from tests.distributed.test_layer_split import CAPS, write_pair
from tests.distributed.test_same_answer import Noting
from tests.engine.support import generate, random_tokens, request_for, run_together
from tests.engine.test_ahead import counting

CPU = torch.device("cpu")
SMALL = {"device": "cpu", "context": 1024, "kv_bits": 8, "cache_ram": "64MiB", "max_concurrent": 2}
now = SimpleNamespace(card=None, capturing=False)


class Card(stage.Card):
    """Its vector clock counts the work of each card that is sure to precede its next."""

    def __init__(self, device):
        super().__init__(device)
        self.clock = Counter()

    @contextmanager
    def current(self):
        now.card = self
        try:
            yield
        finally:
            now.card = None


class Event:
    def __init__(self):
        self.card, self.clock = None, Counter()

    def record(self):
        assert not now.capturing and self.card in (None, now.card), "an event has one device"
        self.card, self.clock = now.card, now.card.clock.copy()

    def wait(self):
        assert not now.capturing
        now.card.clock |= self.clock


class Buffer:
    def __init__(self, words):
        self.words, self.last_use = words, Counter()

    def __getitem__(self, part):
        assert self.last_use <= now.card.clock, "two cards race for a link"
        now.card.clock[now.card] += 1
        self.last_use = now.card.clock.copy()
        return self.words[part]


class Link(link.Link):
    def __init__(self, nbytes, sender):
        super().__init__(nbytes, sender)
        self._written, self._read, self._buffer = Event(), Event(), Buffer(self._buffer)


class Replayed(Graphs):
    """Runs the function at every start, without the events that a graph could not hold."""

    __init__, wait = Direct.__init__, Direct.wait
    prepare_next, copy_prepared = Direct.prepare_next, Direct.copy_prepared

    def start(self, shape, inputs):
        now.capturing = True
        try:
            Direct.start(self, shape, inputs)
        finally:
            now.capturing = False


class OneCardsBackend:
    def __init__(self, _):
        self.card, self.ops = now.card, TorchBackend()

    def __getattr__(self, name):
        self.card = self.card or now.card
        assert name == "kv_type" or now.card is self.card, f"{name} ran on another card"
        return getattr(self.ops, name)


@pytest.fixture
def modelled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: now.capturing)
    monkeypatch.setattr(startup, "Card", Card)
    for module in (startup, check):
        monkeypatch.setattr(module, "Link", Link)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"))


def three_stages(pair):
    return LLM(pair[0], draft=pair[1], gpus=3, vram=CAPS[3], **SMALL)


def test_no_link_is_raced_for_and_each_stage_works_on_its_own_card(pair, modelled, monkeypatch):
    monkeypatch.setattr(startup.startup, "backend_for", OneCardsBackend)
    monkeypatch.setattr("shoal.engine.plan._CPU_CHUNK_TOKENS", 128)
    with three_stages(pair) as llm:
        engine, prompt = llm.engine, random_tokens(300)
        expected = generate(engine, prompt, Noting(), max_tokens=3).tokens
        for each in engine.executor.runners:
            each.launcher, each.turns = Replayed(each.round, CPU), Replayed(each.turn, CPU)
            each.pads_turns = True
        assert generate(engine, prompt, Noting(), max_tokens=3, reuse=True).tokens == expected
        with counting(engine) as ahead:
            plain = generate(engine, prompt, NoDrafts(), max_tokens=6)
        assert ahead and plain.tokens[:3] == expected
        engine.offload()
        # The second prompt's chunk pauses in and between the stages, while the first decodes.
        monkeypatch.setattr("shoal.engine.loop.QUICK_TURN_CONTEXT", 0)
        engine._loop._pacer.layers = lambda now, left: 1
        requests = [request_for(p, Noting(), max_tokens=7, reuse=True) for p in (prompt, [7] * 40)]
        first, second = run_together(engine, requests)
        assert first.tokens[:3] == expected and len(second.tokens) == 7


def test_padded_turns_pass_on_the_taps_of_just_the_rows_that_the_drafter_keeps(pair):
    def drafts(llm):
        for each in llm.engine.executor.runners:
            each.pads_turns = True
        proposers = {length: Noting() for length in (250, 135, 220)}  # all are padded to 256 rows
        for length, proposer in proposers.items():
            generate(llm.engine, random_tokens(length), proposer, max_tokens=2)
        return [proposer.drafts for proposer in proposers.values()]

    with three_stages(pair) as split, LLM(pair[0], draft=pair[1], **SMALL) as whole:
        assert 135 < split.engine.runner.tapped_rows < 219
        assert drafts(split) == drafts(whole)


def test_the_check_at_start_up_waits_for_each_pass_and_refuses_a_link_that_loses_one(
    modelled, monkeypatch
):
    cards = [Card(CPU), Card(CPU)]
    check.check_links(cards)
    with monkeypatch.context() as patch:
        patch.setattr(Link, "writing", lambda _: nullcontext())
        with pytest.raises(AssertionError, match="race"):
            check.check_links(cards)
    monkeypatch.setattr(Buffer, "__getitem__", lambda self, part: self.words[part].zero_())
    with pytest.raises(ShoalError, match="from card 1 to card 2 arrived wrong"):
        check.check_links(cards)


def test_each_stage_can_check_its_kernels_alone_and_the_line_can_warm_up(pair):
    with three_stages(pair) as llm:
        engine, prompt = llm.engine, random_tokens(70)
        expected = generate(engine, prompt, max_tokens=3, logprobs=0)
        warmup.capture(engine.executor, silent)
        for each in engine.executor.runners:
            comparison = compare_first_layers(each)
            assert not (comparison.wrong or comparison.model_is_broken)
        assert generate(engine, prompt, max_tokens=3, logprobs=0) == expected
