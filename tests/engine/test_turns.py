"""Short prefill chunks are padded to a few sizes, and on a GPU they replay CUDA graphs."""

from unittest import mock

import numpy as np
import pytest
import torch

from shoal.core import NoDrafts
from shoal.engine import loop
from shoal.engine import runner as runner_module
from shoal.engine.graphs import Direct
from shoal.engine.rounds import Span, describe
from shoal.engine.warmup import launches, scoring_launches
from shoal.kv.config import CacheConfig, KVConfig
from tests.builders.folders import write_drafter, write_laguna
from tests.engine.support import generate, random_tokens, request_for, started

TEXT = random_tokens(1500)
TURNS = (3, 70, 64, 129, 520, 17, 200, 31, 380)  # new tokens, each on the conversation so far


def converse(model, drafter, device, change, **settings):
    """Each turn's first log-probabilities, and how many chunks came from graphs."""
    with started(model, device, draft=drafter, context=1536, **settings) as engine:
        runner, found = engine.runner, []
        change(runner)
        start = runner.turns.start if runner.turns else None
        with mock.patch.object(
            runner.turns or runner, "start", wraps=start, create=True
        ) as replays:
            for end in np.cumsum(TURNS):
                reply = generate(engine, TEXT[:end], max_tokens=2, logprobs=5, reuse=True)
                found.append([p for row in reply.logprobs for _, p in row.top])
        return np.array(found), replays.call_count


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The drafter's window is wide enough for it to encode any turn whole."""
    model = write_laguna(tmp_path_factory.mktemp("model"), layers=2, window=512)
    return model, write_drafter(tmp_path_factory.mktemp("drafter"), model, layers=1, window=512)


def test_a_turn_that_only_the_device_can_place_gives_what_an_unpadded_chunk_does(pair, monkeypatch):
    monkeypatch.setattr(runner_module, "Graphs", Direct)

    def as_a_gpu_does(runner):
        runner.pads_turns, runner.turns = True, Direct(runner.turn, runner.device)

    expected, _ = converse(*pair, "cpu", lambda _: None)
    found, replays = converse(*pair, "cpu", as_a_gpu_does)
    assert replays >= len(TURNS)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("quick", [True, False])
def test_beside_a_reply_a_turn_replays_whole_unless_its_context_is_long(
    tmp_path, device, monkeypatch, quick
):
    monkeypatch.setattr(loop, "SLICE_SECONDS", 0)
    if not quick:
        monkeypatch.setattr(loop, "QUICK_TURN_CONTEXT", 0)
    folder = write_laguna(tmp_path, layers=5, width=64, expert_width=32, dense_width=32)
    with started(folder, device) as engine:
        runner, stream = engine.runner, request_for([1], NoDrafts())
        if device == "cpu":
            monkeypatch.setattr(runner_module, "Graphs", Direct)
            runner.pads_turns, runner.turns = True, Direct(runner.turn, runner.device)
        alone = generate(engine, TEXT[:30], max_tokens=2)
        engine.submit(stream)
        engine.step()
        late, tokens = request_for(TEXT[:30], max_tokens=2), []
        engine.submit(late)
        with mock.patch.object(runner.turns, "start", wraps=runner.turns.start) as replays:
            while late.stats.rounds < 2:
                tokens += [t for u in engine.step() if u.request is late for t in u.tokens]
    assert replays.call_count == quick and tokens == alone.tokens


def test_a_turn_is_padded_alike_with_a_drafter_whose_window_is_shorter(pair, device, tmp_path):
    drafter, seen = write_drafter(tmp_path, pair[0], layers=1, window=16), []
    with started(pair[0], device, draft=drafter, context=1024) as engine:
        runner, span = engine.runner, Span(0, 0, TEXT[:400])
        runner.pads_turns = True
        assert runner.turn_shape(span, True).rows == runner.turn_shape(span, False).rows == 512
        for proposer in (None, NoDrafts()):
            seen.append(generate(engine, TEXT[:401], proposer, max_tokens=1, logprobs=5).logprobs)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("context", [100, 600, 1000, 1500])
def test_warming_up_stays_within_a_context_of_any_length(pair, context, monkeypatch):
    pytest.importorskip("triton")
    with started(pair[0], "cpu", context=context, attend=256, prefill="fast") as engine:
        spans = []
        monkeypatch.setattr(engine.runner, "round_without_graph", lambda *_: None)
        monkeypatch.setattr(engine.runner, "prefill", lambda span, **_: spans.append(span))
        launches(engine.runner)
    assert max(start + len(tokens) for _, start, tokens in spans) == context


def test_matmuls_are_tuned_at_the_sizes_of_rounds_turns_and_whole_chunks():
    pytest.importorskip("triton")
    from shoal.kernels.gemm.launcher import listing
    from tests.kernels import compile_for as shapes

    spec, _ = shapes.laguna(2048, 64, 8192, 512, 8)
    target = shapes.Target(shapes.CudaBackend(), shapes.weights_of(spec, shapes.q4_k_m), spec)
    capacity = CacheConfig(4, 65536, 1024, 4096, 0, KVConfig(4, shapes.AUTO, fast_prefill=True))
    with listing() as gemms:
        launches(runner_module.Runner(target, None, capacity, shapes.META))
    assert set({gemm.problem(): gemm.rows for gemm in gemms}.values()) == {1, 8, 16, 576, 4096}


def test_scoring_a_prompt_of_any_length_launches_only_what_warming_up_compiles():
    pytest.importorskip("triton")
    from shoal.kernels.runtime.launch import noting
    from tests.kernels import compile_for as shapes

    def score(states, following, alternatives):
        for first in range(0, len(following), 128):
            target.logits(states.rows(slice(first, first + 128)))

    spec, _ = shapes.laguna(2048, 64, 8192, 512, 8)
    target = shapes.Target(shapes.CudaBackend(), shapes.weights_of(spec, shapes.q4_k_m), spec)
    runner = runner_module.Runner(target, None, CacheConfig(4, 8192, 128, 4096), shapes.META)
    runner.logprobs = score
    with noting() as noted:
        for rows in (1, 5, 16, 17, 128, 129, 134, 300, 512):
            score(runner.prefill(Span(0, 0, [0] * rows), encodes=False), [0] * rows, 0)
    compiled = {each.kernel for each in launches(runner) + scoring_launches(runner)}
    assert {each.kernel for each in noted} <= compiled


def test_a_round_of_any_size_attends_with_kernels_that_warming_up_compiles():
    pytest.importorskip("triton")
    from shoal.kernels.runtime.launch import noting
    from tests.kernels import compile_for as shapes

    spec, _ = shapes.laguna(2048, 64, 8192, 512, 8)
    target = shapes.Target(shapes.CudaBackend(), shapes.weights_of(spec, shapes.q4_k_m), spec)
    capacity = CacheConfig(16, 8192, 128, 4096, 0, KVConfig(4))
    runner = runner_module.Runner(target, None, capacity, shapes.META)
    with noting() as noted, torch.inference_mode():
        for rows, sequences in ((4, 1), (4, 2), (4, 4), (32, 8), (64, 4), (128, 1)):
            words = torch.tensor(describe([], rows, sequences), dtype=torch.int32)
            shape = runner.shape(rows, sequences, None, alternatives=False)
            runner.round_without_graph(shape, words.to(shapes.META))
    names = ("attend", "decode_cold")
    attending = {each.kernel for each in noted if getattr(each.kernel, "name", "") in names}
    assert attending and attending <= {each.kernel for each in launches(runner)}


@pytest.mark.parametrize(
    "settings", [{}, {"kv_bits": 4, "attend": 512, "kv_pool": 256}, {"expert_cache": 0}]
)
def test_a_turns_graph_changes_no_bit(pair, device, settings):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    expected, _ = converse(*pair, device, lambda runner: setattr(runner, "turns", None), **settings)
    found, replays = converse(*pair, device, lambda _: None, **settings)
    assert replays >= len(TURNS) and np.array_equal(found, expected)
