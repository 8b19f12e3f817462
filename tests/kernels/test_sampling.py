import math
import random
from bisect import bisect

import pytest
import torch

from shoal.config import SamplingParams
from shoal.engine import rounds
from shoal.engine.ahead import NextSpan, NextSpansBuffers
from shoal.engine.rounds import RoundShape, Span
from shoal.engine.sampler import Sampler
from shoal.kernels.sampling.state import SampledTokens
from shoal.speculation.acceptance import AcceptanceEstimator
from shoal.speculation.blocks import DraftRule
from shoal.speculation.costs import best_length
from tests.kernels.support import DEVICE, GPU, batch_of, cuda, randn, reference

VOCAB, ROWS = (100_352, 60) if GPU else (5000, 4)
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 1.1}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0, **PENALTIES, "logit_bias": {7: 9.0, 3: -torch.inf}},
        {"temperature": 1.3, "seed": 2**63 + 5},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_k": 3},
        {"temperature": 5, "top_k": 1500},
        {"temperature": 1, "top_p": 0.3},
        {"temperature": 1, "top_p": 0},
        {"temperature": 2, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.5, "min_p": 0.01, **PENALTIES},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_sampling_chooses_the_reference_tokens(settings, masked):
    logits, sampler = 2 * randn(ROWS + 1, VOCAB), Sampler(2, VOCAB, DEVICE)
    logits[:, :8] += 7  # so that the tokens being penalised are in the running
    sampler.assign(1, SamplingParams(**{"seed": 1} | settings).resolved({}), [0, 1], masked)
    sampler.state.counts[1, 2] = 4
    sampler.state.masks.copy_(torch.randint(-(2**31), 2**31, sampler.state.masks.shape))
    batch = batch_of((0, 3, 1), (1, 70_000, [4 + i % 3 for i in range(ROWS)]))
    actual, expected = (ops.sample(logits, batch, sampler.state) for ops in (cuda, reference))
    assert torch.equal(actual.tokens, expected.tokens)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_ties_and_broken_logits_still_give_a_token(temperature):
    logits, sampler = 0 * randn(3, VOCAB), Sampler(1, VOCAB, DEVICE)
    logits[0], logits[1, 9], logits[1, 200], logits[2, [300, 4000]] = torch.nan, torch.nan, 90, 90
    params = SamplingParams(temperature=temperature, top_k=2, top_p=0.9, seed=0).resolved({})
    sampler.assign(0, params, [0], False)
    for ops in (cuda, reference):
        tokens = ops.sample(logits, batch_of((0, 0, 3)), sampler.state).tokens.tolist()
        assert tokens in ([0, 200, 300], [0, 200, 4000 if temperature else 300])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, under Triton's interpreter
def test_a_row_that_cannot_be_sampled_says_why_and_spares_the_others(temperature):
    logits, sampler = randn(6, VOCAB), Sampler(1, VOCAB, DEVICE)
    params = SamplingParams(temperature=temperature, top_k=2, top_p=0.9, seed=0).resolved({})
    sampler.assign(0, params, [0], True)
    sampler.state.masks.fill_(-1)
    sampler.state.masks[3:5] = 0
    broken = logits.clone()
    broken[0, 9], broken[1, -1], broken[2, 700] = torch.nan, torch.inf, -torch.inf
    broken[3, 0] = torch.nan  # which is the graver fault of the two in that row
    for ops in (cuda, reference):
        sound, found = (ops.sample(x, batch_of((0, 0, 6)), sampler.state) for x in (logits, broken))
        assert found.logprobs[:4].isnan().all() and found.logprobs[4] == -torch.inf
        assert ((found.tokens >= 0) & (found.tokens < VOCAB)).all()
        assert (found.tokens[5], found.logprobs[5]) == (sound.tokens[5], sound.logprobs[5])


@pytest.mark.parametrize("ops", [cuda, reference], ids=["cuda", "reference"])
def test_the_agreeing_prefix_is_accepted_and_the_next_block_starts_after_it(ops):
    batch = batch_of((2, 10, [1, 5, 5, 7, 8]), (0, 0, [3]), (1, 7, [2, 4]), dead=1, empty_spans=1)
    sampled = torch.tensor([5, 5, 6, 8, 9, 1, 4, 2, 0], dtype=torch.int32, device=DEVICE)
    counts = torch.zeros(3, 10, dtype=torch.int32, device=DEVICE)
    accepted = ops.accept(batch, sampled, counts)
    assert accepted.tolist() == [2, 0, 1, 0]
    assert batch.positions.tolist() == [10, 11, 12, -1, -1, 0, 7, 8, -1]
    seen = {(slot, token): counts[slot, token].item() for slot, token in counts.nonzero().tolist()}
    assert seen == {(2, 5): 4, (2, 6): 2, (0, 1): 2, (1, 4): 2, (1, 2): 2}

    blocks = ops.open_blocks(batch, sampled, accepted, 3, 12)
    assert blocks.tokens[:9].tolist() == [6, 12, 12, 1, 12, 12, 2, 12, 12]
    assert blocks.positions.tolist() == [13, 14, 15, 1, 2, 3, 9, 10, 11, -1, -1, -1]
    assert blocks.slots[:9].tolist() == [2, 2, 2, 0, 0, 0, 1, 1, 1]
    assert blocks.depths.tolist() == [0, 1, 2] * 4
    assert blocks.spans[:3].tolist() == [[0, 3, 13, 2], [3, 3, 1, 0], [6, 3, 9, 1]]
    assert blocks.spans[3, 1] == 0


def hosts_drafts(block, rule, estimator):
    if not rule.chances:
        return block.tokens[: rule.most]
    buckets = [bisect(rule.edges, p) + 8 * (i > 0) for i, p in enumerate(block.logprobs)]
    return block.tokens[: best_length(estimator.survival(buckets[: rule.most]), rule.seconds)[0]]


@pytest.mark.parametrize("ops", [cuda, reference], ids=["cuda", "reference"])
def test_the_device_describes_the_next_round_as_the_host_would_have(ops):
    def on_device(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    def sampled(count, broken):
        logprobs = [
            rng.choice([math.nan, -math.inf]) if rng.random() < broken else -rng.expovariate(2)
            for _ in range(count)
        ]
        ids = on_device(rng.choices(range(VOCAB), k=count))
        return SampledTokens(ids, torch.tensor(logprobs, device=DEVICE))

    rng, buffers, seen = random.Random(0), NextSpansBuffers(8, DEVICE), set()
    for _ in range(400 if GPU else 40):
        slots, block = rng.sample(range(8), rng.randint(1, 5)), rng.choice([0, 4, 16])
        spans = [Span(slot, rng.randrange(9999), [0] * rng.randint(1, 6)) for slot in slots]
        last, lengths = RoundShape(32, 8, True, block), [len(span.tokens) for span in spans]
        accepted = on_device([rng.randrange(n) for n in lengths] + [0] * (8 - len(spans)))
        guesses = sampled(8 * block, 0.05) if block else None
        packed = rounds.pack(accepted, sampled(32, 0.04), guesses, None)
        outcomes = rounds.unpack(packed.cpu().numpy(), last, lengths)

        estimator = AcceptanceEstimator([rng.random() ** 0.3 for _ in range(16)])
        seconds = [1 + n * rng.choice([0, 0.1]) for n in range(16)]
        most = max(block - 1, 0)
        adaptive = DraftRule(most, chances=estimator.chances(), seconds=seconds)
        rules = [DraftRule(), DraftRule(min(most, 5)), adaptive, adaptive]
        sources = sorted(rng.sample(range(len(spans)), rng.randint(1, len(spans))))
        following = [NextSpan(source, rng.choice(rules)) for source in sources]
        shape = RoundShape(len(sources) + rng.choice([0, 3, 40]), len(sources) + rng.randrange(3))

        expected, spare = [], shape.rows - sum(outcomes[source].finite for source in sources)
        for source, rule in following:
            (slot, start, _), outcome = spans[source], outcomes[source]
            drafts = hosts_drafts(outcome.block, rule, estimator)
            seen.add("broken" if not outcome.finite else "cut" if drafts[spare:] else len(drafts))
            if outcome.finite:
                tokens = [outcome.tokens[-1], *drafts[:spare]]
                spare -= len(tokens) - 1
                expected.append(Span(slot, start + len(outcome.tokens), tokens))
            else:
                expected.append(Span(0, 0, []))

        words = on_device(rounds.describe(spans, last.rows, last.sequences) + [7] * 128)
        wanted, found_lengths = buffers.write(following)
        batch = shape.batch(words[: shape.words])  # over the last round's, as in a graph's inputs
        ops.next_round(rounds.finished(last, words, packed), wanted, batch)
        hosts = shape.batch(on_device(rounds.describe(expected, shape.rows, shape.sequences)))
        hosts.spans[hosts.spans[:, 1] == 0] = 0
        for part in ("tokens", "positions", "slots", "depths", "spans"):
            assert getattr(batch, part).tolist() == getattr(hosts, part).tolist(), part
        assert found_lengths() == [len(span.tokens) for span in expected]
    assert {"broken", "cut", 0, 2, 5, 8} <= seen
