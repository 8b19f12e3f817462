"""Reads Laguna's tool calls while they stream, and turns their arguments into JSON.

    <tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value>...</tool_call>

The outer tags are control tokens and the inner ones ordinary text. A string value is raw and any
other is JSON, so only the tool's schema tells "3" from 3.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_KEY, CLOSE_KEY = "<arg_key>", "</arg_key>"
OPEN_VALUE, CLOSE_VALUE = "<arg_value>", "</arg_value>"

Schema = Mapping[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SUBSCHEMAS = 256  # references may form a cycle
_MAX_LITERAL_LENGTH = 10_000


class Parsed(NamedTuple):
    """Plain text, a call's name, a piece of its JSON arguments, or its end."""

    kind: Literal["text", "call", "arguments", "end"]
    text: str = ""


class ToolCallParser:
    """Joined up, what it yields does not depend on how the text was cut.

    A call that is cut off gets no "end", and its arguments are left as unfinished JSON.
    """

    def __init__(self, parameters: Mapping[str, Schema]) -> None:
        """`parameters` holds the schema of each tool's arguments, by the tool's name."""
        self._parameters = parameters
        self._state: Literal["gap", "text", "name", "between", "key", "pair", "value"] = "gap"
        self._held = ""
        self._called = False
        self._schema: Schema = {}
        self._key = ""
        self._types: set[str] = set()
        self._separator = ""

    @property
    def in_call(self) -> bool:
        return self._state not in ("gap", "text")

    def feed(self, text: str) -> Iterator[Parsed]:
        """Take ordinary text. Outer tags that are merely spelled out in it mean nothing."""
        self._held += text
        before = None
        while self._state != before:
            before = self._state
            yield from self._read()

    def feed_tag(self, tag: str) -> Iterator[Parsed]:
        """Take the control token `OPEN_CALL` or `CLOSE_CALL`."""
        if self._state == "value" or (tag == CLOSE_CALL and not self.in_call):
            yield from self.feed(tag)
            return
        if self._state == "name" and self._held.strip():
            yield from self.feed("\n")
        if self.in_call and self._state != "name":
            yield Parsed("arguments", "}")
            yield Parsed("end")
        self._state, self._held = "name" if tag == OPEN_CALL else "gap", ""

    def finish(self) -> Iterator[Parsed]:
        """Release what was held back, now that the reply is over."""
        if self._state == "gap" and self._held and not self._called:
            yield Parsed("text", self._held)
        elif self._state == "value" and self._types == {"string"} and self._held:
            yield Parsed("arguments", _quote(self._held)[1:-1])

    def _read(self) -> Iterator[Parsed]:
        match self._state:
            case "gap" if self._held.strip():  # white space around calls is only layout
                self._state = "text"
            case "text" if self._held:
                text, self._held = self._held, ""
                yield Parsed("text", text)
            case "name" if end := re.search(f"\n|{OPEN_KEY}", self._held.lstrip()):
                name, self._held = end.string[: end.start()].strip(), end.string[end.start() :]
                self._schema = self._parameters.get(name, {})
                self._state, self._separator, self._called = "between", "", True
                yield Parsed("call", name)
                yield Parsed("arguments", "{")
            case "between" if self._take(OPEN_KEY) is not None:
                self._state = "key"
            case "key" if (key := self._take(CLOSE_KEY)) is not None:
                self._state, self._key = "pair", key.strip()
            case "pair" if self._take(OPEN_VALUE) is not None:
                self._types = value_types(properties(self._schema).get(self._key), self._schema)
                opening = '"' if self._types == {"string"} else ""
                yield Parsed("arguments", f"{self._separator}{_quote(self._key)}:{opening}")
                self._state, self._separator = "value", ","
            case "value":
                yield from self._read_value()

    def _read_value(self) -> Iterator[Parsed]:
        is_string = self._types == {"string"}
        if (value := self._take(CLOSE_VALUE)) is not None:
            self._state = "between"
            yield Parsed(
                "arguments", _quote(value)[1:] if is_string else _typed(value, self._types)
            )
        elif is_string:
            tag = self._held.rfind("<")
            safe = tag if tag >= 0 and CLOSE_VALUE.startswith(self._held[tag:]) else len(self._held)
            value, self._held = self._held[:safe], self._held[safe:]
            if value:
                yield Parsed("arguments", _quote(value)[1:-1])

    def _take(self, tag: str) -> str | None:
        """Consume the held text up to and including `tag`, and return what came before it."""
        before, found, after = self._held.partition(tag)
        if not found:
            return None
        self._held = after
        return before


def properties(schema: Schema) -> Mapping[str, Any]:
    """The schemas of a tool's arguments, by name."""
    found: dict[str, Any] = {}
    for option in _alternatives(schema, schema):
        if isinstance(option.get("properties"), Mapping):
            found = {**option["properties"], **found}
    return found


def value_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that `schema` names, with integers as numbers; none if it does not say."""
    types: set[str] = set()
    for option in _alternatives(schema, root):
        named = option.get("type")
        types |= {t for t in (named if isinstance(named, list) else [named]) if isinstance(t, str)}
        values = [option["const"]] if "const" in option else option.get("enum")
        if isinstance(values, list):
            types |= {_JSON_TYPES[type(value)] for value in values}
    return {"number" if name == "integer" else name for name in types}


def _alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """A schema, and those it brings in by local reference or combination."""
    pending = [schema]
    for _ in range(_MAX_SUBSCHEMAS):
        if not pending:
            return
        if not isinstance(schema := pending.pop(), Mapping):
            continue
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]
        if isinstance(schema.get("$ref"), str):
            target: Any = root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            pending.append(target)


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a value that may be something other than a string."""
    try:
        try:
            value, encoded = json.loads(text), text.strip()
        except ValueError:
            # The model sometimes writes True, None or ['a'] where the schema rules out a string.
            if not types or "string" in types or len(text) > _MAX_LITERAL_LENGTH:
                raise
            encoded = json.dumps(ast.literal_eval(text.strip()))
            value = json.loads(encoded)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _quote(text)
    if isinstance(value, str) or ("string" in types and _JSON_TYPES[type(value)] not in types):
        return _quote(text)
    return encoded


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
