"""A bad request is refused, and one that goes wrong later takes no other with it."""

import numpy as np
import pytest
import torch

from shoal.errors import PromptTooLongError, ShoalError
from tests.engine.scripts import Drafts, SumInThrees
from tests.engine.support import VOCAB, generate, random_tokens, request_for, run_together

PROMPT = random_tokens(10)


def broken(*_):
    raise ValueError("broken")


def constraint_with(**methods):
    constraint = SumInThrees()
    vars(constraint).update(methods)
    return constraint


def assert_fails_alone(engine, faulty, message):
    expected = generate(engine, PROMPT, None, SumInThrees(), max_tokens=8)
    sound = request_for(PROMPT, None, SumInThrees(), max_tokens=8)
    failed, reply = run_together(engine, [faulty, sound])
    assert failed.finish_reason == "error" and message in str(failed.error)
    assert reply == expected
    assert engine.pages_in_use == 0


@pytest.mark.parametrize(
    ("proposer", "constraint", "message"),
    [
        (Drafts(broken), None, "broken"),
        (Drafts(lambda _: [5, VOCAB + 10**6]), None, "token id 1000512"),
        (Drafts(lambda _: [-1]), None, "token id -1"),
        (Drafts(lambda _: [0.5]), None, "token id 0.5"),
        (None, constraint_with(fill_masks=broken), "broken"),
        (None, constraint_with(advance=broken), "broken"),
        (None, constraint_with(fill_masks=lambda *_: None), "allowed None"),
        (None, constraint_with(fill_masks=lambda *_: -1), "allowed -1"),
    ],
)
def test_a_faulty_proposer_or_constraint_ends_only_its_request(
    cpu_engine, proposer, constraint, message
):
    assert_fails_alone(cpu_engine, request_for(PROMPT, proposer, constraint, max_tokens=8), message)


def allocate_too_much(device):
    torch.empty(2**60, dtype=torch.uint8, device=device)


def test_a_failed_allocation_in_prefill_ends_only_its_request(engine, device, monkeypatch):
    last = engine.runner.target.stack.layers[-1]

    def mlp(b, batch, real=last.mlp):
        return allocate_too_much(device) if batch.rows > 128 else real(b, batch)

    monkeypatch.setattr(last, "mlp", mlp)
    monkeypatch.setattr(engine.runner, "turns", None)  # a graph that is replayed allocates nothing
    assert_fails_alone(engine, request_for(random_tokens(150), max_tokens=8), "smaller --kv-pool")
    with pytest.raises(ShoalError, match="Memory ran out"):
        engine.score(random_tokens(150))


def test_a_failed_allocation_in_a_round_leaves_the_engine_serving(cpu_engine, monkeypatch):
    expected = generate(cpu_engine, PROMPT, max_tokens=4)
    with monkeypatch.context() as patch, pytest.raises(ShoalError, match="Memory ran out"):
        patch.setattr(cpu_engine.runner.target, "logits", lambda _: allocate_too_much("cpu"))
        generate(cpu_engine, PROMPT, max_tokens=4)
    assert generate(cpu_engine, PROMPT, max_tokens=4) == expected


def test_another_fault_in_prefill_is_not_blamed_on_memory(cpu_engine, monkeypatch):
    monkeypatch.setattr(cpu_engine.runner, "prefill", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        cpu_engine.score(PROMPT)


def test_a_prompt_that_leaves_no_room_is_refused_with_the_remedy(cpu_engine):
    with pytest.raises(PromptTooLongError, match=r"1,024 tokens.*Shorten it, or raise --context"):
        cpu_engine.submit(request_for([5] * 1024))
    with pytest.raises(PromptTooLongError, match="1,025 tokens"):
        cpu_engine.score([5] * 1025)
    assert len(cpu_engine.score([5] * 1024)) == 1023


@pytest.mark.parametrize(
    "token", [-1, VOCAB, 2**31, 2**32 + 5, 2**70, 1.0, "a", None, [3]], ids=repr
)
def test_a_bad_token_id_is_named_beside_the_valid_range(cpu_engine, token):
    for use in (cpu_engine.score, lambda tokens: cpu_engine.submit(request_for(tokens))):
        with pytest.raises(ShoalError) as caught:
            use([5, token, 6])
        assert f"id {token!r}. This model's are 0 to 511" in str(caught.value)
    assert not cpu_engine.busy


def test_an_empty_prompt_and_a_bias_outside_the_vocabulary_are_refused(cpu_engine):
    with pytest.raises(ShoalError, match="at least one token"):
        cpu_engine.submit(request_for([]))
    with pytest.raises(ShoalError, match="logit_bias has the token id 512"):
        cpu_engine.submit(request_for(PROMPT, logit_bias={VOCAB: 1}))


def test_numpy_token_ids_are_as_good_as_integers(cpu_engine):
    expected = generate(cpu_engine, PROMPT, max_tokens=3)
    assert generate(cpu_engine, np.array(PROMPT), max_tokens=3) == expected
    assert cpu_engine.score(np.array(PROMPT)) == cpu_engine.score(PROMPT)
