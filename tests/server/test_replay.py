"""A turn that comes back from a client must not end the cached prefix."""

import json

import pytest

from shoal.server.replay import Replay
from tests.builders.scripted import END_REPLY, LAGUNA_TEMPLATE
from tests.server.scripts import (
    CHAT_TOOLS,
    GREETING,
    HI,
    MESSAGES_TOOLS,
    RESPONSES_TOOLS,
    TWO_CALLS,
)


def extends(server, script):
    """Whether the last prompt starts with the one before it and the reply to that."""
    first, second = server.requests[-2:]
    expected = [*first.prompt, *server.ids(script), END_REPLY]
    return second.prompt[: len(expected)] == expected


def chat_turn(server, alter, opening=HI):
    reply = server.post("/v1/chat/completions", messages=HI, tools=CHAT_TOOLS).json()
    message = reply["choices"][0]["message"]
    alter(message)
    server.post("/v1/chat/completions", messages=[*opening, message, *HI], tools=CHAT_TOOLS)


def change_arguments(message, change):
    function = message["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(change(json.loads(function["arguments"])), indent=1)


@pytest.mark.parametrize(
    "alter",
    [
        lambda message: None,
        lambda message: message.pop("reasoning_content"),
        lambda message: message.update(content=message["content"] + "\n"),
        lambda message: message["tool_calls"][0].update(id="renamed"),
        lambda message: change_arguments(message, lambda old: dict(reversed(old.items()))),
    ],
    ids=["as it was", "no reasoning", "more white space", "another id", "reordered"],
)
def test_a_turn_that_means_the_same_gets_its_own_tokens_back(caller, alter):
    chat_turn(caller, alter)
    assert extends(caller, TWO_CALLS)


@pytest.mark.parametrize(
    "alter",
    [
        lambda message: message.update(content="EDITED"),
        lambda message: message.update(reasoning_content="EDITED"),
        lambda message: change_arguments(message, lambda old: old | {"id": "EDITED"}),
    ],
    ids=["text", "reasoning", "argument"],
)
def test_an_edited_turn_stays_edited(caller, alter):
    chat_turn(caller, alter)
    assert "EDITED" in caller.last_prompt


def test_reasoning_never_turns_up_in_another_conversation(caller):
    other = [{"role": "user", "content": "Someone else"}]
    chat_turn(caller, lambda message: message.pop("reasoning_content"), other)
    assert "I need two." not in caller.last_prompt


def test_a_template_that_replays_with_an_extra_newline_loses_nothing(serve):
    template = LAGUNA_TEMPLATE.replace("</tool_call>", "</tool_call>\\n")
    server = serve(TWO_CALLS, template=template)
    chat_turn(server, lambda message: message.update(content="EDITED"))
    assert "</tool_call>\n" in server.last_prompt
    chat_turn(server, lambda message: None)
    assert extends(server, TWO_CALLS)


def test_a_turn_is_restored_in_messages(caller):
    options = {"tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    content = caller.post("/v1/messages", messages=HI, **options).json()["content"]
    history = [*HI, {"role": "assistant", "content": content}, *HI]
    caller.post("/v1/messages", messages=history, **options)
    assert extends(caller, TWO_CALLS)


def test_a_turn_is_restored_in_responses(caller):
    output = caller.post("/v1/responses", input=HI, tools=RESPONSES_TOOLS).json()["output"]
    caller.post("/v1/responses", input=[*HI, *output, *HI], tools=RESPONSES_TOOLS)
    assert extends(caller, TWO_CALLS)


def test_every_turn_of_a_plain_chat_is_restored(talker):
    history = [*HI]
    for turn in range(3):
        reply = talker.post("/v1/chat/completions", messages=history).json()["choices"][0]
        history += [{"role": "assistant", "content": reply["message"]["content"]}, *HI]
        assert turn == 0 or extends(talker, GREETING)


def test_the_turn_unused_for_longest_is_forgotten_first(talker):
    replay = Replay(talker.llm.tokenizer, max_tokens=2500)

    def restore(*messages):
        return replay.restore(talker.llm.template.encode(messages), messages)

    def is_known(reply):
        return 511 in restore(*HI, reply, *HI)[0]

    a, b, c = ({"role": "assistant", "content": text} for text in "abc")
    _, place = restore(*HI)
    replay.remember(place, a, [511] * 1000)
    replay.remember(place, b, [511] * 1000)
    assert is_known(a)
    replay.remember(place, c, [511] * 1000)
    assert [is_known(reply) for reply in (a, b, c)] == [True, False, True]
