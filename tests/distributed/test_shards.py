"""How a checkpoint is divided, and what a shard needs."""

import json

import numpy as np
import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from shoal.bench.projection import exchanged
from shoal.cli import main
from shoal.config import Settings
from shoal.distributed.communicator import Unconnected
from shoal.distributed.shards import shard
from shoal.engine.rounds import Span
from shoal.kernels.backend import TorchBackend
from shoal.models.opening import open_model
from shoal.quant.encoding import Encoding
from tests.builders.folders import write_laguna, write_llama
from tests.builders.ggufs import write_gguf
from tests.checkpoint.support import decoded


def k_quants(folder):
    source = write_laguna(folder / "source", layers=2, expert_width=512, head_dim=256)
    return write_gguf(folder / "model.gguf", source, encoding=Encoding.Q4_K)


def packed(folder):
    from tests.builders.packed import write_packed  # skips without its package

    source = write_laguna(folder / "source", layers=2)
    return write_packed(folder, source, lambda name: ".experts." in name and (4, 32))[0]


@pytest.mark.parametrize("write", [k_quants, packed])
def test_the_shards_side_by_side_are_the_whole_tensors(write, tmp_path):
    whole = open_model(write(tmp_path))
    shards = [shard(whole, None, rank, 2)[0] for rank in range(2)]
    for name, tensor in whole.tensors.items():
        parts = [each.tensors[name] for each in shards]
        if any(word in name for word in ("norm", "embd", "inp", "probs")):
            assert parts == [tensor, tensor]
            continue
        axis = -1 if "attn_output" in name or "down" in name else -2
        assert np.array_equal(np.concatenate([decoded(p) for p in parts], axis), decoded(tensor))
        rows = decoded(parts[1]).reshape(parts[1].rows, -1)
        assert np.array_equal(decoded(parts[1].select(1, len(rows) - 1)), rows[1:])


def test_a_tied_head_is_divided_and_the_embedding_is_not(tmp_path):
    whole = open_model(write_llama(tmp_path, layers=1, tied=True))
    second, table = shard(whole, None, 1, 2)[0].tensors, decoded(whole.tensors["token_embd"])
    assert np.array_equal(decoded(second["token_embd"]), table)
    assert np.array_equal(decoded(second["output"]), table[256:])


def test_a_count_that_does_not_divide_the_model_is_refused_with_those_that_do(model, tmp_path):
    with pytest.raises(ShoalError, match=r"over 3 GPUs: it has 4 KV heads\. .* 1 or 2 or 4\.$"):
        LLM(model, device="cpu", gpus=3)
    blocks = write_gguf(tmp_path / "model.gguf", model, encoding=Encoding.Q4_K)
    with pytest.raises(
        ShoalError, match=r"256 columns in Q4_K blocks of 256\. Use --gpus 1, or --split layers\.$"
    ):
        LLM(blocks, device="cpu", gpus=2, split="tensor")
    with LLM(blocks, device="cpu", gpus=2, context=64) as llm:
        assert "CPU (layer 0), CPU (layer 1)" in llm.engine.summary


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"gpus": 0}, "--gpus is 0"),
        ({"gpus": "2"}, "--gpus is '2'"),
        ({"exchange": "mpi"}, "--exchange is 'mpi'"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ShoalError, match=complaint):
        Settings(**settings)


def test_the_plan_is_for_each_rank(model, drafter, capsys):
    def planned(gpus):
        flags = f"--vram 8GiB --ram 8GiB --context 8k --kv-bits 16 --json --gpus {gpus}".split()
        with pytest.raises(SystemExit):
            main(["plan", "-m", str(model), "--draft", str(drafter), *flags])
        return json.loads(capsys.readouterr().out)

    one, four = planned(1), planned(4)
    for part in ("KV pool", "rings"):
        assert 4 * four["parts"][part] == one["parts"][part]
    for part in ("weights", "drafter"):
        assert 0.25 < four["parts"][part] / one["parts"][part] < 0.5
    assert four["parts"].keys() - one["parts"].keys() == {"exchange"}
    assert four["host"]["free_bytes"] == 2 * 2**30


def test_one_shard_runs_alone_in_one_ranks_memory(model, drafter, device):
    settings = {"draft": drafter, "device": device, "context": 512, "kv_bits": 16}
    with LLM(model, **settings) as llm:
        whole = llm.engine.memory()
    with LLM(model, gpus=4, exchange="none", **settings) as llm:
        reply = llm.generate(list(range(200)), SamplingParams(max_tokens=8, ignore_eos=True))
        assert len(reply.token_ids) == 8 and "mean nothing" in llm.engine.summary
        assert 4 * llm.engine.memory()["KV pool"] == whole["KV pool"]


@pytest.mark.parametrize("rows", [1, 4])
def test_the_projection_counts_what_a_round_exchanges(model, drafter, rows, monkeypatch):
    gather, received = Unconnected._all_gather, []
    monkeypatch.setattr(TorchBackend, "share_type", torch.bfloat16)  # as on a GPU

    def counting(self, own):
        received.append(3 * own.nbytes)
        return gather(self, own)

    with LLM(model, draft=drafter, device="cpu", context=512, gpus=4, exchange="none") as llm:
        runner = llm.engine.runner
        monkeypatch.setattr(Unconnected, "_all_gather", counting)
        runner.start_round([Span(0, 0, [0] * rows)], runner.shape(rows, 1, rows - 1, False))
        counted = exchanged(runner.target.spec, runner.drafter.spec.body, rows)
    assert counted == (len(received), sum(received))
