"""Who may call the server, and how much they may send."""

import json
import socket
from contextlib import ExitStack

import anthropic
import openai
import pytest

from shoal.server import limits
from tests.server.harness import frames, wait_until
from tests.server.scripts import ANSWER, BODIES, GREETING, HI

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def locked(serve):
    return serve(GREETING, api_key="sesame")


def test_every_route_but_health_and_the_page_needs_the_key(locked):
    schema = locked.http.get("/openapi.json", headers={"x-api-key": "sesame"}).json()
    routes = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    routes += [("get", path) for path in ("/", "/page/chat.js", "/openapi.json", "/unknown")]
    open_to_all = {p for method, p in routes if locked.http.request(method, p).status_code != 401}
    assert open_to_all == {"/health", "/", "/page/chat.js"}


def test_both_packages_get_in_with_the_key_and_not_with_another(locked):
    for client, package in ((locked.openai, openai), (locked.anthropic, anthropic)):
        assert [model.id for model in client.models.list()] == ["tiny"]
        with pytest.raises(package.AuthenticationError):
            client.with_options(api_key="sesame2").models.list()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://elsewhere.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"host": "rebound.test:8000", "origin": "http://rebound.test:8000"}, 403),
        ({"host": "127.0.0.1.rebound.test"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_other_sites_pages_cannot_call(talker, headers, status):
    response = talker.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_with_a_key_the_server_answers_to_any_name(locked):
    headers = {"host": "box.test", "authorization": "bearer sesame"}
    assert locked.http.get("/v1/models", headers=headers).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(talker):
    with socket.create_connection(("127.0.0.1", talker.port)) as connection:
        head = (
            f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {16 * 2**20 + 1}\r\n\r\n"
        )
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_of_unstated_length_is_refused_too(talker, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    assert talker.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"[" * 65 + b"]" * 65, "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not JSON"),
        (b'"\xff"', "UTF-8"),
        (b"[]", "The body: "),
        (b"", "The body: "),
    ],
    ids=range(7),
)
def test_a_body_that_cannot_be_read_is_a_400(talker, body, named):
    response = talker.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_half_an_emoji_and_a_missing_content_type_are_forgiven(talker):
    body = json.dumps({"messages": [{"role": "user", "content": "🦀 cut \ud83e"}]})
    assert talker.http.post(CHAT, content=body).json()["choices"][0]["message"]["content"] == ANSWER
    assert "<user>🦀 cut \ufffd</user>" in talker.last_prompt


def test_a_huge_schema_is_refused_uncompiled(talker):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": list(range(50_000))}}}
    error = talker.post(CHAT, messages=HI, response_format=form).json()["error"]
    assert "the limit is 262,144" in error["message"]


def test_a_full_queue_refuses_at_once_and_then_recovers(serve, monkeypatch):
    talker = serve(GREETING)
    monkeypatch.setattr(limits, "MAX_REQUESTS", 1)
    with ExitStack() as streams:
        with talker.paused():
            waiting = streams.enter_context(talker.stream(CHAT, messages=HI))
            for path, body in BODIES.items():
                refusal = talker.post(path, **body)
                assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert talker.http.get("/health").status_code == 200
        assert list(frames(waiting))[-1]["choices"][0]["finish_reason"] == "stop"
    wait_until(lambda: talker.post(CHAT, messages=HI).status_code == 200)


def test_an_unknown_route_is_an_error_in_the_dialects_shape_and_never_a_redirect(talker):
    response = talker.post("/v1/messages/", messages=HI)
    assert (response.status_code, response.json()["error"]["type"]) == (404, "not_found_error")
    assert response.json()["type"] == "error"
