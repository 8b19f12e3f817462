"""Sampled tokens follow the target's distribution, as transformers gives it."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from tests.builders.reference import reference_model
from tests.engine.scripts import Drafts
from tests.engine.support import generate, request_for, run_together

PROMPT, FAVOURED, TEMPERATURE, SAMPLES = [40], (100, 200, 300), 3.0, 600


@pytest.fixture(scope="module")
def next_logits(model):
    reference = reference_model(model).requires_grad_(False)
    return lambda tokens: reference(torch.tensor([tokens])).logits[0, -1].double()


def assert_follows(draws, chances, record_property):
    """Outcomes expected fewer than five times share a cell."""
    counts = Counter(draws)
    assert set(counts) <= set(chances)
    seen, due = np.array([(counts[k], p * len(draws)) for k, p in chances.items()]).T
    rare = due <= max(5, due.min())
    cells = [[*x[~rare], x[rare].sum()] for x in (seen, due)]
    p_value = chisquare(*cells).pvalue
    record_property("chi-square", f"p = {p_value:.3g} over {len(cells[0])} cells")
    assert len(cells[0]) >= 10 and p_value > 1e-3


def test_a_token_follows_the_whole_distribution(engine, next_logits, record_property):
    requests = [
        request_for(PROMPT, temperature=1.5, seed=seed, max_tokens=1) for seed in range(2 * SAMPLES)
    ]
    draws = [reply.tokens[0] for reply in run_together(engine, requests)]
    chances = (next_logits(PROMPT) / 1.5).softmax(0).tolist()
    assert_follows(draws, dict(enumerate(chances)), record_property)


@pytest.mark.parametrize("choose", [max, min], ids=["good", "bad"])
def test_replies_follow_the_target_whatever_is_drafted(
    engine, next_logits, record_property, choose
):
    """A bias confines replies to three tokens, so that each of the 27 replies can be counted."""
    after = {}
    for start in (start for length in range(3) for start in product(FAVOURED, repeat=length)):
        logits = next_logits([*PROMPT, *start])[list(FAVOURED)] / TEMPERATURE
        after[start] = dict(zip(FAVOURED, logits.softmax(0).tolist(), strict=True))
    chances = {
        reply: np.prod([after[reply[:i]][reply[i]] for i in range(3)])
        for reply in product(FAVOURED, repeat=3)
    }
    proposer = Drafts(lambda tokens: [choose(FAVOURED, key=after[tuple(tokens[1:])].get)])
    params = {"temperature": TEMPERATURE, "logit_bias": dict.fromkeys(FAVOURED, 100.0)}
    requests = [
        request_for(PROMPT, proposer, seed=seed, max_tokens=3, **params) for seed in range(SAMPLES)
    ]
    draws = [tuple(reply.tokens) for reply in run_together(engine, requests)]
    assert_follows(draws, chances, record_property)
    share = np.mean([request.stats.accepted for request in requests])
    assert share > 1 / 3 if choose is max else 0 < share < 1 / 3


def test_a_seed_repeats_its_reply_and_no_seed_does_not(engine):
    def reply(seed):
        return generate(engine, PROMPT, temperature=2, seed=seed, max_tokens=8).tokens

    assert reply(5) == reply(5)
    seeds = (5, 6, 5 + 2**32, -5, 2**64 - 1, None, None)
    assert len({tuple(reply(seed)) for seed in seeds}) == len(seeds)
