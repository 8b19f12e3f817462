"""The interactive chat of `shoal run`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from shoal.cli.terminal import note, show_error, write_aside
from shoal.errors import PromptTooLongError, ShoalError

if TYPE_CHECKING:
    from shoal.generation import Output
    from shoal.text.messages import Message

_FENCE = '"""'
_HELP = (
    f"Put several lines between {_FENCE} marks. Ctrl-C stops a reply, "
    "/clear starts again, and /exit or Ctrl-D leaves."
)


def converse(opening: list[Message], answer: Callable[[list[Message]], Output]) -> None:
    """`answer` shows the reply to a conversation, and returns as much of it as was written."""
    with suppress(ImportError):
        import readline  # gives input() editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted block is one message

    note(_HELP)
    history = list(opening)
    while (text := _read_message()) is not None:
        match text.strip():
            case "":
                continue
            case "/exit" | "/quit" | "/bye":
                return
            case "/help" | "/?":
                note(_HELP)
            case "/clear":
                history = list(opening)
            case _:
                history += _turn(history, text, answer)


def _turn(
    history: list[Message], text: str, answer: Callable[[list[Message]], Output]
) -> list[Message]:
    question = {"role": "user", "content": text}
    try:
        output = answer([*history, question])
    except ShoalError as error:
        show_error(error)
        if isinstance(error, PromptTooLongError):
            note("/clear forgets the conversation so far.")
        return []
    if not output.token_ids and output.finish_reason == "cancelled":
        return []
    return [question, {"role": "assistant", "content": output.text, "reasoning": output.reasoning}]


def _read_message() -> str | None:
    try:
        text = _read_line(">>> ")
        if not text.startswith(_FENCE):
            return text
        text = text.removeprefix(_FENCE)
        while not text.rstrip().endswith(_FENCE):
            text += "\n" + _read_line("... ")
        return text.rstrip().removesuffix(_FENCE).strip("\n")
    except EOFError:
        note("")
        return None


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    write_aside(prompt, "none")  # input() would put it among the redirected answers
    return input()
