"""Plain steps whose layers' tails are one operation each give what rounds with drafts do."""

from dataclasses import replace

import pytest
import torch

from shoal.bench.op_calls import TAIL, recording
from shoal.bench.routing import recording_choices
from shoal.checkpoint.shapes import model_shapes
from shoal.config import SamplingParams
from shoal.core import NoDrafts
from shoal.engine import rounds
from shoal.engine.rounds import Span
from shoal.engine.runner import Runner
from shoal.engine.self_check.first_start import compare_first_layers
from shoal.kernels.backend import TorchBackend
from shoal.kernels.kv_quant.layout import ColdAttentionModes
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.layers import Stack
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.progress import silent
from shoal.synthetic import laguna, tiny
from tests.builders.folders import write_drafter, write_laguna
from tests.conftest import needs_gpu
from tests.engine.support import generate, random_tokens, started

STEPS, ROWS = 96, 8
ALL_HOT = ColdAttentionModes(False, False)


def runner_of(spec, ops, device, folder):
    """With random Q4_K_M weights, and no warm-up."""
    shapes = model_shapes(spec, tied=False)
    weights = WeightLoader(tiny._write(folder / "model", shapes, tiny.TINY_MODELS[0]), device)
    target = Target(ops, weights, spec)
    weights.read("", silent)
    runner = Runner(target, None, CacheConfig(2, 256, 8, 256, 0, KVConfig()), device, 2**26)
    for slot in range(2):
        runner.cache.assign(slot, range(4 * slot, 4 * slot + 4))
        runner.sampler.assign(slot, SamplingParams(temperature=1, seed=1).resolved({}), [1], False)
    return runner


def plain_and_drafted(runner):
    """Each token of a reply with its log-probabilities: by plain steps, and then by rounds."""

    def run(span):
        runner.start_round([span], runner.shape(len(span.tokens), 1, None, True, ALL_HOT))
        [outcome] = runner.finish_round()
        assert outcome.finite
        return list(zip(outcome.tokens, outcome.logprobs, outcome.alternatives, strict=True))

    tokens, plain, drafted = [1], [], []
    for position in range(STEPS):
        plain += run(Span(0, position, tokens[-1:]))
        tokens.append(plain[-1][0])
    for position in range(0, STEPS, ROWS):
        drafted += run(Span(1, position, tokens[position : position + ROWS]))
    return plain, drafted


@needs_gpu
def test_the_kernel_gives_plain_steps_the_bits_of_rounds_with_drafts(tmp_path):
    from shoal.kernels.cuda_backend import CudaBackend
    from shoal.kernels.runtime.launch import compile_ahead, noting

    spec, _ = laguna._specs(laguna.XS._replace(layers=5, experts=32, taps=(1,)))
    runner = runner_of(replace(spec, vocab=4096), CudaBackend(), torch.device("cuda", 0), tmp_path)
    if not runner.target.stack.tails:
        pytest.skip("this GPU does not take the kernel")
    with noting() as launches:
        for rows in (1, ROWS):
            words = torch.tensor(rounds.describe([], rows, 1), dtype=torch.int32).to(runner.device)
            runner.round_without_graph(runner.shape(rows, 1, None, False, ALL_HOT), words)
    assert [launch.name for launch in launches].count("layer_tail") == 3
    compile_ahead(launches, silent)
    plain, drafted = plain_and_drafted(runner)
    runner.close()
    assert drafted == plain
    assert len({token for token, _, _ in plain}) > STEPS // 4


def test_tails_change_no_token_draft_or_routing(tmp_path, monkeypatch):
    model = write_laguna(tmp_path / "model", layers=4, width=64, expert_width=32, dense_width=32)
    drafter, prompt, seen = (
        write_drafter(tmp_path / "drafter", model, layers=1),
        random_tokens(9),
        [],
    )
    for taken in (False, True):
        monkeypatch.setattr(TorchBackend, "takes_layer_tail", lambda *_, taken=taken: taken)
        with started(model, "cpu", draft=drafter) as engine:
            runner = engine.runner
            with recording_choices(runner) as choices:
                reply = generate(engine, prompt, NoDrafts(), max_tokens=4, logprobs=3)
            runner.start_round([Span(0, 0, [1])], runner.shape(1, 1, 7, alternatives=False))
            [outcome] = runner.finish_round()
            seen.append((reply.logprobs, choices, outcome.block))
            assert len(outcome.block[0]) > 1 and {1, 2} & {*runner.drafter.spec.taps}

            with recording(runner) as calls:
                runner.start_round([Span(0, 0, [1])], runner.shape(1, 1, None, alternatives=False))
            assert [call.part for call in calls].count(TAIL) == 2 * taken
            seen[-1] += (sum(call.reads[""] for call in calls),)
            comparison = compare_first_layers(runner)
            assert comparison.wrong == {} and ("layer_tail" in comparison.worst) == taken
    assert seen[0] == seen[1]


def test_the_first_check_writes_the_keys_of_the_layer_that_a_tail_leads_into(tmp_path, monkeypatch):
    """In a stage of a layer split that can be a full layer, whose pages begin as any bytes."""
    monkeypatch.setattr(TorchBackend, "takes_layer_tail", lambda *_: True)
    model = write_laguna(tmp_path, layers=4, width=64, expert_width=32, dense_width=32)
    depths, advance = [], Stack.advance

    def noting(self, state, *rest):
        advance(self, state, *rest)
        depths.append(state.layer)

    with started(model, "cpu") as engine:
        monkeypatch.setattr(Stack, "advance", noting)
        compare_first_layers(engine.runner)
    assert set(depths) == {3}
