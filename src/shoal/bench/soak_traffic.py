"""The requests of `shoal bench soak`, and what a correct reply to each looks like."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

SHORTEST_TOKENS, LONGEST_TOKENS = 3000, 70_000  # of a conversation, where the context allows
LEAST_CONTEXT = 512
# Each kind of request, and how often it is drawn.
KINDS = {"short": 6, "conversation": 6, "grammar": 2, "logprobs": 2, "scoring": 1, "disconnect": 2}

_PATTERN = r"[a-z]{8,16}-[0-9]{4}"
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "open": {"type": "boolean"}},
    "required": ["colour", "open"],
    "additionalProperties": False,
}
_GRAMMAR_TOKENS = 400  # enough for a model that fills each gap in the JSON with white space


@dataclass
class Call:
    """One streamed request to /v1/completions."""

    kind: str
    body: dict[str, Any]
    leave_after: int | None = None  # hang up after this many frames of reply; 0 is during prefill


@dataclass
class Reply:
    text: str = ""
    logprobs: list[float | None] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)


def conversation_range(context: int) -> tuple[int, int]:
    """The least and the most tokens in a conversation's prompt."""
    longest = min(LONGEST_TOKENS, context * 7 // 8)
    return longest * SHORTEST_TOKENS // LONGEST_TOKENS, longest


class Script:
    """One client's requests. Prompts are drawn from the token ids in `stock`."""

    def __init__(self, seed: int, client: int, context: int, stock: Sequence[int]) -> None:
        self._random, self._stock = random.Random(f"{seed} {client}"), stock
        self._shortest, self._longest = conversation_range(context)
        self._reply_tokens = min(256, context // 32)
        self._first: str | None = list(KINDS)[client % len(KINDS)]  # so that any run has them all
        self._history: list[int] = []

    def next_call(self) -> Call:
        draw = self._random
        kind = self._first or draw.choices(list(KINDS), list(KINDS.values()))[0]
        self._first = None
        body: dict[str, Any] = {
            "prompt": self._tokens(8, min(200, self._longest // 8)),
            "max_tokens": draw.randint(self._reply_tokens // 4, self._reply_tokens),
            "temperature": draw.choice((0, 0.8)),
            "seed": draw.getrandbits(32),
            "ignore_eos": kind != "grammar",
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        leave_after = None
        if kind == "conversation":
            kind, body["prompt"] = self._next_turn()
        elif kind == "grammar":
            forms: list[dict[str, Any]] = [{"guided_regex": _PATTERN}, {"json_schema": _SCHEMA}]
            body |= draw.choice(forms) | {"max_tokens": _GRAMMAR_TOKENS}
        elif kind == "logprobs":
            body["logprobs"] = draw.choice((0, 5))
        elif kind == "scoring":
            prompt = self._tokens(8, self._shortest)
            body |= {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
        elif kind == "disconnect":
            leave_after = draw.choice((0, 1, 3))
            body["prompt"] = self._tokens(self._shortest, self._longest // 4)
            body["max_tokens"] = self._reply_tokens
        return Call(kind, body, leave_after)

    def answered(self, call: Call, reply: Reply, tokenize: Callable[[str], list[int]]) -> None:
        """A conversation goes on from the reply's text, as a real client's does."""
        if call.kind.startswith("conversation"):
            # Cut or filled to a known length, so that no later draw depends on the model.
            length = call.body["max_tokens"]
            tokens = tokenize(reply.text) if reply.text else []
            self._history = call.body["prompt"] + (tokens + [self._stock[0]] * length)[:length]

    def _next_turn(self) -> tuple[str, list[int]]:
        draw, history = self._random, self._history
        added = self._tokens(1, self._shortest)
        chance = draw.random()
        if not history or chance < 0.15 or len(history) + len(added) > self._longest:
            # Evenly spread on a logarithmic scale: most are short, and a few are very long.
            length = int(self._shortest * (self._longest / self._shortest) ** draw.random())
            return "conversation, new", self._tokens(length, length)
        if chance < 0.4:
            kept = draw.randint(max(self._shortest, len(history) // 2), len(history))
            return "conversation, branch", history[:kept] + added
        return "conversation, turn", history + added

    def _tokens(self, least: int, most: int) -> list[int]:
        return self._random.choices(self._stock, k=self._random.randint(least, most))


def fault_in(call: Call, reply: Reply) -> str | None:
    """What is wrong with a reply that was read to its end."""
    body = call.body
    read, written = reply.usage.get("prompt_tokens"), reply.usage.get("completion_tokens")
    if read != len(body["prompt"]):
        return f"The server counted {read} tokens in a prompt of {len(body['prompt'])}."
    if call.kind == "grammar":
        obeys = _fits_schema if "json_schema" in body else re.compile(_PATTERN).fullmatch
        return None if obeys(reply.text) else f"{reply.text!r:.200} breaks its grammar."
    if written != body["max_tokens"]:
        return f"The reply has {written} tokens, and {body['max_tokens']} were asked for."
    if "logprobs" in body:
        # Nothing predicts a prompt's first token, so it has no score.
        scores = reply.logprobs[1:] if body.get("echo") else reply.logprobs
        expected = written + (read - 1 if body.get("echo") else 0)
        valid = sum(score is not None and score <= 0 for score in scores)
        if not valid == len(scores) == expected:
            return f"{valid} of {len(scores)} log-probabilities are valid, and {expected} are due."
    return None


def _fits_schema(text: str) -> bool:
    allowed = [{"colour": c, "open": o} for c in ("red", "green") for o in (True, False)]
    try:
        return json.loads(text) in allowed
    except ValueError:
        return False
