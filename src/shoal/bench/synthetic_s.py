"""Writes a synthetic Laguna S 2.1 INT4 and its BF16 drafter as safetensors folders.

The names, shapes and types are those of the all-INT4 release, and the gains those of the synthetic
XS. Each layer is a shard, so an interrupted run keeps the layers that it has finished.
"""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.bench import synthetic_metadata as metadata
from shoal.bench import synthetic_tensors as xs
from shoal.bench.synthetic import MAX_THREADS
from shoal.bench.synthetic_blocks import (
    Bytes,
    bfloat_bytes,
    float_weights,
    random_bytes,
    uniform_std,
)
from shoal.checkpoint import compressed, json_spec
from shoal.checkpoint.choice import CONFIG
from shoal.checkpoint.fields import Fields
from shoal.checkpoint.hub import TOKENIZER
from shoal.checkpoint.safetensors_file import INDEX
from shoal.checkpoint.safetensors_names import LAYER_NAMES, MODEL_NAMES, draft_name
from shoal.checkpoint.shapes import Shape, draft_shapes, model_shapes
from shoal.checkpoint.spec import DraftSpec, ModelSpec
from shoal.checkpoint.tensors import Encoding
from shoal.checkpoint.tokenizer import tokenizer_from_gguf
from shoal.errors import ShoalError
from shoal.progress import Progress, silent

GROUP = 32
PIECE_VALUES = 1 << 19  # small enough for malloc to reuse its memory; it decides the bytes
DRAFT_TAPS = (1, 10, 19, 29, 38, 47)
GAINS = {"attn_output": xs.ATTN_OUT_GAIN, "ffn_down": xs.FFN_OUT_GAIN, "output": xs.LOGIT_GAIN}


class Size(NamedTuple):
    layers: int = 48
    experts: int = 256
    width: int = 3072
    expert_width: int = 1024


FULL_SIZE = Size()


class Entry(NamedTuple):
    """A tensor of a shard, and the distribution of its values."""

    name: str
    dtype: str
    shape: Shape
    std: float = 0.0
    mean: float = 0.0

    @property
    def item_bytes(self) -> int:
        return 2 if self.dtype == "BF16" else 4

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def write_synthetic_s(
    folder: Path, size: Size = FULL_SIZE, progress: Progress = silent
) -> tuple[Path, Path]:
    """The folders of the target (71.9 GB at full size) and the drafter. Whole shards are reused."""
    name = "laguna-s-synth" + ("" if size == FULL_SIZE else "-" + "-".join(map(str, size)))
    target, drafter = folder / f"{name}-int4", folder / f"{name}-dflash"
    configs = {target: target_config(size), drafter: draft_config(size)}
    spec = json_spec.model_spec(Fields(target, configs[target]))
    draft = json_spec.draft_spec(Fields(drafter, configs[drafter]), spec)
    try:
        shards: dict[Path, list[Entry]] = {}
        for path, entries in ((target, target_entries(spec)), (drafter, draft_entries(draft))):
            path.mkdir(parents=True, exist_ok=True)
            (path / CONFIG).write_text(json.dumps(configs[path], indent=1))
            shards |= write_index(path, entries)
        write_tokenizer(target / TOKENIZER)
        write_shards(folder, shards, progress)
    except OSError as error:
        raise ShoalError(
            f"Cannot write to {folder}: {error.strerror or error}. Choose another folder."
        ) from None
    return target, drafter


def shared_config(size: Size) -> dict[str, Any]:
    return {
        "model_type": "laguna",
        "vocab_size": xs.VOCAB,
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_key_value_heads": xs.KV_HEADS,
        "head_dim": xs.HEAD_DIM,
        "sliding_window": metadata.WINDOW,
        "max_position_embeddings": metadata.CONTEXT,
    }


def target_config(size: Size) -> dict[str, Any]:
    sliding = [layer % xs.FULL_PERIOD > 0 for layer in range(size.layers)]
    yarn = {
        "rope_type": "yarn", "rope_theta": 500_000.0, "factor": 32.0,
        "original_max_position_embeddings": 8192, "partial_rotary_factor": 0.5,
    }  # fmt: skip
    return shared_config(size) | {
        "architectures": ["LagunaForCausalLM"],
        "num_hidden_layers": size.layers,
        "num_attention_heads": 48,
        "num_attention_heads_per_layer": [72 if slides else 48 for slides in sliding],
        "layer_types": [json_spec.SLIDING if slides else json_spec.FULL for slides in sliding],
        "rope_parameters": {json_spec.FULL: yarn, json_spec.SLIDING: {"rope_theta": 10_000.0}},
        "num_experts": size.experts,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": size.expert_width,
        "moe_routed_scaling_factor": 2.5,
        "bos_token_id": metadata.EOS_ID,
        "eos_token_id": [metadata.EOS_ID, metadata.EOT_ID],
        "quantization_config": {"quant_method": compressed.METHOD, "format": compressed.FORMAT},
    }


def draft_config(size: Size) -> dict[str, Any]:
    taps = sorted({tap * size.layers // FULL_SIZE.layers for tap in DRAFT_TAPS})
    return shared_config(size) | {
        "architectures": ["DFlashLagunaForCausalLM"],
        "num_hidden_layers": len(taps),
        "num_attention_heads": 72,
        "rope_theta": 500_000.0,
        "dflash_config": {
            "block_size": metadata.DRAFT_BLOCK,
            "mask_token_id": metadata.MASK_ID,
            "target_layer_ids": taps,
        },
    }


def target_entries(spec: ModelSpec) -> Iterator[Entry]:
    for name, shape in model_shapes(spec, tied=False).items():
        if name in MODEL_NAMES:
            yield float_entry(f"{MODEL_NAMES[name]}.weight", name, shape)
        else:
            yield from layer_entries("model.", name, shape)


def draft_entries(spec: DraftSpec) -> Iterator[Entry]:
    for name, shape in draft_shapes(spec).items():
        if name.startswith("blk."):
            yield from layer_entries("", name, shape)
        else:
            yield float_entry(draft_name(name), name, shape)


def layer_entries(root: str, name: str, shape: Shape) -> Iterator[Entry]:
    _, number, part = name.split(".")
    layer = f"{root}layers.{number}."
    if not part.endswith("_exps"):
        yield float_entry(layer + LAYER_NAMES[part][0], part, shape)
        return
    experts, rows, columns = shape
    scale = weight_std(part, columns) / uniform_std(16)
    for expert in range(experts):
        weight = f"{layer}mlp.experts.{expert}.{part.split('_')[1]}_proj.weight"
        yield Entry(f"{weight}_packed", "I32", (rows, columns // 8))
        yield Entry(f"{weight}_scale", "BF16", (rows, columns // GROUP), scale)


def float_entry(name: str, part: str, shape: Shape) -> Entry:
    if part == "exp_probs_b":
        return Entry(name, "F32", shape, std=0.002)
    if len(shape) == 1:
        return Entry(name, "BF16", shape, std=0.05, mean=1.0)
    return Entry(name, "BF16", shape, 1.0 if part == "token_embd" else weight_std(part, shape[-1]))


def weight_std(part: str, columns: int) -> float:
    return GAINS.get(part.removesuffix("_exps").removesuffix("_shexp"), 1.0) / math.sqrt(columns)


def write_index(folder: Path, entries: Iterator[Entry]) -> dict[Path, list[Entry]]:
    def layer(entry: Entry) -> str:
        return entry.name.partition("layers.")[2].partition(".")[0]

    runs = [list(run) for _, run in groupby(entries, layer)]
    shards = {f"model-{n:05}-of-{len(runs):05}.safetensors": run for n, run in enumerate(runs, 1)}
    places = {entry.name: file for file, run in shards.items() for entry in run}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return {folder / file: run for file, run in shards.items()}


def write_tokenizer(path: Path) -> None:
    writer = metadata.new_writer("laguna", path.parent.name, 1)
    metadata.add_tokenizer(writer)
    keys = Fields(path, {key: field.value for key, field in writer.kv_data[0].items()})
    path.write_text(tokenizer_from_gguf(keys.under("tokenizer.ggml.")).to_str(), "utf-8")


def write_shards(folder: Path, shards: dict[Path, list[Entry]], progress: Progress) -> None:
    sizes = {path: sum(entry.nbytes for entry in run) for path, run in shards.items()}
    missing = [path for path in shards if not path.exists() or path.stat().st_size < sizes[path]]
    done, needed, free = 0, sum(sizes[path] for path in missing), shutil.disk_usage(folder).free
    if needed > free:
        raise ShoalError(
            f"The synthetic Laguna S needs {needed / 1e9:.1f} GB, but {folder} has "
            f"{free / 1e9:.1f} GB free. Make room, or choose another folder."
        )
    # A file to each thread, since the kernel lets only one at a time write to a file.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        writing = {path: pool.submit(write_shard, path, shards[path]) for path in missing}
        for path, written in writing.items():
            progress("Writing the synthetic Laguna S", done, needed)
            written.result()
            done += sizes[path]
    finally:
        pool.shutdown(cancel_futures=True)  # or an interrupt would wait for every shard


def shard_header(entries: Sequence[Entry]) -> bytes:
    ends = accumulate(entry.nbytes for entry in entries)
    header = {
        entry.name: {
            "dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end - entry.nbytes, end],
        }
        for entry, end in zip(entries, ends, strict=True)
    }  # fmt: skip
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_shard(path: Path, entries: Sequence[Entry]) -> None:
    """The file gets its name once it is whole."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(shard_header(entries))
        for entry in entries:
            for first in range(0, math.prod(entry.shape), PIECE_VALUES):
                file.write(values(entry, first).data)
    partial.replace(path)


def values(entry: Entry, first: int) -> Bytes:
    bits = np.random.SFC64([zlib.crc32(entry.name.encode()), first])
    count = min(PIECE_VALUES, math.prod(entry.shape) - first)
    if entry.dtype == "I32":
        return random_bytes(bits, count, 4)
    if entry.name.endswith("_scale"):  # of either sign, since the integers' mean is -0.5
        scales = np.linspace(0.75, 1.25, 256) * entry.std
        scales[::2] *= -1
        return bfloat_bytes(scales).take(random_bytes(bits, count, 1)[:, 0], axis=0)
    return float_weights(bits, count, Encoding[entry.dtype], entry.std, entry.mean)
