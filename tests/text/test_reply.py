import random
import re

import pytest

from shoal.text.piece import Piece
from shoal.text.reply import Reply
from tests.builders.scripted import token_id

THINKING, NOT_THINKING = "<assistant><think>", "<assistant></think>"
CRAB = [bytes([byte]) for byte in "🦀".encode()]


@pytest.fixture
def run(make_tokenizer):
    """Feeds a script one token a round, and returns the reply and each round's pieces."""

    def run(script, prompt=NOT_THINKING, stops=(), chat=True):
        tokenizer = make_tokenizer(script)
        reply = Reply(tokenizer, tokenizer.encode(prompt), stops, chat=chat)
        rounds = [reply.feed([token_id(tokenizer.config.tokenizer, item)]) for item in script]
        return reply, [*rounds, reply.finish()]

    return run


def texts(rounds):
    return ["".join(piece.text for piece in pieces) for pieces in rounds]


def test_a_character_split_across_tokens_comes_out_whole(run):
    _, rounds = run(["ok ", *CRAB, b" \xe5", b"\xa5\xbd"])
    assert texts(rounds) == ["ok ", "", "", "", "🦀", " ", "好", ""]


def test_a_character_that_is_cut_off_is_left_out(run):
    reply, _ = run(["hm", *CRAB[:2], "</think>", "ok", *CRAB[:3]], THINKING)
    assert (reply.reasoning, reply.text) == ("hm", "ok")


def test_a_byte_that_belongs_to_no_character_is_marked(run):
    assert run(["a", b"\xff", "b"])[0].text == "a\ufffdb"


@pytest.mark.parametrize(
    ("prompt", "script", "reasoning", "answer"),
    [
        (THINKING, ["hm", "</think>", "Hi"], "hm", "Hi"),
        (THINKING + "\n", ["hm", "</think>", "Hi"], "hm", "Hi"),
        (THINKING, ["</think>", "Hi"], "", "Hi"),
        (THINKING, [" \n", "<think>", "\n", "hm\n", "</think>", "\n\n", "Hi"], "hm\n", "Hi"),
        (THINKING, ["hm", "</think>", "\n", "  ", "  x"], "hm", "    x"),
        (THINKING, ["cut", " off"], "cut off", ""),
        (THINKING, ["a", "</", "think>", "b"], "a</think>b", ""),
        (THINKING, ["hm", "</think>", "Use ", "</think>"], "hm", "Use </think>"),
        (NOT_THINKING, ["Hi"], "", "Hi"),
        (NOT_THINKING, ["\n", "</think>", "Hi"], "", "Hi"),
        (NOT_THINKING, ["<think>", "hm", "</think>", "Hi"], "hm", "Hi"),
        ("<think>old</think>a</assistant>" + THINKING, ["hm", "</think>", "Hi"], "hm", "Hi"),
        (NOT_THINKING + "A list:", ["\n", "1"], "", "\n1"),
    ],
)
def test_thinking_never_leaks_into_the_answer(run, prompt, script, reasoning, answer):
    reply, _ = run(script, prompt)
    assert (reply.reasoning, reply.text) == (reasoning, answer)


def test_a_raw_completion_keeps_its_think_tags(run):
    reply, _ = run(["\n", "hm", "</think>", "Hi"], THINKING, chat=False)
    assert (reply.reasoning, reply.text) == ("", "\nhm</think>Hi")


def test_reasoning_tokens_are_counted_with_their_closing_tag(run):
    assert run(["a", "b", "</think>", "c"], THINKING)[0].reasoning_tokens == 3


def test_stop_tokens_that_were_ignored_leave_no_text(run):
    assert run(["a", "</assistant>", "〈|EOS|〉", "b"])[0].text == "ab"


def test_no_part_of_a_stop_string_is_shown(run):
    reply, rounds = run(["a S", "T", "OP b", "c"], stops=["STOP"])
    assert texts(rounds) == ["a ", "", "", "", ""]
    assert (reply.stop_string, len(reply.token_ids)) == ("STOP", 3)


def test_held_text_is_released_as_soon_as_it_cannot_be_a_stop_string(run):
    reply, rounds = run(["a ST", "S", "x", "ST"], stops=["STOP"])
    assert texts(rounds) == ["a ", "ST", "Sx", "", "ST"]
    assert reply.stop_string is None


@pytest.mark.parametrize("script", [["abcd"], ["a", "b", "c", "d"]])
def test_the_stop_string_that_is_completed_first_wins(run, script):
    reply, _ = run(script, stops=["abcd", "bc"])
    assert (reply.text, reply.stop_string) == ("a", "bc")


def test_stop_strings_end_the_answer_and_not_the_thinking(run):
    reply, _ = run(["a.", "b", "</think>", "c.", "d"], THINKING, stops=["."])
    assert (reply.reasoning, reply.text) == ("a.b", "c")


def test_a_control_token_stays_one_piece_with_its_id_while_it_is_held(run):
    _, rounds = run(["<tool_", "call>", "<tool_call>", "f"], stops=[">>"])
    marked = [piece for pieces in rounds for piece in pieces if piece.control is not None]
    assert marked == [Piece("content", "<tool_call>", control=25)]


def test_pieces_say_whether_their_tokens_were_drafted(make_tokenizer):
    tokenizer = make_tokenizer()
    reply = Reply(tokenizer, tokenizer.encode(THINKING), chat=True)
    assert reply.feed(tokenizer.encode("hm</think>Hi?"), accepted=5) == [
        Piece("reasoning", "hm", drafted=True),
        Piece("content", "Hi", drafted=True),
        Piece("content", "?", drafted=False),
    ]


def test_however_tokens_fall_into_rounds_the_stream_equals_the_whole_reply(make_tokenizer):
    words = ["a", "b", "ab", " ", "\n", "ba\n", "<tool_call>"]
    characters = [CRAB, [b"a\xe5", b"\xa5\xbd"]]
    tokenizer = make_tokenizer([*words, *characters[1]])
    rng = random.Random(0)

    def section():
        units = rng.choices([[word] for word in words] + characters, k=rng.randrange(25))
        items = [item for unit in units for item in unit]
        tokens = [token_id(tokenizer.config.tokenizer, item) for item in items]
        text = tokenizer.config.tokenizer.decode(tokens, skip_special_tokens=False)
        return tokens, text.lstrip("\n")

    for _ in range(500):
        (thought, reasoning), (said, answer) = section(), section()
        reasoning = reasoning if reasoning.strip() else ""
        stops = rng.sample(["aba", "b\n", "🦀a", "好 ", "call>b", "aab"], rng.randrange(3))
        # The shortest prefix that ends in a stop string, less the longest such string.
        if ends := [answer.find(stop) + len(stop) for stop in stops if stop in answer]:
            answer = re.sub(f"({'|'.join(stops)})\\Z", "", answer[: min(ends)])
        tokens = [*thought, 19, *said]
        whole = Reply(tokenizer, [18], stops, chat=True)
        whole.feed(tokens)

        reply, pieces = Reply(tokenizer, [18], stops, chat=True), []
        while tokens:
            size = rng.randint(1, 9)
            pieces += reply.feed(tokens[:size], accepted=rng.randrange(size))
            tokens = tokens[size:]
        pieces += reply.finish()

        assert "".join(p.text for p in pieces if p.kind == "reasoning") == reasoning
        assert "".join(p.text for p in pieces if p.kind == "content") == answer
        assert (reply.reasoning, reply.text) == (reasoning, answer)
        assert reply.token_ids == whole.token_ids
        assert all(piece.text for piece in pieces)
