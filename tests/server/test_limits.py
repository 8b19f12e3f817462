"""No request harms the others: its work is bounded before it is done, and off the event loop.

How long each limit takes to reach is measured by `shoal bench limits`.
"""

import json
import threading
import time
from contextlib import ExitStack

import pytest
from pydantic import TypeAdapter, ValidationError
from safetensors.torch import load_file, save_file

from shoal import client
from shoal.server import limits, reading
from shoal.server.chat_body import ChatBody
from shoal.server.completions import CompletionsBody
from shoal.server.guard import Guard
from shoal.server.messages_body import MessagesBody
from shoal.server.responses_body import ResponsesBody
from shoal.text import template
from shoal.text.grammar import GrammarCompiler
from tests.builders.scripted import VOCAB, write_scripted
from tests.server.harness import PATIENCE_S, Reply, every_way, send_raw, serving, wait_until
from tests.server.scripts import ANSWER, BODIES, GREETING, HI

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
BODY_TYPES = dict(
    zip(BODIES, [ChatBody, CompletionsBody, ResponsesBody, MessagesBody], strict=True)
)

every_route = pytest.mark.parametrize("path", BODIES)


def upload(path, length=100):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n{{"


def is_closed(connection):
    try:
        return connection.recv(2**16) == b""
    except ConnectionResetError:
        return True


@every_way
@pytest.mark.parametrize(("path", "field"), [(COMPLETIONS, "prompt"), ("/detokenize", "tokens")])
def test_one_null_among_800_000_ids_gets_one_short_error(talker, stream, path, field):
    ids = "1," * 800_000
    content = f'{{"stream": {json.dumps(stream)}, "{field}": [{ids}null]}}'
    reply = Reply(talker.http.post(path, content=content))
    assert (reply.status, reply.error) == (400, f"{field}.800000: Input should be a valid integer.")


@pytest.mark.parametrize("body_type", BODY_TYPES.values())
def test_no_list_or_map_makes_an_error_for_each_bad_entry(body_type):
    adapter, bad = TypeAdapter(body_type), [[None]] * 300
    nests = [
        bad,
        [{"role": "user", "content": bad, "tool_calls": bad, "tools": bad, "output": bad}],
    ]
    for name in body_type.model_fields.keys() - {"logit_bias"}:
        for value in (*nests, dict.fromkeys(map(str, range(300)), bad), {"choice": bad}):
            try:
                adapter.validate_python({name: value})
            except ValidationError as error:
                assert error.error_count() < 12, name


@every_way
@pytest.mark.parametrize(
    ("path", "field", "entry", "count", "limit"),
    [
        (RESPONSES, "input", {"role": "assistant", "content": "a"}, 60_000, "32,768"),
        (CHAT, "messages", HI[0], 200_000, "500,000"),
        (MESSAGES, "messages", HI[0], 200_000, "500,000"),
        (CHAT, "tools", {"function": {"name": "a"}}, 20_000, "4,096"),
        (RESPONSES, "tools", {"name": "a"}, 20_000, "4,096"),
        (MESSAGES, "tools", {"name": "a"}, 20_000, "4,096"),
        (
            RESPONSES,
            "input",
            {"type": "additional_tools", "tools": [{"name": "a"}] * 4096},
            9,
            "32,768",
        ),
        (COMPLETIONS, "prompt", "a", 257, "256"),
    ],
    ids=range(8),
)
def test_a_list_past_its_limit_is_refused_with_the_limit(
    talker, stream, path, field, entry, count, limit
):
    head = json.dumps(BODIES[path] | {"stream": stream})[:-1]
    content = f'{head}, "{field}": [{",".join([json.dumps(entry)] * count)}]}}'
    reply = Reply(talker.http.post(path, content=content))
    assert reply.status == 400 and f"the limit is {limit}." in reply.error


@every_way
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_template_takes_1024_variables_and_no_more(talker, stream, path):
    def ask(count):
        variables = {f"v{i}": i for i in range(count)}
        return talker.ask(path, stream, **BODIES[path], chat_template_kwargs=variables)

    assert ask(1024).status == 200
    assert "1,025 entries in chat_template_kwargs, and the limit is 1,024." in ask(1025).error


@every_way
def test_a_tool_that_is_referred_to_1000_times_is_written_out_once(talker, stream):
    tool = {"name": "big", "description": "z" * 50_000, "input_schema": {}, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "big"}] * 1000
    turn = {"role": "user", "content": [{"type": "tool_result", "content": found}]}
    body = {"messages": [turn], "tools": [tool]}
    assert talker.ask(MESSAGES, stream, **body).error.startswith("prompt is too long")
    assert 50_000 < talker.post(f"{MESSAGES}/count_tokens", **body).json()["input_tokens"] < 100_000


@every_way
@every_route
def test_a_prompt_far_too_long_is_refused_after_a_part_is_tokenised(
    talker, monkeypatch, stream, path
):
    tokenizer, lengths = talker.llm.tokenizer, []
    encode = tokenizer._encode_part
    monkeypatch.setattr(tokenizer, "_encode_part", lambda t: lengths.append(len(t)) or encode(t))
    text = "So it goes. " * 100_000
    body = {"prompt": text} if path == COMPLETIONS else {"input": text}
    body["messages"] = [{"role": "user", "content": text}] if path in (CHAT, MESSAGES) else None
    error = talker.ask(path, stream, **body).error
    assert "too long" in error or "maximum context length" in error
    assert 0 < sum(lengths) < len(text) / 10


@every_route
@pytest.mark.parametrize("step", ["parse", "translate"])
def test_health_answers_while_a_body_is_being_read(talker, monkeypatch, path, step):
    translate = "jobs" if path == COMPLETIONS else "job"
    owner, name = (reading, "read") if step == "parse" else (BODY_TYPES[path], translate)
    work, entered, release = getattr(owner, name), threading.Event(), threading.Event()

    def slow(*arguments):
        entered.set()
        release.wait(2 * PATIENCE_S)
        return work(*arguments)

    monkeypatch.setattr(owner, name, slow)
    with talker.send(path, BODIES[path]) as connection:
        assert entered.wait(PATIENCE_S)
        assert talker.http.get("/health").status_code == 200
        release.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_stalled_uploads_take_no_place_in_the_queue(talker):
    with ExitStack() as stalled:
        for path in [CHAT, "/health"] * limits.MAX_REQUESTS:
            stalled.enter_context(send_raw(talker.port, upload(path)))
        for path, body in BODIES.items():
            for stream in (False, True):
                assert talker.ask(path, stream, **body).text.endswith(ANSWER)


def test_an_upload_without_the_key_is_refused_before_its_body(serve):
    locked = serve(GREETING, api_key="sesame")
    for path in (CHAT, "/health"):
        with send_raw(locked.port, upload(path)) as connection:
            assert connection.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize("sent", ["", "POST /v1/mess", "GET /health HTTP/1.1\r\nhost: local"])
def test_headers_have_a_deadline(talker, monkeypatch, sent):
    monkeypatch.setattr(limits, "HEADERS_DEADLINE_S", 0.05)
    with send_raw(talker.port, sent) as connection:
        assert is_closed(connection)


def test_a_body_has_a_deadline(talker, monkeypatch):
    monkeypatch.setattr(limits, "BODY_DEADLINE_S", 0.05)
    with send_raw(talker.port, upload(CHAT)) as connection, connection.makefile("rb") as reply:
        assert reply.read().startswith(b"HTTP/1.1 408")


def test_the_oldest_stalled_upload_gives_up_its_memory_to_a_whole_request(talker, monkeypatch):
    guards, admit = [], Guard._admit
    monkeypatch.setattr(Guard, "_admit", lambda own, *rest: guards.append(own) or admit(own, *rest))
    talker.http.get("/health")
    wait_until(lambda: guards[0]._held_bytes == 0)  # earlier tests' requests have ended
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1000)
    with send_raw(talker.port, upload(CHAT, 2000) + " " * 980) as stalled:
        wait_until(lambda: guards[0]._held_bytes > 980)
        assert talker.ask(CHAT, False, messages=HI).text == ANSWER
        assert stalled.recv(12) == b"HTTP/1.1 408"


def test_the_oldest_idle_connection_gives_way_to_a_new_one(talker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 4)
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(send_raw(talker.port, "")) for _ in range(8)]
        with talker.send(CHAT, BODIES[CHAT]) as newest:
            assert newest.recv(12) == b"HTTP/1.1 200"
        oldest.settimeout(limits.HEADERS_DEADLINE_S / 2)
        assert is_closed(oldest)


def test_a_client_that_reads_nothing_loses_its_place(rambler, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_DEADLINE_S", 0.05)
    monkeypatch.setattr(rambler.service, "model", "m" * 2**18)  # each frame has it, so buffers fill
    with rambler.send(CHAT, {"messages": HI, "stream": True}):
        wait_until(lambda: rambler.service.runs)
        wait_until(lambda: not rambler.service.runs)
        assert rambler.requests[-1].stats.completion_tokens < 10_000


def test_health_takes_head_and_fails_while_the_loop_is_stalled(talker, monkeypatch):
    monkeypatch.setattr(client, "STALL_S", 0.05)
    assert talker.http.head("/health").status_code == 200
    with talker.paused(), talker.stream(CHAT, messages=HI):
        wait_until(lambda: talker.http.head("/health").status_code == 503)
        assert talker.http.get("/health").json()["error"]["code"] == "stalled"
    wait_until(lambda: talker.http.get("/health").status_code == 200)


@pytest.fixture(scope="module")
def broken(network, tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("broken"), GREETING)
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"][100, 0] = float("nan")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with serving(folder, GREETING) as server:
        yield server


@every_way
@every_route
def test_one_nan_weight_fails_the_request_with_the_cause(broken, stream, path):
    reply = broken.ask(path, stream, **BODIES[path])
    assert reply.status == (200 if stream else 500) and "NaN" in reply.error


@every_way
def test_one_nan_weight_fails_an_echo_too(broken, stream):
    reply = broken.ask(COMPLETIONS, stream, prompt="Hi", echo=True, logprobs=1, max_tokens=0)
    assert "NaN" in reply.error


@every_way
@every_route
def test_forbidding_every_token_fails_that_request_alone(talker, stream, path):
    reply = talker.ask(path, stream, **BODIES[path], logit_bias=dict.fromkeys(range(VOCAB), "-inf"))
    assert reply.status == (200 if stream else 400) and "logit_bias" in reply.error
    assert talker.ask(path, stream, **BODIES[path]).text.endswith(ANSWER)


def schema_request(path, schema):
    shaped = {"type": "json_schema", "schema": schema}
    own = {RESPONSES: {"text": {"format": shaped}}, MESSAGES: {"output_format": shaped}}
    return BODIES[path] | own.get(path, {"response_format": shaped})


def forced_tool(path, schema):
    flat = {"name": "f", "input_schema" if path == MESSAGES else "parameters": schema}
    return BODIES[path] | {
        "tools": [{"function": flat} if path == CHAT else flat],
        "tool_choice": {"type": "any"} if path == MESSAGES else "required",
    }


@every_way
@every_route
def test_a_chain_of_4000_references_is_refused_and_the_server_lives(talker, stream, path):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(4000)}
    chain = {"$ref": "#/$defs/d0", "$defs": links | {"d4000": {"type": "string"}}}
    reply = talker.ask(path, stream, **schema_request(path, chain))
    assert reply.status == 400 and "more than 100 references" in reply.error
    assert talker.ask(path, stream, **BODIES[path]).text.endswith(ANSWER)


@every_way
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("count", "argument", "complaint"),
    [
        (900, lambda i: {"$ref": "#/$defs/d"}, "expand to more than"),
        (900, lambda i: {"$ref": "#/$defs/d", "minItems": i}, "expand to more than"),
        (5000, lambda i: {}, "at most 1,000"),
    ],
    ids=["alike", "distinct", "many"],
)
def test_a_forced_tool_does_not_copy_its_definitions_without_bound(
    roomy, stream, path, count, argument, complaint
):
    definitions = {"d": {"type": "array", "items": {"enum": [f"{i:06}" for i in range(12_000)]}}}
    arguments = {f"{i:x}": argument(i) for i in range(count)}
    body = forced_tool(path, {"properties": arguments, "$defs": definitions})
    reply = roomy.ask(path, stream, **body, max_tokens=1)
    assert reply.status == 400 and complaint in reply.error


@pytest.fixture(scope="module")
def roomy(serve):
    return serve(GREETING, context=2**18)


def test_clients_that_leave_end_the_compiling_of_their_schemas(talker, monkeypatch):
    started, ended = [], []

    def endless(compiler, *arguments, cancel):
        started.append(cancel)
        try:
            return compiler._children.call(time.sleep, 600, what="It", cancel=cancel)
        finally:
            ended.append(cancel)

    monkeypatch.setattr(GrammarCompiler, "_in_child", endless)
    wide = {"properties": {f"{i:x}": {} for i in range(18_000)}}
    with ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(talker.send(CHAT, schema_request(CHAT, wide)))
        wait_until(lambda: len(started) == 6)
        assert talker.ask(CHAT, False, **BODIES[CHAT]).text == ANSWER and not ended
    wait_until(lambda: len(ended) == 6)


@every_way
@pytest.mark.parametrize(
    ("runaway", "complaint"),
    [
        (
            "{% for a in s %}" * 3 + "{% endfor %}" * 3,
            "took more than",
        ),
        ("{{ 'a' | center(3000000000) }}", "ran out of memory"),
    ],
    ids=["loops", "center"],
)
def test_a_runaway_template_fails_its_request_alone(serve, monkeypatch, stream, runaway, complaint):
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.5)
    server = serve(GREETING, template=f"{{% if s %}}{runaway}{{% endif %}}<assistant></think>")
    for path in (CHAT, RESPONSES, MESSAGES):
        reply = server.ask(path, stream, **BODIES[path], chat_template_kwargs={"s": "a" * 9999})
        assert reply.status == 400 and complaint in reply.error
    assert server.ask(CHAT, stream, **BODIES[CHAT]).text == ANSWER
