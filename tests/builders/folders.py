"""Small seeded safetensors checkpoints under the published tensor names and config keys.

Every writer takes:
    dtype    of the stored tensors
    shards   how many files they are spread over
    config   keys laid over the config; they do not change the tensors
    edit     called with the dict of float32 torch tensors, to change it in place before saving
"""

import json
import math
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from tests.builders.tokenizer import write_text_files

FULL, SLIDING = "full_attention", "sliding_attention"
LOGIT_GAIN = 3.0  # so that the likeliest token usually stands clear of the next


class Heads(NamedTuple):
    full: int
    sliding: int
    kv: int
    chosen_experts: int


TINY = Heads(6, 4, 2, 2)
XS = Heads(48, 64, 8, 8)
S = Heads(48, 72, 8, 10)


class Weights:
    """A growing dict of random tensors."""

    def __init__(self, seed, width):
        self.random, self.width, self.tensors = np.random.default_rng(seed), width, {}

    def normal(self, name, shape, std, mean=0.0):
        values = self.random.standard_normal(shape, dtype=np.float32) * std + mean
        self.tensors[name] = torch.from_numpy(values)

    def matrix(self, name, rows, columns, gain=1.0):
        self.normal(f"{name}.weight", (rows, columns), gain / math.sqrt(columns))

    def norm(self, name, size=None):
        self.normal(f"{name}.weight", (size or self.width,), 0.2, mean=1.0)

    def mlp(self, name, inner):
        self.matrix(f"{name}.gate_proj", inner, self.width)
        self.matrix(f"{name}.up_proj", inner, self.width)
        self.matrix(f"{name}.down_proj", self.width, inner, 0.7)

    def attention(self, layer, heads, kv_heads, head_dim, *, head_norms, gated, fused=False):
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        for part, count in ({"qkv": heads + 2 * kv_heads} if fused else counts).items():
            self.matrix(f"{layer}.self_attn.{part}_proj", count * head_dim, self.width)
        self.matrix(f"{layer}.self_attn.o_proj", self.width, heads * head_dim)
        if head_norms:
            self.norm(f"{layer}.self_attn.q_norm", head_dim)
            self.norm(f"{layer}.self_attn.k_norm", head_dim)
        if gated:
            self.matrix(f"{layer}.self_attn.g_proj", heads, self.width)

    def ends(self, vocab, tied=False):
        self.normal("model.embed_tokens.weight", (vocab, self.width), 1.0)
        self.norm("model.norm")
        if tied:
            # A strong embedding that is also the head would only ever predict its own input.
            self.tensors["model.embed_tokens.weight"] *= LOGIT_GAIN / math.sqrt(self.width)
        else:
            self.matrix("lm_head", vocab, self.width, LOGIT_GAIN)


def write_laguna(
    folder,
    *,
    heads=TINY,
    layers=5,
    width=256,
    head_dim=128,
    dense_width=512,
    expert_width=256,
    experts=None,
    window=16,
    vocab=512,
    seed=0,
    **saving,
):
    """Layers 0, 4, ... are full, with YaRN; layer 0 is dense. The default widths suit K-quants."""
    experts = experts or max(8, heads.chosen_experts + 6)
    kinds = [SLIDING if layer % 4 else FULL for layer in range(layers)]
    counts = [heads.full if kind == FULL else heads.sliding for kind in kinds]
    weights = Weights(seed, width)
    weights.ends(vocab)
    for number, count in enumerate(counts):
        layer = f"model.layers.{number}"
        weights.attention(layer, count, heads.kv, head_dim, head_norms=True, gated=True)
        if number == 0:
            weights.mlp(f"{layer}.mlp", dense_width)
            continue
        weights.matrix(f"{layer}.mlp.gate", experts, width)
        weights.normal(f"{layer}.mlp.experts.e_score_correction_bias", (experts,), 0.1)
        weights.mlp(f"{layer}.mlp.shared_expert", expert_width)
        for expert in range(experts):
            weights.mlp(f"{layer}.mlp.experts.{expert}", expert_width)
    yarn = {
        "rope_type": "yarn",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 8192,
        "beta_fast": 32.0 if heads == S else 64.0,
        "beta_slow": 1.0,
        "attention_factor": 1 + 0.1 * math.log(32),
        "partial_rotary_factor": 0.5,
    }
    plain = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0}
    config = {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        **sizes(vocab, width, dense_width, layers, heads.full, heads.kv, head_dim),
        "num_attention_heads_per_layer": counts,
        "layer_types": kinds,
        "sliding_window": window,
        "rope_parameters": {FULL: yarn, SLIDING: plain},
        "gating": "per-head",
        "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1),
        "num_experts": experts,
        "num_experts_per_tok": heads.chosen_experts,
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": expert_width,
        "moe_routed_scaling_factor": 2.5,
        "tie_word_embeddings": False,
        "bos_token_id": 2,
        "eos_token_id": [2, 24],
    }
    save(folder, config, weights.tensors, **saving)
    write_text_files(folder, vocab)
    return folder


def write_llama(
    folder,
    *,
    heads=4,
    kv_heads=2,
    layers=3,
    width=256,
    head_dim=64,
    mlp_width=512,
    vocab=512,
    tied=False,
    rope_scaling=None,
    seed=0,
    **saving,
):
    """It shares the Laguna builder's tokenizer, template and stop ids."""
    weights = Weights(seed, width)
    weights.ends(vocab, tied)
    for number in range(layers):
        layer = f"model.layers.{number}"
        weights.attention(layer, heads, kv_heads, head_dim, head_norms=False, gated=False)
        weights.mlp(f"{layer}.mlp", mlp_width)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **sizes(vocab, width, mlp_width, layers, heads, kv_heads, head_dim),
        "max_position_embeddings": 8192,
        "rope_theta": 100_000.0,
        "rope_scaling": rope_scaling,
        "tie_word_embeddings": tied,
        "bos_token_id": 2,
        "eos_token_id": [2, 24],
    }
    save(folder, config, weights.tensors, **saving)
    write_text_files(folder, vocab)
    return folder


def write_drafter(
    folder,
    target,
    *,
    laguna=True,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=128,
    mlp_width=256,
    window=16,
    taps=None,
    block=16,
    seed=1,
    **saving,
):
    """A DFlash drafter for the checkpoint in the folder `target`.

    Laguna's variant slides by `window` in every layer. The generic one is full and bidirectional.
    """
    of_target = json.loads((target / "config.json").read_text())
    width, depth, vocab = (of_target[k] for k in ("hidden_size", "num_hidden_layers", "vocab_size"))
    taps = list(taps or sorted({0, depth // 2, depth - 1}))
    weights = Weights(seed, width)
    weights.matrix("fc", width, len(taps) * width)
    weights.norm("hidden_norm")
    weights.norm("norm")
    for number in range(layers):
        layer = f"layers.{number}"
        weights.attention(
            layer, heads, kv_heads, head_dim, head_norms=True, gated=laguna, fused=laguna
        )
        weights.mlp(f"{layer}.mlp", mlp_width)
    own = {"mask_token_id": 12, "target_layer_ids": taps}
    placement = {"block_size": block, "num_target_layers": depth}
    config = sizes(vocab, width, mlp_width, layers, heads, kv_heads, head_dim)
    if laguna:
        for tap in range(len(taps)):
            weights.norm(f"aux_hidden_norms.{tap}")
        config |= {
            "architectures": ["DFlashLagunaForCausalLM"],
            "model_type": "laguna",
            "rope_theta": 500_000.0,
            "layer_types": [SLIDING] * layers,
            "sliding_window": window,
            "gating": "per-head",
            "num_experts": 0,
            "draft_vocab_size": vocab,
            "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
            "dflash_config": own | placement | {"causal": True},
        }
    else:
        config |= placement | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "rope_theta": 1_000_000.0,
            "layer_types": [FULL] * layers,
            "sliding_window": None,
            "dflash_config": own,
        }
    return save(folder, config, weights.tensors, **saving)


def sizes(vocab, width, mlp_width, layers, heads, kv_heads, head_dim):
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262_144,
    }


def save(folder, base_config, tensors, *, dtype=torch.bfloat16, shards=1, config=None, edit=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(base_config | (config or {})))
    if edit:
        edit(tensors)
    files = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        file = f"model-{number % shards + 1:05}-of-{shards:05}" if shards > 1 else "model"
        stored = tensor if name.endswith("correction_bias") else tensor.to(dtype)
        files.setdefault(f"{file}.safetensors", {})[name] = stored.contiguous()
    for file, contents in files.items():
        save_file(contents, folder / file, metadata={"format": "pt"})
    if shards > 1:
        places = {name: file for file, contents in files.items() for name in contents}
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
