"""Activations of a million, far past float16's 65,504, leave the answer right."""

import pytest
import torch

from shoal.engine import startup
from shoal.quant.encoding import Encoding
from tests.builders.folders import write_laguna
from tests.builders.ggufs import write_dequantised, write_gguf
from tests.conftest import GPU, needs_gpu
from tests.engine.support import random_tokens, started
from tests.models.comparison import Comparison

HUGE, CHANNEL, HEAD_DIM = 2.0**20, 5, 128


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu), *["geforce"] * GPU])
def device(request, monkeypatch):
    """Any GPU runs both kinds of sums: float32, and a GeForce card's float16."""
    monkeypatch.setattr(startup, "is_geforce", lambda _: request.param == "geforce")
    return "cpu" if request.param == "cpu" else "cuda"


def ending(tensors, *endings):
    return [t for name, t in tensors.items() if name.removesuffix(".weight").endswith(endings)]


def in_stream(tensors):
    """One channel dominates every norm, whose gains bring the others back."""
    tensors["model.embed_tokens.weight"][:, CHANNEL] = HUGE
    for gain in ending(tensors, "layernorm", "model.norm"):
        gain *= HUGE / 20
        gain[CHANNEL] = 0.1


def after_norms(tensors):
    for gain in ending(tensors, "layernorm", "model.norm"):
        gain[CHANNEL] *= HUGE
    readers = [f"{part}_proj" for part in ("q", "k", "v", "g", "gate", "up")]
    for matrix in ending(tensors, *readers, "mlp.gate", "lm_head"):
        matrix[:, CHANNEL] /= HUGE


def in_values(tensors):
    for matrix in ending(tensors, "v_proj"):
        matrix[CHANNEL::HEAD_DIM] *= HUGE
    for matrix in ending(tensors, "o_proj"):
        matrix[:, CHANNEL::HEAD_DIM] /= HUGE


def before_down(tensors):
    for matrix in ending(tensors, "up_proj"):
        matrix[CHANNEL] *= HUGE
    for matrix in ending(tensors, "down_proj"):
        matrix[:, CHANNEL] /= HUGE


def largest_input(model, name):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, a: seen.append(a[0])):
        model(torch.tensor([random_tokens(40)]))
    return seen[0].abs().max()


@pytest.mark.parametrize(
    ("plant", "reader"),
    [
        (in_stream, "model.norm"),
        (after_norms, "lm_head"),
        (in_values, "model.layers.1.self_attn.o_proj"),
        (before_down, "model.layers.0.mlp.down_proj"),
    ],
)
def test_an_outlier_does_not_cost_the_other_channels_their_precision(
    device, tmp_path, record_property, plant, reader
):
    folder = write_laguna(tmp_path, layers=2, edit=plant)
    with started(folder, device) as engine:
        comparison = Comparison(engine, folder, device)
        assert largest_input(comparison.model, reader) >= 1e6
        comparison.check_prefill(record_property)
        comparison.check_decode(record_property)


@pytest.mark.parametrize("layer", [0, 1], ids=["dense", "experts"])
def test_outliers_pass_through_quantised_weights(device, tmp_path, record_property, layer):
    """A block's scale cannot make up for one column, so here the outliers decide the answer."""

    def plant(tensors):
        tensors[f"model.layers.{layer}.post_attention_layernorm.weight"][::16] *= HUGE / 2
        if layer:
            tensors["model.layers.1.mlp.gate.weight"][:, ::16] /= HUGE / 2

    source = write_laguna(tmp_path / "source", layers=2, edit=plant)
    path = write_gguf(tmp_path / "model.gguf", source, encoding=Encoding.Q4_K)
    with started(path, device) as engine:
        comparison = Comparison(engine, write_dequantised(tmp_path / "f32", path, source), device)
        assert largest_input(comparison.model, f"model.layers.{layer}.mlp") >= 1e6
        comparison.check_prefill(record_property)
        comparison.check_decode(record_property)
