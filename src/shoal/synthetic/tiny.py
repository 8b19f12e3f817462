"""Small random models of Laguna's shape, which between them call for every kernel."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from shoal.checkpoint.shapes import Shape, draft_shapes, model_shapes
from shoal.checkpoint.spec import DraftSpec, ExpertsSpec, LayerSpec, ModelSpec, Rope
from shoal.checkpoint.tensors import Extent, StoredTensor
from shoal.quant.encoding import Encoding
from shoal.quant.noise import Bits, Bytes, float_weights
from shoal.quant.random_blocks import random_blocks

BLANK = 0  # a token whose embedding is zero, and so are its keys and values in the first layer


class TinySize(NamedTuple):
    width: int = 512
    vocab: int = 4096
    kv_heads: int = 2
    groups: tuple[int, int] = (6, 8)  # query heads for each KV head: in full and in window layers
    head_dim: int = 128
    experts: int = 32
    chosen: int = 8
    block: int = 16


@dataclass(frozen=True)
class TinyModel:
    """A full layer with a dense MLP, then a window layer with experts."""

    kv_bits: int
    encoding: Encoding
    exceptions: Mapping[str, Encoding]  # for the matrices whose names hold these words
    drafter: Encoding | None = None
    selects: bool = True  # or else reads the latest pages
    paging: bool = True
    ranked: bool = False  # whether it totals its partial sums, as one of several ranks does
    cached: bool = False  # whether half of its experts are in RAM

    @property
    def name(self) -> str:
        return f"{self.encoding.name} weights and {self.kv_bits}-bit KV"


_E = Encoding
TINY_MODELS = (
    TinyModel(4, _E.Q4_K, {"attn_v": _E.Q6_K, "down": _E.Q6_K, "inp": _E.F32}, drafter=_E.Q4_0),
    TinyModel(
        8,
        _E.INT4_G32,
        {"attn_output": _E.INT8_G32, "down_exps": _E.INT4_G128, "shexp": _E.BF16}
        | {"down": _E.INT8_G128, "inp": _E.BF16},
        paging=False,
        ranked=True,
        cached=True,
    ),
    TinyModel(16, _E.Q8_0, {"up_exps": _E.Q4_K, "exps": _E.Q5_K, "inp": _E.F16}, selects=False),
)


class TinyFiles(NamedTuple):
    spec: ModelSpec
    tensors: dict[str, StoredTensor]
    draft_spec: DraftSpec
    draft_tensors: dict[str, StoredTensor]  # empty if the model has no drafter


def write_tiny(folder: Path, model: TinyModel, size: TinySize, context: int) -> TinyFiles:
    spec, draft = _specs(size, context, 2 if model.cached else 1)  # a second, to prefetch for
    tensors, draft_tensors = _write(folder / "model", model_shapes(spec, tied=False), model), {}
    if model.drafter:
        plain = replace(model, encoding=model.drafter, exceptions={})
        draft_tensors = _write(folder / "drafter", draft_shapes(draft), plain)
    return TinyFiles(spec, tensors, draft, draft_tensors)


def _specs(size: TinySize, context: int, expert_layers: int) -> tuple[ModelSpec, DraftSpec]:
    def rope(pairs: int, scale: float) -> Rope:
        return Rope(tuple((1e4 ** -torch.linspace(0, 1, pairs)).tolist()), scale)

    full_heads, heads = (size.kv_heads * group for group in size.groups)
    full = LayerSpec(full_heads, rope(size.head_dim // 4, 1.2), None, size.width)
    window = LayerSpec(heads, rope(size.head_dim // 2, 1.0), 128, size.width)
    sparse = replace(window, experts=ExpertsSpec(size.experts, size.chosen, 2.5))
    layers = full, *[sparse] * expert_layers
    spec = ModelSpec(
        "laguna", size.width, size.vocab, size.kv_heads, size.head_dim, 1e-6, context, layers,
        head_norms=True, gated=True,
    )  # fmt: skip
    body = replace(spec, architecture="dflash", layers=(window, window))
    return spec, DraftSpec(body, (0, 1), size.block, mask_token=1, context_norms=True)


def _write(path: Path, shapes: Mapping[str, Shape], model: TinyModel) -> dict[str, StoredTensor]:
    stored = {}
    with path.open("wb") as file:
        for name, shape in shapes.items():
            named = (encoding for word, encoding in model.exceptions.items() if word in name)
            encoding = Encoding.F32 if len(shape) == 1 else next(named, model.encoding)
            data = _random(name, shape, encoding)
            if name == "output_norm" and "fc" in shapes:  # gives the head values beyond float16
                data.view(np.float32)[3] = 1e5
            stored[name] = StoredTensor(shape, encoding, (Extent(path, file.tell(), data.nbytes),))
            file.write(data.tobytes())
    return stored


def _random(name: str, shape: Shape, encoding: Encoding) -> Bytes:
    seed = zlib.crc32(name.encode())
    if len(shape) == 1:
        return float_weights(Bits(seed), shape[0], encoding, 0.1, mean="norm" in name).ravel()
    if name != "token_embd":
        return random_blocks(encoding, shape, std=shape[-1] ** -0.5, seed=seed)
    table = random_blocks(encoding, shape, seed=seed)
    table[BLANK] = 0
    return table
