"""Stages of unequal size against one card, through the whole engine.

On a GPU the stages share it, each with a CUDA stream of its own, unless there is a card for each.
"""

import math
from contextlib import contextmanager
from unittest import mock

import pytest

from shoal import LLM
from shoal.core import NoDrafts
from shoal.distributed.layers.executor import PipelineExecutor
from shoal.engine import warmup
from shoal.engine.executor import Executor
from shoal.errors import BrokenModelError
from shoal.speculation.replay import ReplayProposer
from shoal.synthetic.laguna import write_xs
from tests.builders.folders import write_drafter, write_laguna, write_llama
from tests.conftest import needs_gpu
from tests.distributed.test_same_answer import PAGING, Noting, conversation
from tests.engine.support import VOCAB, drain, generate, random_tokens, request_for, run_together
from tests.engine.test_ahead import counting, in_turn
from tests.engine.test_broken_model import with_weight

POISON = VOCAB - 1
CAPS = {2: "7GiB,3GiB", 3: "4GiB,2GiB,4GiB"}


def write_pair(folder, **options):
    """Layers 0 and 4 have full attention, so the middle of three stages has no pages."""
    model = write_laguna(folder / "model", layers=5, window=64, **options)
    return model, write_drafter(folder / "drafter", model, layers=1, taps=(0, 2, 4))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"))


@contextmanager
def split_into(stages, pair, device, **settings):
    split = {"gpus": stages, "split": "layers", "vram": CAPS[stages]} if stages > 1 else {}
    with LLM(pair[0], draft=pair[1], device=device, **split | settings) as llm:
        yield llm.engine


@pytest.fixture(scope="module")
def alone(pair, device):
    with split_into(1, pair, device, **PAGING) as engine:
        return conversation(engine)


@pytest.mark.parametrize(("stages", "experts"), [(2, "auto"), (3, "0")])
def test_stages_give_one_cards_bits_with_drafts_paging_batches_and_a_cache_hit(
    pair, device, alone, stages, experts
):
    with split_into(stages, pair, device, expert_cache=experts, **PAGING) as engine:
        depths = [len(stage.target.spec.layers) for stage in engine.executor.runners]
        assert len(depths) == stages and sum(depths) == 5 and len(set(depths)) > 1
        assert conversation(engine) == alone
        generate(engine, [1, 2, 3], max_tokens=2)
        fetched = [stage.expert_traffic.fetched_bytes for stage in engine.executor.runners]
        assert [nbytes > 0 for nbytes in fetched] == [experts == "0"] * stages


@pytest.mark.parametrize(("stages", "experts"), [(2, "auto"), (3, "0")])
def test_rounds_that_go_down_the_line_ahead_give_the_same_replies_and_traffic(
    pair, device, stages, experts
):
    def replies(engine):
        requests = [
            request_for(random_tokens(n), max_tokens=n // 3, temperature=1, seed=n, logprobs=2)
            for n in (60, 75)
        ]
        found = run_together(engine, requests)
        return found, sum(request.stats.expert_fetched_bytes for request in requests)

    with split_into(stages, pair, device, expert_cache=experts, draft_tokens=3, **PAGING) as engine:
        with counting(engine) as ahead:
            found, fetched = replies(engine)
        with in_turn(engine):
            assert replies(engine) == (found, fetched)
    assert {shape.sequences for shape in ahead} >= {2} and bool(fetched) == (experts == "0")


def test_a_head_that_is_tied_to_the_embedding_goes_to_the_last_stage_too(tmp_path):
    pair, replies = (write_llama(tmp_path, layers=2, tied=True), "none"), []
    for stages in (1, 2):
        with split_into(stages, pair, "cpu", context=64) as engine:
            replies.append(generate(engine, [5, 6, 7], max_tokens=4, logprobs=2))
    assert replies[0] == replies[1]


def long_settings(device, monkeypatch):
    """Settings under which a prompt of five chunks is quick, and the chunk's length."""
    chunk = 128 if device == "cpu" else 1024
    monkeypatch.setattr("shoal.engine.plan._CPU_CHUNK_TOKENS", chunk)
    monkeypatch.setattr("shoal.engine.plan.GPU_CHUNK_TOKENS", chunk)
    return {"context": 6 * chunk, "kv_bits": 4, "cache_ram": "256MiB"}, chunk


def test_chunks_follow_each_other_down_the_line_and_a_restart_resumes_from_disk(
    pair, device, monkeypatch, tmp_path
):
    settings, chunk = long_settings(device, monkeypatch)
    prompt = random_tokens(4 * chunk + 80)
    edited = [*prompt[: 2 * chunk + 9], 3, 4]

    def reply(engine, prompt):
        request = request_for(prompt, Noting(), reuse=True, max_tokens=4, logprobs=2)
        engine.submit(request)
        return drain(engine, [request]), request.proposer.drafts, request.stats.cached_tokens

    with split_into(1, pair, device, **settings) as engine:
        expected = [reply(engine, text) for text in (prompt, edited, prompt)]
    assert [cached for *_, cached in expected] == [0, 2 * chunk, 4 * chunk + 64]

    with split_into(3, pair, device, cache_dir=tmp_path, **settings) as engine:
        request = request_for(prompt, max_tokens=1)
        engine.submit(request)
        assert [engine.step() for _ in range(3)] == [[]] * 3  # launched, and none waited for
        assert [update.phase for update in engine.step()] == ["prefill"]
        assert request.stats.prefilled_tokens == chunk
        engine.cancel(request)
        assert not engine.busy and engine.pages_in_use == 0
        assert [reply(engine, text) for text in (prompt, edited)] == expected[:2]

        long, short = (request_for(text, max_tokens=4, logprobs=2) for text in (prompt, [5, 6, 7]))
        engine.submit(long)
        assert engine.step() == engine.step() == []
        engine.submit(short)  # it passes the long prompt, whose chunks in flight must end first
        overtaken, _ = drain(engine, [long, short])
        assert overtaken.tokens == expected[0][0][0].tokens
        assert short.stats.queued_s + short.stats.first_token_s < long.stats.first_token_s
    with split_into(3, pair, device, cache_dir=tmp_path, **settings) as engine:
        assert reply(engine, prompt) == expected[2]
    with split_into(2, pair, device, cache_dir=tmp_path, **settings) as engine:
        assert reply(engine, prompt[:70])[2] == 0  # pages cut elsewhere are laid out otherwise


def test_a_nan_in_a_chunk_that_was_left_running_fails_its_request_and_is_not_cached(
    device, monkeypatch, tmp_path
):
    settings, chunk = long_settings(device, monkeypatch)
    pair = write_pair(tmp_path, edit=with_weight("model.embed_tokens", math.nan, (POISON, 0)))
    sound = random_tokens(4 * chunk + 20, vocab=POISON)
    spoilt = [*sound[: 3 * chunk + 5], POISON, *sound[3 * chunk + 6 :]]
    avoiding = {"logit_bias": {POISON: -math.inf}, "max_tokens": 3, "logprobs": 0}
    with split_into(3, pair, device, **settings) as engine:
        expected = generate(engine, sound[:100], **avoiding)
        for cached in (0, 2 * chunk):  # the prefix before the NaN is kept, and the one after is not
            request = request_for(spoilt, reuse=True, **avoiding)
            engine.submit(request)
            [failed] = drain(engine, [request])
            assert isinstance(failed.error, BrokenModelError) and not failed.tokens
            assert (request.stats.cached_tokens, engine.pages_in_use) == (cached, 0)
        assert generate(engine, sound[:100], **avoiding) == expected


def test_every_method_of_the_executor_reaches_the_stages():
    methods = {name for name in vars(Executor) if name[0] != "_"}
    assert methods - {"chunks_ahead", "queues_rounds"} <= vars(PipelineExecutor).keys()


def plain_and_drafted(engine):
    prompt = random_tokens(5000, vocab=engine.vocab)
    params = {"temperature": 1, "top_k": 20, "seed": 0, "max_tokens": 200, "logprobs": 0}
    plain = generate(engine, prompt, NoDrafts(), **params)
    replay = ReplayProposer(prompt + plain.tokens, 7, engine.vocab)
    return [
        (run.tokens, run.logprobs) for run in (plain, generate(engine, prompt, replay, **params))
    ]


@needs_gpu
def test_stages_of_lagunas_width_give_one_cards_bits(tmp_path):
    pair, settings = write_xs(tmp_path, experts=32), {"context": "8k", "kv_bits": 8}
    with split_into(1, pair, "cuda", vram="10GiB", **settings) as engine:
        expected = plain_and_drafted(engine)
    for stages, caps in ((2, "7GiB,4GiB"), (3, "4GiB,3GiB,4GiB")):
        with split_into(stages, pair, "cuda", vram=caps, **settings) as engine:
            assert plain_and_drafted(engine) == expected


def test_a_stage_warms_up_only_with_passes_that_the_one_before_has_rehearsed(pair):
    with split_into(2, pair, "cpu", context=512) as engine:
        first, last = engine.executor.runners
        for stage in (first, last):
            warmup.launches(stage)
        with mock.patch.object(last, "logprobs", wraps=last.logprobs) as scored:
            warmup.scoring_launches(last)
    assert scored.called
