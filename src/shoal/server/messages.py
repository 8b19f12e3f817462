"""Anthropic Messages, which Claude Code speaks."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, NonNegativeInt

from shoal.server.answer import Event, Part
from shoal.server.errors import ApiError
from shoal.server.job import (
    Block,
    Content,
    ConversationBody,
    Job,
    Tool,
    ToolChoice,
    Turn,
    text_of,
    tool_call,
)
from shoal.server.service import Run, Served
from shoal.server.wire import EventStream, Json, encode, event

router = APIRouter()

# Claude Code's first system block. It changes between conversations, and would spoil every prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # clients drop thinking whose signature is empty
_CHOICES: dict[str, ToolChoice] = {"any": "required", "tool": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageBlock(Block):
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Content | dict[str, Any] = None


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[MessageBlock]

    def turns(self) -> Iterator[Turn]:
        blocks = (
            [MessageBlock(text=self.content)] if isinstance(self.content, str) else self.content
        )
        if self.role == "assistant":
            yield {
                "role": "assistant",
                "content": "".join(block.text or "" for block in blocks),
                "reasoning": "".join(block.thinking for block in blocks),
                "tool_calls": [
                    tool_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"
                ],
            }
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = result.content
            text = encode(content) if isinstance(content, dict) else text_of(content)
            yield {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}
        text = text_of([block for block in blocks if block.type != "tool_result"])
        if text or (self.role == "user" and not results):
            yield {"role": self.role, "content": text}


class MessagesTool(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # tools that Anthropic would run have none


class MessagesToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = False


class Thinking(BaseModel):
    type: str = "disabled"
    budget_tokens: NonNegativeInt | None = None


class OutputFormat(BaseModel):
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    messages: list[InputMessage] = Field(min_length=1)
    system: Content = None
    stop_sequences: list[str] | None = None
    thinking: Thinking | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None

    def job(self) -> Job:
        system = self.system
        if system and not isinstance(system, str):
            system = [b for b in system if not (b.text or "").startswith(_BILLING_HEADER)]
        turns = [{"role": "system", "content": text_of(system, "\n\n")}] if system else []
        turns += [turn for message in self.messages for turn in message.turns()]
        last = turns[-1] if turns else {}
        thinking, choice = self.thinking or Thinking(), self.tool_choice or MessagesToolChoice()
        budget, form = thinking.budget_tokens, self.output_config and self.output_config.format
        return Job(
            params=self.params(stop=self.stop_sequences or self.stop, logprobs=None),
            messages=turns,
            continue_last=last.get("role") == "assistant" and not last["tool_calls"],
            variables=self.variables(thinking.type != "disabled"),
            thinking_budget=self.thinking_budget if budget is None else budget,
            tools=[
                Tool(name=tool.name, description=tool.description, parameters=tool.input_schema)
                for tool in self.tools or ()
                if tool.input_schema is not None
            ],
            tool_choice=_CHOICES.get(choice.type, "auto"),
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=form.schema_ if form else None,
        )


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, service: Served) -> Response:
    return Json({"input_tokens": len(await service.prompt(body.job()))})


@router.post("/v1/messages")
async def messages(body: MessagesBody, service: Served) -> Response:
    run = await service.prepare(body.job())
    if body.stream:
        return EventStream(_stream(run), _failure_frame)
    await run.finish()
    # `input` must be an object, so a call that was cut off could only be shown patched up.
    content = [_block(part, part.text) for part in run.answer.parts if not part.cut_off]
    return Json(_message(run) | {"content": content} | _ending(run))


async def _stream(run: Run) -> AsyncIterator[str]:
    yield event("message_start", message=_message(run))
    async for events in run.steps():
        yield event("ping") if events is None else "".join(map(_frames, events))
    yield event("message_delta", delta=_ending(run), usage=_usage(run))
    yield event("message_stop")


def _frames(change: Event) -> str:
    part, index = change.part, change.part.index
    if change.kind == "open":
        return event("content_block_start", index=index, content_block=_block(part, ""))
    if change.kind == "add":
        kind, key = _DELTAS[part.kind]
        return event("content_block_delta", index=index, delta={"type": kind, key: change.text})
    stop = event("content_block_stop", index=index)
    if part.kind == "reasoning":
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return event("content_block_delta", index=index, delta=signature) + stop
    return "" if part.cut_off else stop  # clients run a tool as soon as its block stops


def _block(part: Part, text: str) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if part.kind == "text":
        return {"type": "text", "text": text}
    arguments = json.loads(text or "{}")
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": arguments}


def _message(run: Run) -> dict[str, Any]:
    return {
        "id": f"msg_{run.id}",
        "type": "message",
        "role": "assistant",
        "model": run.service.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(run),
    }


def _ending(run: Run) -> dict[str, Any]:
    reason, matched = run.answer.finish_reason, run.answer.generation.reply.stop_string
    if reason == "stop" and matched is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    names = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
    return {"stop_reason": names[reason], "stop_sequence": None}


def _usage(run: Run) -> dict[str, int]:
    usage = run.usage
    return {
        "input_tokens": usage.prompt - usage.cached,  # only this dialect leaves the cached out
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    }


def _failure_frame(error: ApiError) -> str:
    return event("error", error=error.for_anthropic()["error"])
