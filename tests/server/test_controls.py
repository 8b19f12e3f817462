"""What the operator's flags change: who may call, defaults, the model's name, and unloading."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest

from shoal import SamplingParams, Settings
from shoal.errors import ShoalError
from shoal.server import worker
from shoal.server.service import Defaults
from shoal.server.sites import Sites
from tests.server.harness import PATIENCE_S, every_way, frames, wait_until
from tests.server.scripts import ANSWER, BODIES, GREETING, HI

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
EDITOR = "http://localhost:3000"


@pytest.fixture(scope="module")
def tuned(serve):
    return serve(
        GREETING,
        allow_origins=[f"{EDITOR}/", "vscode-webview://*", "HTTPS://App.test:443"],
        allow_hosts=["host.docker.internal", "*.lan.test"],
        name="coder",
        defaults=Defaults(SamplingParams(temperature=0.3, top_k=5, max_tokens=3), thinking=False),
    )


@pytest.mark.parametrize("origin", [EDITOR, "vscode-webview://1a2b", "https://app.test"])
def test_an_allowed_origin_gets_its_preflight_and_may_read_a_stream(tuned, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    preflight = tuned.http.options(CHAT, headers={"origin": origin, **asked})
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    reply = tuned.http.post(CHAT, json={"messages": HI, "stream": True}, headers={"origin": origin})
    assert list(frames(reply))[-1]["choices"][0]["finish_reason"] == "length"
    for response in (preflight, reply):
        assert response.headers["access-control-allow-origin"] == origin
        assert "Origin" in response.headers["vary"]


@pytest.mark.parametrize("method", ["OPTIONS", "POST"])
@pytest.mark.parametrize("origin", [f"{EDITOR}1", "http://app.test", "https://app.test.other.test"])
def test_another_origin_is_refused_with_the_flag_that_would_allow_it(tuned, method, origin):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    response = tuned.http.request(method, CHAT, json={"messages": HI}, headers=headers)
    assert response.status_code == 403
    assert f"--allow-origin '{origin}'" in response.json()["error"]["message"]
    assert "access-control-allow-origin" not in response.headers


def test_a_preflight_needs_no_key_and_the_page_can_read_that_its_request_does(serve):
    server = serve(GREETING, api_key="sesame", allow_origins=["*"])
    headers = {"origin": EDITOR, "access-control-request-method": "POST"}
    assert server.http.options(CHAT, headers=headers).status_code == 200
    refusal = server.http.post(CHAT, json={"messages": HI}, headers={"origin": EDITOR})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, EDITOR)


def test_only_allowed_host_names_are_answered_and_a_refusal_names_the_flag(tuned):
    def get(host):
        return tuned.http.get("/v1/models", headers={"host": host})

    for host in ("host.docker.internal:8000", "Box.lan.test.", "localhost"):
        assert get(host).status_code == 200
    for host in ("docker.internal", "lan.test", "box.lan.test.other.test"):
        assert f"--allow-host '{host}'" in get(f"{host}:8000").json()["error"]["message"]


@pytest.mark.parametrize(
    ("given", "flag"),
    [
        ({"origins": ["localhost:3000"]}, "--allow-origin"),
        ({"origins": [f"{EDITOR}/chat"]}, "--allow-origin"),
        ({"hosts": ["http://box.test"]}, "--allow-host"),
        ({"hosts": [""]}, "--allow-host"),
    ],
)
def test_a_site_that_could_never_match_is_refused_at_the_start(given, flag):
    with pytest.raises(ShoalError, match=flag):
        Sites(**given)


@pytest.mark.parametrize("path", BODIES)
def test_defaults_fill_in_only_what_a_request_leaves_unset(tuned, path):
    tuned.post(path, **BODIES[path], temperature=0)
    params = tuned.requests[-1].params
    assert (params.temperature, params.top_k, params.max_tokens) == (0, 5, 3)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("default", [False, True])
def test_default_thinking_gives_way_to_a_request(tuned, monkeypatch, path, default):
    monkeypatch.setattr(tuned.service, "defaults", Defaults(thinking=default))
    opposite = {"thinking": {"type": "disabled" if default else "adaptive"}}
    for asked, thinks in (({}, default), (opposite, not default)):
        tuned.post(path, **BODIES[path], **asked)
        assert tuned.last_prompt.endswith("<think>") == thinks


@every_way
@pytest.mark.parametrize("path", BODIES)
def test_a_limit_of_minus_one_lifts_the_default_and_replies_carry_the_name(tuned, stream, path):
    reply = tuned.ask(path, stream, **BODIES[path] | {"max_tokens": -1}, model="any")
    assert reply.text.endswith(ANSWER)
    assert set(reply.find("model")) == {"coder"}
    assert [model["id"] for model in tuned.http.get("/v1/models").json()["data"]] == ["coder"]


def is_loaded(server):
    return server.http.get("/status").json()["loaded"]


def test_collections_skip_what_a_server_loaded_until_it_is_unloaded():
    class Engine:
        pages_total, context = 1, 512

    llm = SimpleNamespace(engine=Engine(), settings=Settings("model"))
    llm.close = lambda: delattr(llm, "engine")
    llm.engine.cycle, engine, held = llm.engine, weakref.ref(llm.engine), worker.Worker(llm)
    try:
        held.own_process()
        assert not any(each is engine() for each in gc.get_objects())
        held._unload()
        held._loader.shutdown()
        assert engine() is None
    finally:
        gc.unfreeze()


def test_an_idle_model_is_freed_and_the_next_request_loads_it_again(serve, monkeypatch):
    server = serve(GREETING, idle_unload_s=0.05)
    load, release, engines = worker.LLM.__init__, threading.Event(), []

    def slow_load(llm, **settings):
        release.wait(PATIENCE_S)
        load(llm, **settings)
        engines.append(weakref.ref(llm.engine))

    monkeypatch.setattr(worker.LLM, "__init__", slow_load)
    wait_until(lambda: not is_loaded(server))
    for path in ("/health", "/metrics", "/v1/models"):
        assert server.http.get(path).status_code == 200
    assert server.post("/tokenize", messages=HI).status_code == 200
    assert not is_loaded(server)

    answers = []
    askers = [
        threading.Thread(
            target=lambda p=path: answers.append(server.ask(p, True, **BODIES[p]).text)
        )
        for path in (CHAT, MESSAGES)
    ]
    for asker in askers:
        asker.start()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    wait_until(lambda: len(server.service.worker._users) == 2)
    release.set()
    for asker in askers:
        asker.join(PATIENCE_S)
    assert answers == [ANSWER] * 2
    (engine,) = engines
    wait_until(lambda: engine() is None)

    def fail(llm, **settings):
        raise ShoalError("Another program holds the card.")

    monkeypatch.setattr(worker.LLM, "__init__", fail)
    reply = server.ask(CHAT, False, messages=HI)
    assert reply.status == 503 and reply.error.endswith("Another program holds the card.")
    monkeypatch.undo()
    assert server.ask(CHAT, False, messages=HI).text == ANSWER
