"""Reads the arguments of `LLM`'s methods into jobs, and refuses the wrong ones by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from shoal.chat.job import Job, Tool
from shoal.config import SamplingParams
from shoal.errors import ShoalError
from shoal.text.messages import Message, is_list
from shoal.token_ids import TokenIds

Prompt = str | Sequence[int]
Conversation = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any] | None
ResponseFormat = type[BaseModel] | Mapping[str, Any] | None

T = TypeVar("T")
U = TypeVar("U")

_STRUCTURED_OUTPUTS = {
    "json": ("schema", Mapping),
    "regex": ("regex", str),
    "choice": ("choices", list),
    "grammar": ("grammar", str),
}


def split_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they were given as a list."""
    prompt = _from_array(prompt)
    if is_list(prompt) and prompt and (isinstance(prompt[0], str) or _is_ids(prompt[0])):
        return list(prompt), True
    return [prompt], False


def split_conversations(messages: Any) -> tuple[list[Any], bool]:
    """The conversations, and whether they were given as a list."""
    if is_list(messages) and messages and is_list(messages[0]):
        return list(messages), True
    return [messages], False


def pair_with_params(prompts: Sequence[T], params: Params) -> list[tuple[T, Any]]:
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ShoalError(
            f"There are {len(prompts)} prompts and {len(each)} SamplingParams. "
            "Give one for each prompt, or one for all."
        )
    return list(zip(prompts, each, strict=True))


def map_naming_errors(function: Callable[[T], U], prompts: Sequence[T]) -> list[U]:
    """`function` of each prompt. An error says which prompt it is about."""
    results = []
    for index, prompt in enumerate(prompts):
        try:
            results.append(function(prompt))
        except Exception as error:
            name_prompt(error, index, len(prompts))
            raise
    return results


def name_prompt(error: Exception, index: int, count: int) -> None:
    """Add the prompt's place in its batch to an error, which keeps its class."""
    if count > 1 and isinstance(error, ShoalError):
        error.args = (f"The prompt at index {index} failed. {error}",)
    elif count > 1:
        error.add_note(f"Raised for the prompt at index {index}.")


def read_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if ids := TokenIds.if_plain(prompt):
        return ids
    if not _is_ids(prompt):
        raise ShoalError(
            f"The prompt is {prompt!r:.60}. Give text or a list of token ids; "
            "messages go to chat() or stream_chat()."
        )
    return [_from_array(token) for token in _from_array(prompt)]


def read_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise ShoalError(f"params is {params!r:.60}; it must be a SamplingParams.")
    return params or SamplingParams()


def chat_job(
    tools: Tools,
    tool_choice: ToolChoice,
    response_format: ResponseFormat,
    thinking_budget: int | None,
    options: Mapping[str, Any],
) -> Job:
    """The job that a call's conversations have in common: all but their messages and parameters."""
    variables = dict(options)
    # The template would take `temperature=0` as a variable, and ignore it.
    if misplaced := sorted(variables.keys() & SamplingParams.__dataclass_fields__.keys()):
        raise ShoalError(f"Give {misplaced[0]} inside SamplingParams({misplaced[0]}=...).")
    if thinking_budget is not None and (type(thinking_budget) is not int or thinking_budget < 0):
        raise ShoalError(f"thinking_budget is {thinking_budget!r:.40}. Give 0 or more tokens.")
    if tools and not is_list(tools):
        raise ShoalError("tools must be a list of tool definitions, each a JSON object.")
    declared = [Tool.from_definition(tool) for tool in tools or ()]
    if tool_choice is None:  # then the tools only go into the prompt, and nothing is enforced
        declared = [tool.model_copy(update={"strict": False}) for tool in declared]
    structured = _read_structured_outputs(variables.pop("structured_outputs", None))
    if (schema := _read_response_format(response_format)) is not None:
        if structured:
            raise ShoalError("response_format and structured_outputs are both given. Keep one.")
        structured = {"schema": schema}
    return Job(
        params=SamplingParams(),
        tools=declared,
        thinking_budget=thinking_budget,
        parallel_calls=variables.pop("parallel_tool_calls", None) is not False,
        continue_last=bool(variables.pop("continue_final_message", False)),
        variables=variables,
        **_read_tool_choice(tool_choice),
        **structured,
    )


def _read_tool_choice(choice: ToolChoice) -> dict[str, Any]:
    match choice:
        case None:
            return {}
        case "auto" | "none" | "required":
            return {"tool_choice": choice}
        case {"function": {"name": str(name)}}:
            return {"only_tool": name}
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            names = [Tool.from_definition(tool).name for tool in tools]
            return {"tool_choice": mode, "allowed_tools": names}
    raise ShoalError(
        f'tool_choice is {choice!r:.60}. Use "auto", "none", "required", or '
        '{"type": "function", "function": {"name": "the_tool"}}.'
    )


class _DeclaredFieldsOnly(GenerateJsonSchema):
    """Pydantic's schemas allow the keys that it would ignore, and a model can ramble on in them."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        written = super().model_schema(schema)
        return {"additionalProperties": False} | written if "properties" in written else written


def _read_response_format(form: ResponseFormat) -> Mapping[str, Any] | None:
    """The JSON schema of the answer, if it has one."""
    if isinstance(form, type) and issubclass(form, BaseModel):
        return form.model_json_schema(schema_generator=_DeclaredFieldsOnly)
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ShoalError(
        f'response_format is {form!r:.60}. Give a pydantic model, {{"type": "json_object"}}, or '
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )


def _read_structured_outputs(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and len(given) == 1:
        [(key, value)] = given.items()
        field, kind = _STRUCTURED_OUTPUTS.get(key, ("", ()))
        if isinstance(value, kind) and (kind is not list or all(type(v) is str for v in value)):
            return {field: value}
    raise ShoalError(
        f"structured_outputs is {given!r:.60}. Give one of json (a schema), regex, choice "
        '(a list of strings) or grammar, such as {"choice": ["yes", "no"]}.'
    )


def _from_array(value: Any) -> Any:
    """NumPy and PyTorch values as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_ids(value: Any) -> bool:
    value = _from_array(value)
    return _is_plain_ids(value) or (
        is_list(value) and all(type(_from_array(token)) is int for token in value)
    )


def _is_plain_ids(value: Any) -> bool:
    """The usual case, without a Python call for each of a long conversation's tokens."""
    return isinstance(value, list) and set(map(type, value)) <= {int}
