"""A real Laguna checkpoint whose hand-set weights recite a script.

    write_scripted(folder, ["hm", "</think>", "Hi", " there"])

Each item is one token: a control token, or text or bytes, which join the vocabulary. The reply
starts at the first item, or after the script's `</think>` where the prompt ends in that tag, and
ends with `</assistant>`. Encoding never produces the new tokens: prompts are spelled in bytes.

The embedding and the head map each token to its successor. Where a token has several successors,
two attention heads break the tie: one sees the last three tokens, and one any earlier tool call.
"""

import json
from collections import Counter, defaultdict
from importlib import resources
from math import log, sqrt

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

CONTROL_IDS = {
    "〈|UNK|〉": 0,
    "〈|EOS|〉": 2,
    "〈|PAD|〉": 9,
    "〈|MASK|〉": 12,
    "〈|": 14,
    "|〉": 15,
    "<think>": 18,
    "</think>": 19,
    "<assistant>": 23,
    "</assistant>": 24,
    "<tool_call>": 25,
    "</tool_call>": 26,
}
BOS, THINK, END_THINK, END_REPLY, END_CALL = 2, 18, 19, 24, 26
FIRST_BYTE_ID = 70  # byte b is token FIRST_BYTE_ID + b
VOCAB = 512
LAGUNA_TEMPLATE = resources.files("shoal.text").joinpath("laguna.jinja").read_text("utf-8")

_WIDTH, _HEAD, _HEADS, _KV_HEADS, _MLP, _EXPERTS, _WINDOW = 384, 128, 4, 2, 64, 4, 3
# The residual stream: which token this is, which are in the window, and whether a call was made.
_RECENT, _CALLED = 128, 256
_FAINT = 1 / 32  # what attention writes, small enough to leave the stream's norm alone


def write_scripted(
    folder,
    script,
    *,
    after_call=None,
    endless=False,
    template=LAGUNA_TEMPLATE,
    thinking=True,
    context=8192,
):
    """Writes the checkpoint and returns its folder.

    `after_call` is the script for prompts that hold a finished tool call. An `endless` script
    starts again instead of ending. `thinking` is the template's default for `enable_thinking`.
    """
    scripts = [script] if after_call is None else [script, after_call]
    tokenizer = laguna_tokenizer([item for each in scripts for item in each])
    replies = [[token_id(tokenizer, item) for item in each] for each in scripts]
    replies = [[*reply, reply[0] if endless else END_REPLY] for reply in replies]

    folder.mkdir(parents=True, exist_ok=True)
    save_file(_weights(replies), folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    files = {
        "config.json": _config(context),
        "tokenizer_config.json": {"bos_token": "〈|EOS|〉", "eos_token": "〈|EOS|〉"},
        "generation_config.json": {
            "bos_token_id": BOS,
            "eos_token_id": [BOS, END_REPLY],
            "default_chat_template_kwargs": {"enable_thinking": thinking},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def laguna_tokenizer(items=(), merges=()):
    """Laguna's control tokens at their ids, then the 256 bytes, then `merges` and `items`."""
    names = {id_: name for name, id_ in CONTROL_IDS.items()}
    controls = [names.get(id_, f"〈|SPECIAL_{id_}|〉") for id_ in range(FIRST_BYTE_ID)]
    texts = [bytes([byte]) for byte in range(256)] + [a + b for a, b in merges] + list(items)
    words = dict.fromkeys(controls + [_spelling(text) for text in texts])
    vocab = {word: id_ for id_, word in enumerate(words)}
    assert len(vocab) <= VOCAB, "the script has too many different tokens"

    tokenizer = Tokenizer(models.BPE(vocab, [(_spelling(a), _spelling(b)) for a, b in merges]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="〈|EOS|〉 $A", special_tokens=[("〈|EOS|〉", BOS)]
    )
    tokenizer.add_tokens(
        [AddedToken(name, special=name[0] != "<", normalized=name[0] == "<") for name in controls]
    )
    return tokenizer


def token_id(tokenizer, item):
    """The id of one item of a script."""
    return tokenizer.token_to_id(_spelling(item))


def _spelling(item):
    if item in CONTROL_IDS:
        return item
    moved = [*range(33), *range(127, 161), 173]
    data = item if isinstance(item, bytes) else item.encode()
    return "".join(chr(256 + moved.index(byte) if byte in moved else byte) for byte in data)


def _head(replies):
    """Each token's channel (0 for any other token), and the logits that each channel adds."""
    known = dict.fromkeys(token for reply in replies for token in reply[:-1])
    channels = defaultdict(int, {token: 1 + i for i, token in enumerate(known)})
    assert len(channels) < _RECENT, "the script has too many different tokens"
    steps = defaultdict(list)  # channel -> (which reply, the place in it that follows)
    for which, reply in enumerate(replies):
        for place in range(len(reply)):
            steps[channels[reply[place - 1]] if place else 0].append((which, place))

    counts = Counter(token for reply in replies for token in reply[:-1])
    successors = {c: [replies[which][place] for which, place in s] for c, s in steps.items()}
    forks = [channel for channel, tokens in successors.items() if len(set(tokens)) > 1]
    head = torch.zeros(VOCAB, _WIDTH)
    for channel, tokens in successors.items():
        head[tokens, channel] = 400 if forks else 30
    for channel in forks:
        head[successors[channel][0], channel] += 25
        for which, place in steps[channel]:
            reply = replies[which]
            voters = [t for t in reply[max(0, place - _WINDOW) : place] if counts[t] == 1]
            if voters:
                head[reply[place], _RECENT + channels[voters[-1]]] = 100
            if which == 1 and reply[place] not in replies[0]:
                head[reply[place], _CALLED] = 50

    for which, reply in enumerate(replies):
        for place, token in enumerate(reply):
            recent = reply[max(0, place - _WINDOW) : place]
            logits = head[:, channels[recent[-1]] if recent else 0].clone()
            logits += head[:, [_RECENT + channels[t] for t in recent]].sum(1)
            logits += head[:, _CALLED] * (which == 1 or END_CALL in reply[:place])
            assert logits.argmax() == token, f"item {place} follows too many repeated tokens"
    return channels, head


def _weights(replies):
    channels, head = _head(replies)
    embedding = torch.zeros(VOCAB, _WIDTH)
    embedding[range(VOCAB), [channels[token] for token in range(VOCAB)]] = 1
    gain = sqrt(_WIDTH)  # of normalising a one-hot vector
    head[:, _RECENT:] /= _FAINT
    weights = {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": torch.ones(_WIDTH),
        "lm_head.weight": head / gain,
    }
    full, sliding = _silent_layer(dense=True), _silent_layer(dense=False)
    written = _FAINT / gain / log(2)  # an all-zero gate passes softplus(0)

    if call := channels[END_CALL]:
        unrotated = _HEAD - 1
        full["self_attn.q_proj.weight"][unrotated, :_RECENT] = 1
        full["self_attn.q_norm.weight"] *= 3
        full["self_attn.k_proj.weight"][unrotated, call] = 1
        full["self_attn.v_proj.weight"][0, call] = 1
        full["self_attn.o_proj.weight"][_CALLED, 0] = written
    sliding["self_attn.v_proj.weight"][:_HEAD, :_RECENT] = torch.eye(_HEAD)
    sliding["self_attn.o_proj.weight"][_RECENT:_CALLED, :_HEAD] = (
        torch.eye(_HEAD) * written * _WINDOW
    )

    for index, layer in enumerate((full, sliding)):
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return {name: t if name.endswith("bias") else t.bfloat16() for name, t in weights.items()}


def _silent_layer(dense):
    shapes = {
        "self_attn.q_proj.weight": (_HEADS * _HEAD, _WIDTH),
        "self_attn.k_proj.weight": (_KV_HEADS * _HEAD, _WIDTH),
        "self_attn.v_proj.weight": (_KV_HEADS * _HEAD, _WIDTH),
        "self_attn.o_proj.weight": (_WIDTH, _HEADS * _HEAD),
        "self_attn.g_proj.weight": (_HEADS, _WIDTH),
    }
    mlps = ["mlp"]
    if not dense:
        mlps = ["mlp.shared_expert", *(f"mlp.experts.{e}" for e in range(_EXPERTS))]
        shapes["mlp.gate.weight"] = (_EXPERTS, _WIDTH)
        shapes["mlp.experts.e_score_correction_bias"] = (_EXPERTS,)
    for mlp in mlps:
        shapes[f"{mlp}.gate_proj.weight"] = shapes[f"{mlp}.up_proj.weight"] = (_MLP, _WIDTH)
        shapes[f"{mlp}.down_proj.weight"] = (_WIDTH, _MLP)
    norms = {
        "input_layernorm.weight": _WIDTH,
        "post_attention_layernorm.weight": _WIDTH,
        "self_attn.q_norm.weight": _HEAD,
        "self_attn.k_norm.weight": _HEAD,
    }
    return {name: torch.zeros(shape) for name, shape in shapes.items()} | {
        name: torch.ones(size) for name, size in norms.items()
    }


def _config(context):
    rope = {"rope_type": "default", "rope_theta": 10_000.0}
    return {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "vocab_size": VOCAB,
        "hidden_size": _WIDTH,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": _WINDOW,
        "num_attention_heads": _HEADS,
        "num_attention_heads_per_layer": [_HEADS, _HEADS],
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD,
        "gating": "per-head",
        "max_position_embeddings": context,
        "rope_parameters": {
            "full_attention": rope | {"partial_rotary_factor": 0.5},
            "sliding_attention": rope | {"partial_rotary_factor": 1.0},
        },
        "mlp_layer_types": ["dense", "sparse"],
        "mlp_only_layers": [0],
        "intermediate_size": _MLP,
        "moe_intermediate_size": _MLP,
        "shared_expert_intermediate_size": _MLP,
        "num_experts": _EXPERTS,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": BOS,
        "eos_token_id": [BOS, END_REPLY],
    }
