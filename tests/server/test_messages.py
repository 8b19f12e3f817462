"""Messages, through the `anthropic` package."""

import json

import anthropic
import pytest

from tests.server.harness import frames
from tests.server.scripts import (
    ANSWER,
    CALLS,
    GREETING,
    HI,
    INSIDE_FIRST_ARGUMENT,
    MESSAGES_TOOLS,
    THOUGHT,
    VERDICT,
)

THINK = {"type": "adaptive"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def ask(server, messages=HI, **options):
        options = {"model": "any", "messages": messages, "max_tokens": 1000, **options}
        options["extra_body"] = {"temperature": 0}
        if request.param == "whole":
            message = server.anthropic.messages.create(**options)
            return type(message).model_validate(message.to_dict())
        with server.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def calls_of(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def test_thinking_comes_first_in_a_signed_block(ask, talker):
    message = ask(talker, thinking=THINK)
    thinking, text = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, ANSWER, "end_turn")
    assert thinking.signature
    assert message.usage.output_tokens == len(GREETING)


@pytest.mark.parametrize("options", [{}, {"thinking": {"type": "disabled"}}])
def test_there_is_no_thinking_unless_it_is_asked_for(ask, talker, options):
    assert [block.text for block in ask(talker, **options).content] == [ANSWER]


def test_budget_tokens_limits_the_thinking(ask, rambler):
    message = ask(rambler, thinking={"type": "enabled", "budget_tokens": 4}, max_tokens=10)
    assert message.content[0].thinking == "round and around round "
    assert message.stop_reason == "max_tokens"


def test_a_stop_sequence_is_named(ask, talker):
    message = ask(talker, stop_sequences=["never", " END"])
    assert message.content[0].text == "ok 🦀 好"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " END")


def test_count_tokens_agrees_with_usage(ask, talker):
    options = {"system": "Be brief.", "tools": MESSAGES_TOOLS}
    usage = ask(talker, **options).usage
    counted = talker.anthropic.messages.count_tokens(model="any", messages=HI, **options)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert counted.input_tokens == len(talker.requests[-1].prompt)


def test_a_tool_turn_goes_round_with_thinking_replayed_and_an_image_left_out(ask, caller):
    first = ask(caller, tools=MESSAGES_TOOLS, thinking=THINK)
    assert (calls_of(first), first.stop_reason) == (CALLS, "tool_use")

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ"}}
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": content}
        for block, content in zip(first.content[2:], ["written", [image]], strict=True)
    ]
    history = [
        {"role": "user", "content": "A question that this server never saw"},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "Go on"}]},
    ]
    assert ask(caller, history, tools=MESSAGES_TOOLS, thinking=THINK).content[1].text == "Done."
    assert "<think>I need two.</think>On it.<tool_call>write" in caller.last_prompt
    assert caller.last_prompt.endswith(
        "<tool_response>written</tool_response>\n"
        "<tool_response>[image left out: this model reads only text]</tool_response>\n"
        "<user>Go on</user>\n<assistant><think>"
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "vote"}])
def test_tool_choice_forces_a_call(ask, talker, choice):
    message = ask(talker, tools=[{"name": "vote", "input_schema": VERDICT}], tool_choice=choice)
    assert calls_of(message) in ([("vote", {"ok": False})], [("vote", {"ok": True})])


def test_an_output_format_is_enforced(ask, talker):
    message = ask(talker, output_config={"format": {"type": "json_schema", "schema": VERDICT}})
    assert json.loads(message.content[0].text) in ({"ok": False}, {"ok": True})


def test_a_last_message_from_the_assistant_is_continued(ask, talker):
    ask(talker, [*HI, {"role": "assistant", "content": "The answer is"}])
    assert talker.last_prompt.endswith("<assistant></think>The answer is")


def test_a_cut_off_call_is_never_shown_as_one_to_run(caller):
    body = {"messages": HI, "tools": MESSAGES_TOOLS, "max_tokens": INSIDE_FIRST_ARGUMENT}
    whole = caller.post("/v1/messages", **body).json()
    assert ([b["type"] for b in whole["content"]], whole["stop_reason"]) == (["text"], "max_tokens")
    with caller.stream("/v1/messages", **body) as response:
        events = list(frames(response))
    assert [e["index"] for e in events if e["type"] == "content_block_stop"] == [0]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_claude_codes_turns_each_extend_the_one_before(talker):
    history, prompts = [], []
    for turn in range(3):
        mark = {"cache_control": {"type": "ephemeral"}}
        system = [{"text": f"x-anthropic-billing-header: {turn}"}, {"text": "Be brief.", **mark}]
        question = {"role": "user", "content": [{"type": "text", "text": f"Question {turn}"}]}
        history += [question, {"role": "system", "content": f"Note {turn}"}]
        empty = {"role": "system", "content": []}
        body = {"system": system, "messages": [*history, empty], "thinking": THINK, "novelty": 1}
        reply = talker.post("/v1/messages?beta=true", **body).json()
        history.append({"role": "assistant", "content": reply["content"]})
        prompts.append(talker.last_prompt)
    assert prompts[0].endswith(
        "<system>Be brief.</system>\n<user>Question 0</user>\n<system>Note 0</system>\n"
        "<assistant><think>"
    )
    assert prompts[1].startswith(prompts[0])
    assert prompts[2].startswith(prompts[1])


def test_a_deferred_tool_is_shown_where_it_is_found_and_not_at_the_top(ask, talker):
    search = {"name": "search", "input_schema": {"type": "object"}}
    ask(talker, tools=[search])
    before = talker.last_prompt.removesuffix("</think>")

    vote = {"name": "vote", "input_schema": VERDICT, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "vote"}]
    call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    history = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    ask(talker, history, tools=[search, vote])
    assert talker.last_prompt.startswith(before)
    assert json.dumps(VERDICT) in talker.last_prompt.partition("<tool_response>")[2]


def test_an_overflow_has_the_wording_that_claude_code_compacts_on(ask, talker):
    with pytest.raises(
        anthropic.BadRequestError, match=r"too long: \d+ tokens > 2047 max"
    ) as caught:
        ask(talker, [{"role": "user", "content": "x" * 2048}])
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert caught.value.body["error"]["message"].startswith("prompt is too long: ")


def test_the_model_list_reads_in_this_dialect_too(talker):
    assert [model.display_name for model in talker.anthropic.models.list()] == ["tiny"]
