"""Brings the messages that clients send into the one shape that chat templates understand."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.errors import ShoalError

Message = Mapping[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_KEYS = ("reasoning", "reasoning_content")


def normalise_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Templates silently drop unknown roles and content that is not a string; this never does."""
    if not is_list(messages) or not messages:
        raise ShoalError(
            'A chat needs a list of one or more messages, such as [{"role": "user", '
            '"content": "Hi"}].'
        )
    return [_normalise(message, f"messages[{i}]") for i, message in enumerate(messages)]


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _normalise(message: Message, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ShoalError(f"{where} is {message!r:.40}; it must have a role and content.")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ShoalError(f"{where} has the role {role!r:.40}. Use one of: {', '.join(_ROLES)}.")

    # Templates ask whether a key is present, so an empty one must not be.
    result = {key: value for key, value in message.items() if value is not None}
    result |= {"role": _ROLES[role], "content": _flatten(message.get("content"), where)}
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        result |= dict.fromkeys(_REASONING_KEYS, _flatten(reasoning, where))
    if calls := result.pop("tool_calls", None):
        if not is_list(calls):
            raise ShoalError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_normalise_call(call, where) for call in calls]
    return result


def _flatten(content: Any, where: str) -> str:
    if content is None:
        return ""
    return "\n".join(_text_of(part, where) for part in (content if is_list(content) else [content]))


def _text_of(part: Any, where: str) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise ShoalError(
            f"{where} has content of type {kind!r:.40}, and this model reads only text. "
            "Give a string or a list of text parts."
        )
    return text


def _normalise_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ShoalError(f"{where} has a tool call with no function name.")
    arguments = _parse_arguments(function.get("arguments"))
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _parse_arguments(arguments: Any) -> Mapping[str, Any]:
    parsed = arguments or {}
    if isinstance(parsed, str):
        try:
            parsed = json.loads(parsed)
        except (ValueError, RecursionError):
            parsed = None
    # Clients send back calls that a token limit cut off, and the conversation has to go on.
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}
