"""Turns a conversation into the prompt that the model was trained on."""

from __future__ import annotations

import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import resources
from typing import Any, TypeVar

from shoal.errors import ShoalError
from shoal.isolated import Isolated
from shoal.text.messages import Message, is_list, normalise_messages
from shoal.text.sandbox import check_template, render_template, variable_names
from shoal.text.tokenizer import THINK_CLOSE, THINK_OPEN, Tokenizer
from shoal.text.tool_formats import choose_format

T = TypeVar("T")
Tool = Mapping[str, Any]

RENDER_SECONDS = 5.0
_MAX_NESTING = 128
_THINK_TAG = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")


class ChatTemplate:
    """The checkpoint's chat template, or ours where a Laguna checkpoint has none.

    It is rendered in a child process, and any thread may ask for that.
    """

    def __init__(self, tokenizer: Tokenizer, architecture: str) -> None:
        self._tokenizer = tokenizer
        self._children = Isolated()
        self.source = tokenizer.config.chat_template
        if self.source is None and architecture == "laguna":
            self.source = resources.files("shoal.text").joinpath("laguna.jinja").read_text("utf-8")
        self.tool_format = choose_format(self.source or "", tokenizer.control_ids)

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template shows the model the tools of a request."""
        return "tools" in variable_names(self.source or "")

    @cached_property
    def markup(self) -> frozenset[str]:
        """The tags that give a conversation its structure, and so belong in no answer."""
        tokenizer, source = self._tokenizer, self.source or ""
        return frozenset(
            tag
            for tag, token in tokenizer.control_ids.items()
            if token in tokenizer.config.stop_ids
            or tag in (THINK_OPEN, THINK_CLOSE)
            or (len(tag) > 4 and tag in source)  # Laguna also has tokens for parts of its tags
        )

    def check(self) -> None:
        """Raises if the template is missing, or is not valid Jinja."""
        self._in_child(check_template)

    def close(self) -> None:
        """End the idle child processes."""
        self._children.close()

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_last: bool = False,
        limit: int | None = None,
        cancel: threading.Event | None = None,
    ) -> list[int]:
        """The prompt for the next reply. Only the template can put control tokens in it.

        `variables` go to the template; one that is None, such as `enable_thinking`, is unset.
        With `continue_last` the prompt ends inside the last message, for the model to finish it.
        `limit` and `cancel` are those of `Tokenizer.encode`.
        """
        text = self._escaped(messages, tools, variables, continue_last, cancel)
        return self._tokenizer.encode_prompt(text, limit, cancel)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_last: bool = False,
    ) -> str:
        """The same prompt as text, for people to read."""
        return self._tokenizer.unescape(self._escaped(messages, tools, variables, continue_last))

    def _in_child(
        self, function: Callable[..., T], *arguments: object, cancel: threading.Event | None = None
    ) -> T:
        """Only now is the template needed: raw completions work whatever state it is in."""
        if self.source is None:
            raise ShoalError(
                "This model has no chat template, so it is probably a base model. Use its "
                "instruct version, or raw completions (--raw, LLM.generate, /v1/completions)."
            )
        return self._children.call(
            function,
            self.source,
            *arguments,
            what="The model's chat template",
            remedy="Shorten the chat, or use another template or raw completions (--raw).",
            seconds=RENDER_SECONDS,
            cancel=cancel,
        )

    def _escaped(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        variables: Mapping[str, Any] | None,
        continue_last: bool,
        cancel: threading.Event | None = None,
    ) -> str:
        if tools and not (is_list(tools) and all(isinstance(tool, Mapping) for tool in tools)):
            raise ShoalError("tools must be a list of tool definitions, each a JSON object.")
        turns = [self._escape_message(message) for message in normalise_messages(messages)]
        end_mark = secrets.token_hex(16)
        if continue_last:
            _mark_end(turns[-1], end_mark)
        if self.tool_format:
            turns = self.tool_format.adapt(turns, self.source or "")

        config = self._tokenizer.config
        named_ids = {"bos_token": config.bos_id, "eos_token": config.eos_id}
        given = {name: value for name, value in (variables or {}).items() if value is not None}
        values = {
            **{k: self._tokenizer.decode([v]) for k, v in named_ids.items() if v is not None},
            **config.template_defaults,
            "add_generation_prompt": not continue_last,
            **self._escape(given),
            "messages": turns,
            "tools": self._escape(tools) if tools else None,
        }
        if self.source is None or _is_plain(values):
            text = self._in_child(render_template, values, cancel=cancel)
        else:  # a Python caller's own objects, which another process may be unable to rebuild
            text = render_template(self.source, values)
        if continue_last and end_mark not in text:
            raise ShoalError(
                "The model's chat template does not show the last message, so it cannot be "
                "continued. Ask for a new reply instead."
            )
        return text.partition(end_mark)[0]

    def _escape_message(self, message: Message) -> dict[str, Any]:
        escaped: dict[str, Any] = self._escape(message)
        if message["role"] == "assistant":
            # Some clients replay reasoning inside the content, where templates look for its tags.
            parts = _THINK_TAG.split(message["content"])
            parts[::2] = map(self._tokenizer.escape, parts[::2])
            escaped["content"] = "".join(parts)
        return escaped

    def _escape(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if depth > _MAX_NESTING:
            raise ShoalError(f"A message or tool is nested over {_MAX_NESTING} deep. Flatten it.")
        if isinstance(value, Mapping):
            return {self._escape(k): self._escape(v, depth + 1) for k, v in value.items()}
        return [self._escape(item, depth + 1) for item in value] if is_list(value) else value


def _mark_end(turn: dict[str, Any], mark: str) -> None:
    """A turn that has only reasoning goes on from there, if the template shows reasoning."""
    if turn.get("tool_calls"):
        raise ShoalError(
            "The last message has tool calls, so it cannot be continued. Add their results."
        )
    if turn.get("reasoning") and not turn["content"]:
        turn["reasoning"] = turn["reasoning_content"] = turn["reasoning"] + mark
    turn["content"] += mark


def _is_plain(value: Any) -> bool:
    """Whether it is made only of JSON's types."""
    if type(value) is dict:
        return all(map(_is_plain, value)) and all(map(_is_plain, value.values()))
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)
