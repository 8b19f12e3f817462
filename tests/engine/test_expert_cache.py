"""An expert cache of any size gives the same bits as holding every expert."""

from dataclasses import replace

import pytest

from shoal import LLM, SamplingParams
from shoal.models.expert_cache import ExpertCacheConfig
from shoal.quant.encoding import Encoding
from shoal.speculation.replay import ReplayProposer
from tests.builders.folders import write_drafter, write_laguna
from tests.builders.ggufs import write_gguf
from tests.engine.support import VOCAB, generate, random_tokens, request_for, run_together, started

EXPERTS = 32
# On a CPU the first prompt's chunk streams its experts, and the second fetches those it routes to.
PROMPTS = [random_tokens(length, seed=length) for length in (400, 140, 20)]
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 12, "logprobs": 2}
SETTINGS = {"context": 640, "kv_bits": 4, "attend": 256, "kv_pool": 256, "cache_ram": "64MiB"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    def mix(name):  # the two expert layers have experts of different sizes
        return Encoding.Q6_K if name.endswith("1.ffn_down_exps") else Encoding.Q4_K

    folder = write_laguna(tmp_path_factory.mktemp("sparse"), layers=3, experts=EXPERTS)
    drafter = write_drafter(folder / "drafter", folder, layers=1)
    return write_gguf(folder / "model.gguf", folder, encoding=mix), drafter


def replies(engine, between=lambda: None):
    """Alone, with drafts, from the prefix cache, and all at once."""
    step, engine.step = engine.step, lambda: (between(), step())[1]
    alone = [generate(engine, prompt, reuse=True, **SAMPLED) for prompt in PROMPTS]
    replay = ReplayProposer(PROMPTS[0] + alone[0].tokens, 5, VOCAB)
    drafted = generate(engine, PROMPTS[0], replay, reuse=True, **SAMPLED)
    requests = [request_for(prompt, reuse=True, **SAMPLED) for prompt in PROMPTS]
    together = run_together(engine, requests)
    return [(reply.tokens, reply.logprobs) for reply in (*alone, drafted, *together)]


@pytest.fixture(scope="module")
def expected(files, device):
    with started(files[0], device, draft=files[1], draft_tokens=0, **SETTINGS) as engine:
        assert engine.runner.expert_cache is None
        return replies(engine)


@pytest.mark.parametrize(("slots", "exclusive"), [(0, False), (3, True), (12, False), (31, True)])
def test_no_size_changes_a_bit_even_if_what_was_evicted_is_poisoned(
    files, device, expected, slots, exclusive
):
    def sized(plan):
        return replace(plan, experts=ExpertCacheConfig(slots, exclusive), parts=plan.parts | room)

    room = {"expert cache": 2**25}
    options = {"draft": files[1], "draft_tokens": 0, "expert_cache": 0, "replan": sized}
    with started(files[0], device, **options, **SETTINGS) as engine:
        cache = engine.runner.expert_cache
        # These bytes are NaN as a scale. A slot is never free: eviction is the newcomer's copy.
        assert replies(engine, between=lambda: cache.staging.fill_(255)) == expected
        assert cache.traffic().fetched_bytes and bool(cache.traffic().hits) == bool(slots)
        # With only one expert absent, prefetching may bring it in time at every use.
        assert cache.traffic().misses or (slots == 31 and device == "cuda")


def test_requests_stats_add_up_to_the_caches_counts_and_warm_experts_hit(files, device):
    with started(files[0], device, expert_cache="2MiB") as engine:
        assert 0.2 < engine.plan.resident_share < 0.4 and "% of the experts" in engine.summary
        assert engine.memory()["expert cache"] <= 2 * 2**20
        requests = [request_for(prompt, max_tokens=5) for prompt in PROMPTS]
        run_together(engine, requests)
        names = "expert_hits", "expert_misses", "expert_fetched_bytes"
        totals = tuple(sum(getattr(each.stats, name) for each in requests) for name in names)
        assert totals == engine.runner.expert_cache.traffic()

        repeating = request_for([7] * 4, max_tokens=100, logit_bias={7: 100})
        run_together(engine, [repeating])
        assert repeating.stats.expert_misses < 0.25 * repeating.stats.expert_hits


def test_a_size_that_holds_every_expert_makes_no_cache(files, device):
    with started(files[0], device, expert_cache="1GiB") as engine:
        assert engine.runner.expert_cache is None


def test_each_of_two_ranks_caches_its_share(tmp_path):
    model, params = write_laguna(tmp_path, layers=2), SamplingParams(**SAMPLED)
    settings = {"device": "cpu", "gpus": 2, "context": 256, "draft": "none"}
    with LLM(model, **settings) as whole:
        expected = whole.generate(PROMPTS[1], params).logprobs
    with LLM(model, expert_cache="0.5MiB", **settings) as cached:
        out = cached.generate(PROMPTS[1], params)
        assert out.logprobs == expected
        assert out.stats.expert_hits and out.stats.expert_misses
