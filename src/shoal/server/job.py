"""The one request that every dialect is translated into, and the fields that they all share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from shoal.engine.params import SamplingParams
from shoal.errors import ShoalError
from shoal.text.tool_calls import Schema

ToolChoice = Literal["auto", "none", "required"]
Turn = dict[str, Any]  # a message in the shape of Chat Completions, with its content as a string


class Tool(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        function = {key: getattr(self, key) for key in Tool.model_fields}
        return {
            "type": "function",
            "function": {k: v for k, v in function.items() if v is not None},
        }


@dataclass(frozen=True, kw_only=True)
class Job:
    """A conversation to answer, or else a prompt to continue."""

    params: SamplingParams
    prompt: str | Sequence[int] = ""
    messages: Sequence[Turn] | None = None
    continue_last: bool = False  # finish the last message instead of answering it
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    thinking_budget: int | None = None
    tools: Sequence[Tool] = ()
    unlisted: Collection[str] = ()  # tools that the conversation itself introduces
    tool_choice: ToolChoice = "auto"
    only_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    schema: Schema | None = None  # of the answer

    def __post_init__(self) -> None:
        if self.must_call and not self.callable_tools:
            wanted = "a tool call" if self.only_tool is None else f"{self.only_tool!r:.80}"
            raise ShoalError(f"tool_choice asks for {wanted}, but tools has no such tool. Add it.")

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or self.only_tool is not None

    @property
    def callable_tools(self) -> dict[str, Schema]:
        """The schemas of their arguments, by name."""
        allowed = self.tools if self.tool_choice != "none" else ()
        return {t.name: t.parameters or {} for t in allowed if self.only_tool in (None, t.name)}


class Body(BaseModel):
    """What every dialect accepts. Unknown fields are ignored, since clients keep adding them."""

    model: str | None = Field(default=None, description="Any name: the server has one model.")
    stream: bool | None = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    ignore_eos: bool = False
    logprobs: int | None = None

    def params(self, **own_names: Any) -> SamplingParams:
        """`own_names` holds the values that a dialect spells differently."""
        shared = {name: getattr(self, name) for name in SamplingParams.__dataclass_fields__}
        return SamplingParams(**(shared | own_names))


class ConversationBody(Body):
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_budget: NonNegativeInt | None = None

    def variables(self, thinking: bool | None) -> dict[str, Any]:
        return {"enable_thinking": thinking, **(self.chat_template_kwargs or {})}


class Block(BaseModel):
    """One item of a message's content."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | Sequence[Block] | None


def text_of(content: Content, separator: str = "\n") -> str:
    """Refusing an image would refuse every later turn too, so the model is told of it instead."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = ((b.type, b.text if b.text is not None else b.refusal) for b in content)
    return separator.join(
        f"[{kind} left out: this model reads only text]" if text is None else text
        for kind, text in texts
    )


def tool_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def results_in_call_order(messages: Iterable[Turn]) -> list[Turn]:
    """The model sees no call ids: order is all that ties a result to its call."""
    ranked = []
    turn = 0
    places: dict[str | None, int] = {}
    for message in messages:
        if message["role"] == "tool":
            ranked.append(((turn, places.get(message.get("tool_call_id"), len(places))), message))
        else:
            turn += 1
            places = {call["id"]: i for i, call in enumerate(message.get("tool_calls") or ())}
            ranked.append(((turn, -1), message))
    return [message for _, message in sorted(ranked, key=lambda pair: pair[0])]
