"""Several ranks against one, through the whole engine."""

import pytest
import torch

from shoal import LLM
from shoal.core import NoDrafts
from shoal.distributed.executor import BroadcastExecutor
from shoal.engine.executor import Executor
from shoal.speculation.replay import ReplayProposer
from tests.conftest import needs_gpu
from tests.engine.support import VOCAB, generate, random_tokens, request_for, run_together
from tests.models.comparison import BOUNDS

PAGING = {"context": 640, "kv_pool": 128, "attend": 256, "kv_bits": 16, "cache_ram": "64MiB"}
SAMPLED = {"temperature": 1, "seed": 3, "min_p": 0.01, "logit_bias": {7: 2.0}, "logprobs": 0}


class OnlyOdd:
    def fill_masks(self, drafts, masks):
        masks.view("uint32")[:] &= 0xAAAAAAAA
        return next((i for i, token in enumerate(drafts) if token % 2 == 0), len(drafts))

    def advance(self, tokens):
        pass


class Noting:
    """Verifies and records what the real drafter proposes."""

    uses_drafter, wanted = True, 7

    def __init__(self):
        self.drafts = []

    def propose(self, tokens, block, verified, accepted):
        self.drafts.append(list(block.tokens[: self.wanted]))
        return self.drafts[-1]


def logprobs_of(reply):
    return [row.logprob for row in reply.logprobs]


def conversation(engine):
    """A plain reply, the same with drafts beside a constrained one, then a cached second turn."""
    prompt, sampled = random_tokens(330), SAMPLED | {"max_tokens": 60}
    plain = generate(engine, prompt, NoDrafts(), **sampled)
    replay = ReplayProposer(prompt + plain.tokens, 7, VOCAB)
    first = request_for(prompt, replay, reuse=True, **sampled)
    beside = request_for(random_tokens(150, 1), Noting(), OnlyOdd(), max_tokens=12, logprobs=0)
    drafted, odd = run_together(engine, [first, beside])
    engine.offload()
    scores = engine.score(random_tokens(400, 2))  # overwrites the pages and rings
    turn = request_for(
        prompt + plain.tokens + [5, 6], Noting(), reuse=True, max_tokens=8, **SAMPLED
    )
    [second] = run_together(engine, [turn])

    assert drafted.tokens == plain.tokens and len(set(drafted.accepted)) > 3
    assert turn.stats.cached_tokens == turn.stats.host_tokens == 384
    assert all(engine.traffic())
    replies = [plain, drafted, odd, second]
    tokens = [reply.tokens for reply in replies] + beside.proposer.drafts + turn.proposer.drafts
    return tokens, scores + [p for reply in replies for p in logprobs_of(reply)]


@pytest.fixture(scope="module")
def alone(model, drafter):
    with LLM(model, draft=drafter, device="cpu", **PAGING) as llm:
        return conversation(llm.engine)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_one_ranks_tokens_with_drafts_paging_batches_and_a_cache_hit(
    model, drafter, alone, ranks
):
    with LLM(model, draft=drafter, device="cpu", gpus=ranks, **PAGING) as llm:
        assert llm.engine.runner.target.spec.kv_heads == 4 // ranks
        tokens, logprobs = conversation(llm.engine)
    assert tokens == alone[0]
    assert logprobs == pytest.approx(alone[1], abs=1e-3)


def test_every_method_of_the_executor_is_broadcast():
    methods = {name for name, value in vars(Executor).items() if callable(value)}
    assert {name for name in methods if name[0] != "_"} <= vars(BroadcastExecutor).keys()


@needs_gpu
@pytest.mark.parametrize(("exchange", "cards"), [("gloo", 1), ("auto", 2), ("nccl", 2)])
def test_two_ranks_match_one_ranks_log_probabilities_with_the_real_kernels(
    model, drafter, exchange, cards, record_property
):
    if torch.cuda.device_count() < cards:
        pytest.skip("NCCL needs a card for each rank")
    settings = PAGING | {"draft": drafter, "device": "cuda", "attend": "all"}
    prompt, params = random_tokens(330), SAMPLED | {"max_tokens": 100}
    with LLM(model, gpus=2, exchange=exchange, vram="4GiB", **settings) as llm:
        plain = generate(llm.engine, prompt, NoDrafts(), **params)
        text = prompt + plain.tokens
        drafted = generate(llm.engine, prompt, ReplayProposer(text, 15, VOCAB), **params)
        scores = llm.score(text)
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    with LLM(model, **settings) as llm:
        expected = torch.tensor(llm.score(text))
    for name, found in (("prefill", scores), ("decode", logprobs_of(plain))):
        errors = (torch.tensor(found) - expected[-len(found) :]).abs()
        record_property(name, (errors.median().item(), errors.max().item()))
        # A near-tie in the router may send a rare row to another expert.
        assert errors.median() <= BOUNDS["cuda"].median
        assert errors.quantile(0.95) <= BOUNDS["cuda"].worst
