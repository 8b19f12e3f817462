"""How much one request may ask of the server, and the checks that refuse more."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from shoal.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_SCHEMA_BYTES = 256 * 2**10  # of the schemas that one request has enforced
MAX_REQUESTS = 128  # running and waiting
MAX_PROMPTS = 256  # in one completions request


def checked_json(body: bytes) -> bytes:
    """The body as JSON that any later code can hold, walk and encode."""
    too_deep = ApiError(400, f"The body is nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        value = json.loads(body.decode(), parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8: {error}.") from None
    if too_nested(value):
        raise too_deep
    if re.search(rb"\\u[dD][89a-fA-F]", body):
        # JavaScript clients cut long tool results in the middle of a surrogate pair. Refusing
        # that would refuse every later turn of the conversation too.
        return well_formed(json.dumps(value, ensure_ascii=False)).encode()
    return body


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


def check_schemas(*schemas: Mapping[str, Any] | None) -> None:
    if (size := sum(len(json.dumps(schema)) for schema in schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(
            400,
            f"The schemas to enforce take {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. "
            "Shorten them, or force one tool by name.",
        )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
