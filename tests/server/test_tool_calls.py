"""The tool-call parser alone."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.text.tool_calls import ToolCallParser

TAG = re.compile("(</?tool_call>)")


def parse(text, schema=None, cut=None):
    """The text and the calls. Outer tags go in as tokens, the rest `cut` characters at a time."""
    parser, parsed = ToolCallParser({"f": schema or {}}), []
    for piece in TAG.split(text):
        if TAG.fullmatch(piece):
            parsed += parser.feed_tag(piece)
        else:
            for part in re.findall(f"(?s).{{1,{cut or ''}}}", piece):
                parsed += parser.feed(part)
    said, calls = "", []
    for kind, piece in [*parsed, *parser.finish()]:
        if kind == "text":
            said += piece
        elif kind == "call":
            calls.append([piece, ""])
        else:
            calls[-1][1] = json.loads(calls[-1][1]) if kind == "end" else calls[-1][1] + piece
    return said, [tuple(call) for call in calls]


def call(value):
    return f"<tool_call>f<arg_key>x</arg_key><arg_value>{value}</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "10", "10"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "a<tool_call>b</tool_call></arg_", "a<tool_call>b</tool_call></arg_"),
        ({"type": "integer"}, " 10\n", 10),
        ({"type": "integer"}, "ten", "ten"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "10", "10"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/id"}, "10", "10"),
        ({"$ref": "#/properties/x"}, "10", 10),
        (None, '{"a": 1}', {"a": 1}),
        (None, "True", "True"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_decides_an_arguments_type(schema, written, expected):
    root = {"properties": {"x": schema}, "$defs": {"id": {"type": "string"}}}
    assert parse(call(written), root) == ("", [("f", {"x": expected})])


def test_the_newline_style_reads_like_the_compact_one():
    first = "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>\n"
    assert parse(f"\n{first}<tool_call>g\n</tool_call>\n") == ("", [("f", {"x": 1}), ("g", {})])


def test_a_call_that_is_only_spelled_out_is_text():
    assert list(ToolCallParser({}).feed(call("1"))) == [("text", call("1"))]


def test_a_call_that_is_cut_off_keeps_what_was_written_and_is_not_closed():
    text = "<tool_call>f<arg_key>x</arg_key><arg_value>a <"
    assert parse(text, {"properties": {"x": {"type": "string"}}}) == ("", [("f", '{"x":"a <')])


AWKWARD = st.sampled_from(
    ["<", "</arg_", "<arg_key>", "<tool_call>", "\n", " ", '"', "\\", "1", "🦀"]
)
STRINGS = st.lists(AWKWARD).map("".join)
VALUES = STRINGS | st.integers() | st.booleans() | st.lists(STRINGS, max_size=2)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(st.sampled_from("abc"), VALUES), st.integers(1, 12))
def test_arguments_come_back_exactly_however_the_text_is_cut(arguments, cut):
    strings = {key: {"type": "string"} for key, value in arguments.items() if type(value) is str}
    pairs = "".join(
        f"<arg_key>{k}</arg_key><arg_value>{v if k in strings else json.dumps(v)}</arg_value>"
        for k, v in arguments.items()
    )
    text = f" Sure.\n<tool_call>f{pairs}</tool_call>"
    assert parse(text, {"properties": strings}, cut) == (" Sure.\n", [("f", arguments)])
