"""How much one request may ask of the server, and the checks that refuse more.

The limits on schemas and on the rendered prompt are in `shoal.text`, since `LLM` has them too.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from shoal.server.errors import ApiError

MAX_REQUESTS = 128  # running and waiting
MAX_HELD_BYTES = 256 * 2**20  # of all bodies together, the unfinished ones included
MAX_CONNECTIONS = 1024
MAX_HUGE_BODIES = 2  # that are held in parsed form at once; further ones wait

HEADERS_DEADLINE_S = 10.0
BODY_DEADLINE_S = 20.0  # which grows by a second for each `BODY_BYTES_PER_S` that has arrived
BODY_BYTES_PER_S = 64 * 2**10
UNREAD_DEADLINE_S = 60.0  # for a client that takes none of its response

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
# Parsing JSON holds the GIL, and two bytes of it can become an object of a hundred.
MAX_JSON_CONTAINERS = 200_000
MAX_JSON_STRINGS = 500_000
MAX_JSON_VALUES = 1_200_000

MAX_MESSAGES = 32_768
MAX_TOOLS = 4096
MAX_TOOL_DECLARATIONS = 32_768  # counting each time that a conversation declares one again
MAX_TEMPLATE_VARIABLES = 1024
MAX_NAME_LENGTH = 512  # of a tool or a namespace
MAX_PROMPTS = 256  # in one completions request, times `n`
MAX_N = 128
MAX_BIASES = 2**17  # entries of `logit_bias`, times the number of choices
MAX_ECHOED_LOGPROBS = 2**19  # prompt tokens, times one more than `logprobs`
MAX_TOKENS = 2**20  # in a batch of prompts, or to and from /tokenize and /detokenize

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!%s)|(?<!%s\\u[dD])[c-fC-F][0-9a-fA-F]{2})" % (_LOW, _HIGH)
)
_NOT_UTF8 = b"\xff"


def check_count(count: int, limit: int, what: str, remedy: str = "Send fewer.") -> None:
    if count > limit:
        raise ApiError(
            400, f"The request has {count:,} {what}, and the limit is {limit:,}. {remedy}"
        )


def parse_json(document: bytes, what: str = "The body") -> Any:
    """The value of a JSON document, if later code can hold, walk and encode it."""
    check_json_size([document])
    too_deep = ApiError(400, f"{what} is nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        text = _without_lone_surrogates(document).decode("utf-8-sig")
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"{what} is not JSON in UTF-8: {error}.") from None
    if too_nested(value):
        raise too_deep
    return value


def checked_json(body: bytes) -> bytes:
    """`body` once `parse_json` has accepted it, for a caller that will parse it again."""
    parse_json(body)
    return _without_lone_surrogates(body)


def check_json_size(documents: Iterable[bytes]) -> None:
    """Refuse JSON that has too many values in all, by counting its punctuation before parsing."""
    strings = containers = values = 0
    for document in documents:
        unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
        strings += unescaped.count(b'"') // 2
        check_count(strings, MAX_JSON_STRINGS, "JSON strings")
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        check_count(containers, MAX_JSON_CONTAINERS, "JSON objects and arrays")
        values += outside_strings.count(b",") + 1
        check_count(values, MAX_JSON_VALUES, "JSON values")


def too_nested(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = [child for c in containers for child in (c.values() if type(c) is dict else c)]
    return True


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each half of a surrogate pair that stands alone."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _without_lone_surrogates(document: bytes) -> bytes:
    """JavaScript clients cut long tool results in the middle of a surrogate pair. Refusing that
    would refuse every later turn of the conversation too, so each lone half becomes U+FFFD."""
    if _NOT_UTF8 in document:
        return document
    # With escaped backslashes out of the way, every backslash starts an escape.
    masked = document.replace(b"\\\\", _NOT_UTF8)
    return _LONE_SURROGATE.sub("\ufffd".encode(), masked).replace(_NOT_UTF8, b"\\\\")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
