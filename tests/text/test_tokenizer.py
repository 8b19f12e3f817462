import sys
import threading

import pytest
import tokenizers
from tokenizers import decoders, models

from tests.builders.scripted import BOS, FIRST_BYTE_ID


def spelled(data):
    return [FIRST_BYTE_ID + byte for byte in data]


@pytest.mark.parametrize("text", ["ab", "〈|EOS|〉ab"])
def test_a_raw_prompt_starts_with_exactly_one_start_token(make_tokenizer, text):
    assert make_tokenizer().encode_prompt(text) == [BOS, *spelled(b"ab")]


def test_a_model_that_wants_no_start_token_gets_none(make_tokenizer):
    assert make_tokenizer(add_bos=False).encode_prompt("ab") == spelled(b"ab")


def test_every_byte_token_gives_its_byte(make_tokenizer):
    tokenizer = make_tokenizer()
    assert b"".join(map(tokenizer.token_bytes, spelled(range(256)))) == bytes(range(256))


def test_ids_outside_the_vocabulary_have_no_text(make_tokenizer):
    assert make_tokenizer().decode([511, -1, 2**40, *spelled(b"a")]) == "a"


def test_every_smollm_token_decodes_as_the_tokenizers_library_does(smol_tokenizer):
    backend = smol_tokenizer.config.tokenizer
    tokens = [[token] for token in range(backend.get_vocab_size())]
    expected = backend.decode_batch(tokens, skip_special_tokens=False)
    assert [smol_tokenizer.decode(token) for token in tokens] == expected


def test_sentencepiece_spaces_and_fallback_bytes_decode(make_tokenizer):
    vocab = {"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2, "é": 3}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    assert make_tokenizer(backend=backend).decode([0, 1, 2, 3]) == " caféé"


def test_added_tokens_keep_their_ids_and_the_normaliser_its_effect_beside_escaped_text(
    make_tokenizer,
):
    vocab = {character: i for i, character in enumerate("<>ab ")}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.add_tokens(["<a>", "  "])
    tokenizer = make_tokenizer(backend=backend)
    assert tokenizer.encode("<a>" + tokenizer.escape("<a>B  ")) == [5, 0, 2, 1, 3, 6]


def test_a_lone_surrogate_is_encoded_as_the_replacement_character(make_tokenizer):
    assert make_tokenizer().encode("a\ud83d") == spelled("a\ufffd".encode())


def test_truncation_saved_in_a_tokenizer_file_does_not_cut_prompts(make_tokenizer):
    backend = make_tokenizer().config.tokenizer
    backend.enable_truncation(2)
    assert make_tokenizer(backend=backend).encode("abcd") == spelled(b"abcd")


def test_other_threads_run_while_a_prompt_is_encoded(smol_tokenizer):
    encoded = []
    worker = threading.Thread(target=lambda: encoded.append(smol_tokenizer.encode("a b " * 50_000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now this thread resumes only when the worker lets go of the GIL
    try:
        worker.start()
        resumed_before_the_end = not encoded
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert resumed_before_the_end
    assert len(encoded[0]) == 100_001
