"""A small byte-level BPE tokenizer with Laguna's special ids and split rules, and a template."""

import itertools
import json
import string

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

EOS = "〈|EOS|〉"
SPECIAL = {0: "〈|UNK|〉", 2: EOS, 9: "〈|PAD|〉", 12: "〈|MASK|〉", 24: "</assistant>"}
PLAIN = {18: "<think>", 19: "</think>", 23: "<assistant>", 25: "<tool_call>", 26: "</tool_call>"}
ADDED_TOKENS = 70
# In the byte alphabet: Ġ is a space, Ċ a line feed, č a carriage return and ĉ a tab.
PIECES = ["ĊĊĊ", "čĊ", "):Ċ", "ĠĠĠ", "ĉĉ", "123", "Hi", "Ġthe", "def", "Ġreturn", "ĠCafÃ©", "user"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    EOS + "{% for message in messages %}"
    "<{{ message.role }}>{{ message.content }}</{{ message.role }}>{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "<assistant>{{ '<think>' if enable_thinking else '</think>' }}"
    "{% endif %}"
)


def small_tokenizer(vocab=512):
    """Exactly `vocab` tokens: 70 added ones, 256 bytes, and merges."""
    added = [(SPECIAL | PLAIN).get(i, f"〈|RESERVED_{i}|〉") for i in range(ADDED_TOKENS)]
    tokens = added + sorted(pre_tokenizers.ByteLevel.alphabet())
    assert vocab >= len(tokens), f"the vocabulary needs at least {len(tokens)} tokens"
    fillers = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    ids, merges = {token: index for index, token in enumerate(tokens)}, []
    pieces = itertools.chain(PIECES, fillers)
    prefixes = (piece[:end] for piece in pieces for end in range(2, len(piece) + 1))
    while len(ids) < vocab:
        if (token := next(prefixes)) not in ids:
            ids[token] = len(ids)
            merges.append((token[:-1], token[-1]))

    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"),
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(text, special=i not in PLAIN, normalized=False) for i, text in enumerate(added)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{EOS} $A", special_tokens=[(EOS, 2)]
    )
    return tokenizer


def write_text_files(folder, vocab):
    small_tokenizer(vocab).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    stub = "{% include 'chat_template.jinja' %}"
    settings = {"bos_token": EOS, "eos_token": EOS, "chat_template": stub}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"bos_token_id": 2, "eos_token_id": [2, 24]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
