"""Quantised, selected and paged KV, through the whole engine."""

from dataclasses import replace
from functools import partial

import pytest

from shoal.core import NoDrafts
from shoal.engine import loop
from shoal.speculation.replay import ReplayProposer
from tests.builders.folders import write_drafter, write_laguna, write_llama
from tests.engine.support import VOCAB, Reply, generate, random_tokens, request_for, started
from tests.models.comparison import Comparison, route_freely_only_last
from tests.reuse.fake_runner import fake_engine


def short_chunks(plan):
    return replace(plan, capacity=plan.capacity._replace(chunk_tokens=192))


def logprobs_of(reply):
    return [row.logprob for row in reply.logprobs]


@pytest.mark.parametrize(("bits", "attend"), [(4, 512), (8, "recent:512"), (16, 512)])
def test_neither_drafts_nor_the_pool_change_a_reply_that_outgrows_dense_attention(
    model, drafter, device, bits, attend
):
    gpu, prompt, replies = device == "cuda", random_tokens(440), []
    ask = partial(generate, max_tokens=600 if gpu else 150, temperature=1, seed=3, logprobs=5)
    settings = {"context": 1280, "kv_bits": bits, "attend": attend, "draft": drafter}
    for pool, residency, drafts in [("auto", "draft", 7), (64, "lru", 15), (320, "draft", 40)]:
        with started(model, device, kv_pool=pool, residency=residency, **settings) as engine:
            if not replies:
                replies.append(ask(engine, prompt))
            replies.append(
                ask(engine, prompt, ReplayProposer(prompt + replies[0].tokens, drafts, VOCAB))
            )
            assert all(engine.traffic()) == (pool != "auto")
    for reply in replies[1:]:
        assert reply.tokens == replies[0].tokens and len(set(reply.accepted)) > 4
        assert reply.logprobs == replies[0].logprobs or not gpu
    with started(model, device, context=1280, kv_bits=16, attend="all") as engine:
        exact = logprobs_of(ask(engine, prompt))
    assert logprobs_of(replies[0]) != pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(
    "write",
    [partial(write_laguna, layers=5, edit=route_freely_only_last), partial(write_llama, layers=2)],
    ids=["laguna", "llama"],
)
def test_exact_settings_with_an_eighth_of_the_context_in_the_pool_match_transformers(
    write, device, tmp_path, record_property
):
    folder, settings = write(tmp_path), {"kv_bits": 16, "attend": "all", "kv_pool": 256}
    with started(folder, device, replan=short_chunks, context=2048, **settings) as engine:
        comparison = Comparison(engine, folder, device)
        comparison.check_prefill(record_property, [1700])
        comparison.check_decode(record_property, 1970, count=24)
        assert engine.traffic().misses > 0.7 * engine.traffic().reads > 0


@pytest.mark.parametrize("length", [3009, 2950])
def test_a_fast_prefill_is_exact_within_its_budget_and_reads_everything_at_the_end(
    tmp_path, device, length
):
    folder, tokens, scores = write_llama(tmp_path, layers=1), random_tokens(length), {}
    for mode in ("exact", "fast"):
        settings = {"context": 3072, "attend": 256, "prefill": mode}
        with started(folder, device, replan=short_chunks, **settings) as engine:
            scores[mode] = engine.score(tokens)
            assert ("fast prefill" in engine.summary) == (mode == "fast")
    same = [a == b for a, b in zip(*scores.values(), strict=True)]
    # With one layer, keys do not depend on attention, so only the bounded chunks can differ.
    assert all(same[:384]) and not any(same[384:768:16])
    # At the second length the exact part begins off the chunks' grid, which changes last bits.
    rounding = 0 if length == 3009 else 0.05 if device == "cuda" else 1e-4
    assert scores["fast"][-2048:] == pytest.approx(scores["exact"][-2048:], rel=0, abs=rounding)


def test_a_fast_prefill_cuts_no_chunk_in_which_it_skips_nothing():
    engine = fake_engine(physical_pages=48, host_blocks=0, context=3072)
    engine._loop._kv = engine._loop._kv._replace(fast_prefill=True)
    generate(engine, random_tokens(2300), max_tokens=1)
    size = engine.runner.capacity.chunk_tokens
    assert [start for start, _ in engine.runner.prefilled] == list(range(0, 2299, size))


def test_neither_the_pool_nor_a_drafter_changes_a_fast_prefill(tmp_path, device):
    """It takes three full layers for the prompt's body to reach the reply's hot pages."""
    model = write_llama(tmp_path, layers=3)
    drafter = write_drafter(tmp_path / "drafter", model, layers=1)
    prompt, replies = random_tokens(2700), []
    settings = {"context": 3072, "kv_bits": 4, "attend": 256, "replan": short_chunks}
    others = {"kv_pool": 256, "draft": drafter}
    for mode, more in (("fast", {}), ("fast", others), ("exact", {})):
        with started(model, device, prefill=mode, **settings, **more) as engine:
            reply = generate(engine, prompt, max_tokens=1, logprobs=5)
            replies.append(reply.logprobs)
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("bits", [4, 16])
def test_a_prefix_that_returns_from_the_host_gives_the_bits_it_gave_before(model, device, bits):
    prompts = [random_tokens(900, seed) for seed in range(3)]
    settings = {"context": 1024, "kv_bits": bits, "attend": 512, "kv_pool": 256}
    with started(model, device, **settings) as engine:
        ask = partial(generate, engine, max_tokens=8, logprobs=5, reuse=True)
        ask(prompts[0])
        resident = ask(prompts[0])
        ask(prompts[1]), ask(prompts[2])
        assert all(
            page.physical < 0 for page in engine._scheduler.prefixes.find(prompts[0], False).pages
        )
        assert ask(prompts[0]).logprobs == resident.logprobs


def test_a_prefill_pauses_between_layers_for_running_requests_and_keeps_its_bits(
    tmp_path, device, monkeypatch
):
    monkeypatch.setattr(loop, "SLICE_SECONDS", 0)
    monkeypatch.setattr(loop, "QUICK_TURN_CONTEXT", 0)  # these chunks are short enough for graphs
    folder = write_laguna(tmp_path / "model", layers=9, width=64, expert_width=32, dense_width=32)
    settings = {"context": 1024, "kv_bits": 4, "draft": write_drafter(tmp_path / "d", folder)}
    prompt, asked = random_tokens(700), {"max_tokens": 1, "logprobs": 5}
    with started(folder, device, replan=short_chunks, **settings) as engine:
        alone, stream = generate(engine, prompt, **asked), request_for([1], NoDrafts())
        engine.submit(stream)
        engine.step()
        late, updates = request_for(prompt, **asked), []
        engine.submit(late)
        while not late.stats.rounds:
            updates += engine.step()
    assert stream.stats.rounds == 4 * 3 + 1  # four chunks, in turns of four layers
    [(own, top)] = [row for u in updates if u.request is late for row in u.logprobs]
    exact = {"abs": 0 if device == "cuda" else 1e-5, "rel": 0}  # on a CPU, rows share a matmul
    assert [own, *dict(top).values()] == pytest.approx(
        [alone.logprobs[0].logprob, *dict(alone.logprobs[0].top).values()], **exact
    )


def test_a_long_prompt_and_the_short_ones_that_pass_it_keep_their_bits(tmp_path, device):
    folder = write_laguna(tmp_path / "model", layers=5, width=64, expert_width=32, dense_width=32)
    settings = {"context": 1024, "kv_bits": 4, "draft": write_drafter(tmp_path / "d", folder)}
    prompts = [random_tokens(length, seed=length) for length in (900, 150, 70)]
    asked = {"max_tokens": 3, "logprobs": 0}
    with started(folder, device, replan=short_chunks, **settings) as engine:
        alone = [generate(engine, prompt, **asked) for prompt in prompts]
        requests = [request_for(prompt, **asked) for prompt in prompts]
        together = {request: Reply() for request in requests}
        engine.submit(requests[0])
        engine.step()  # its first chunk
        for request in requests[1:]:
            engine.submit(request)
        begun = []
        while engine.busy:
            for update in engine.step():
                together[update.request].take(update)
                begun += [update.request] if update.tokens else []
    assert list(dict.fromkeys(begun)) == [*requests[1:], requests[0]]
    exact = {"abs": 0 if device == "cuda" else 1e-5, "rel": 0}
    for ours, theirs in zip(together.values(), alone, strict=True):
        assert ours.tokens == theirs.tokens
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), **exact)


def test_a_quick_chunk_does_not_set_the_size_of_another_chunks_first_slice():
    pacer, sizes = loop.Pacer(), []
    for work, now in (("short", 0), ("short", 0.01), ("long", 0.02)):
        pacer.pace(work)
        sizes.append(pacer.layers(now, 36))
    assert sizes == [4, 36, 4]


def test_turns_are_sized_to_take_a_tenth_of_a_second():
    pacer = loop.Pacer()
    turns = [(0, 40), (0.024, 36), (0.12, 20), (0.21, 4), (0.234, 40), (2, 24)]
    assert [pacer.layers(*turn) for turn in turns] == [4, 16, 16, 4, 16, 4]
