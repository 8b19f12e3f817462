import gzip
import json
from decimal import Decimal

import pytest

from shoal import ShoalError
from shoal.bench import prompts
from shoal.bench.prompts import final_number, read_prompts

TEXTS = ["Café au lait?", "One\u2028line,\r\n  two"]
RECORDS = [{"prompt": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_prompts(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(LINES.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(LINES.replace("\n", end).encode() for end in ("\r\n", "\r", "\n \n", ",\n", "\n\ufeff")),
        LINES.rstrip().encode(),
        f"```jsonl\n# Mine\n{LINES}// no more\n```".encode(),
        LINES.replace("prompt", "Prompt").encode(),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps(RECORDS, indent=2).encode(),
        json.dumps(TEXTS).encode(),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=lambda content: str(len(content)),
)
def test_the_same_prompts_are_read_however_the_file_was_saved(read, content):
    assert [prompt.text for prompt in read(content)] == TEXTS


def test_a_windows_file_is_read_with_a_warning(read, caplog):
    assert read('{"prompt": "Janet’s café"}'.encode("cp1252"))[0].text == "Janet’s café"
    assert "Windows-1252" in caplog.text


def test_humaneval_code_is_put_as_a_request_and_kept_whole_for_raw_use(read):
    code = '\n\ndef one():\n    """Give 1."""\n'
    record = {"task_id": "HumanEval/7", "prompt": code, "entry_point": "one", "test": "assert 1"}
    [prompt] = read(record)
    assert (prompt.name, prompt.text, prompt.answer) == ("HumanEval/7", code, None)
    assert prompt.messages[0]["content"] == (
        'Complete this Python function.\n\n```python\ndef one():\n    """Give 1."""\n```'
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("2 * 600 = <<2*600=1200>>1200\n#### 1,200", 1200), (7, 7), ("-3", -3), ("Route 66", None)],
)
def test_an_answer_is_kept_for_scoring_where_it_is_a_number(read, answer, expected):
    [prompt] = read({"question": "How many?", "answer": answer})
    assert (prompt.name, prompt.text, prompt.answer) == ("line 1", "How many?", expected)


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"turns": ["Hi", "And then?"]}, "Hi"),
        ({"instruction": "Translate.", "input": "Hi", "output": "Hej"}, "Translate.\n\nHi"),
        ({"prompt": None, "text": "Hi"}, "Hi"),
        ({"messages": [USER, REPLY]}, "Hi"),
        ({"prompt": [USER]}, "Hi"),
        ([USER, REPLY], "Hi"),
    ],
)
def test_other_layouts_give_what_the_user_asked(read, record, asked):
    [prompt] = read(record)
    assert [(m["role"], m["content"]) for m in prompt.messages] == [("user", asked)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b" \n", "There are none"),
        (b'"a"\n\n{"prompt": "cut', "Line 3 does not start valid JSON"),
        (b"Write a haiku.", "one JSON object a line"),
        (b'"a"\r\n{"query": "b"}', "Line 2: the fields with a value are 'query'"),
        (["a", {"prompt": 5}], "Item 2: prompt is 5"),
        ({"prompt": " "}, "must be some text"),
        (b"42", "42 is not a prompt"),
        ({"messages": [REPLY]}, "no message to answer"),
        ('"a"\n"Привет"'.encode("cp1251"), "Line 2 is not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "ended before"),
        (b"[" * 100_000, "valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_place(read, content, complaint):
    with pytest.raises(ShoalError, match=rf"prompts\.jsonl.*{complaint}"):
        read(content)


def test_the_size_limit_applies_after_unzipping(read, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ShoalError, match="over 1 MiB"):
        read(gzip.compress(b" " * 2**21))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 boxes cost $1,250.50.", "1250.5"),
        ("#### 18\nThat took 2 steps.", "18"),
        ("#### Step one\nIt falls to -4.", "-4"),
        ("#### 1. Add them\nThat makes 9.", "9"),
        ("The rest is 10-3", "3"),
        ("So \\boxed{72}.", "72"),
    ],
)
def test_the_final_number_of_a_reply_is_its_answer(text, number):
    assert final_number(text) == Decimal(number)
