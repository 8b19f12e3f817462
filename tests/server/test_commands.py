"""`shoal serve` and `shoal launch`, as processes."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from shoal.server.app import bind
from tests.builders.scripted import write_scripted
from tests.server.harness import PATIENCE_S, frames
from tests.server.scripts import GREETING, HI, RAMBLE

SHOAL = [sys.executable, "-c", "from shoal.cli import main; main()"]


def shoal(*arguments, **environment):
    command, environment = [*SHOAL, *arguments], os.environ | environment
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
    )


def test_serve_warns_beyond_loopback_and_ends_its_streams_on_sigterm(network, tmp_path):
    if not network:
        pytest.skip("listening on every address is safe only in a network namespace")
    model = write_scripted(tmp_path, RAMBLE, endless=True, context=65536)
    flags = ["-m", str(model), "--device", "cpu", "--port", "0", "--host", "0.0.0.0"]
    with subprocess.Popen([*SHOAL, "serve", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Add --api-key" in process.stderr.readline()
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            url = f"http://127.0.0.1:{re.search(r':([0-9]+)', ready)[1]}/v1/messages"
            body = {"messages": HI, "stream": True}
            with httpx.stream("POST", url, json=body, timeout=PATIENCE_S) as response:
                events = frames(response)
                next(event for event in events if event["type"] == "content_block_delta")
                process.send_signal(signal.SIGTERM)
                *_, last = events
            assert "shutting down" in last["error"]["message"]
            assert process.wait(PATIENCE_S) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_a_port_in_use_is_reported_before_any_model_is_looked_for(talker):
    result = shoal("serve", "-m", "./missing", "--port", str(talker.port))
    assert result.returncode == 1
    assert f"Cannot listen on 127.0.0.1:{talker.port}" in result.stderr


def test_an_empty_key_does_not_open_the_server(network):
    assert "--api-key must be" in shoal("serve", "-m", "./missing", "--api-key", "").stderr


def test_help_imports_nothing_slow():
    code = "import sys, shoal.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "shoal.cli.serve" in modules.split()
    assert not {"torch", "triton", "fastapi", "pydantic", "llguidance"} & set(modules.split())


@pytest.fixture(scope="module")
def locked(serve):
    return serve(GREETING, api_key="sesame", context=4096)


@pytest.fixture
def launch(locked, tmp_path):
    """The arguments and environment that an agent is started with, from a stand-in for it."""

    def launch(agent):
        (tmp_path / "home").mkdir(exist_ok=True)
        report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (tmp_path / agent).write_text(f"#!{sys.executable}\n{report}")
        (tmp_path / agent).chmod(0o755)
        places = {"PATH": tmp_path, "HOME": tmp_path / "home", "XDG_CACHE_HOME": tmp_path / "cache"}
        environment = {name: str(path) for name, path in places.items()}
        flags = [agent, "--url", locked.url, "--api-key", "sesame"]
        started = json.loads(shoal("launch", *flags, "--", "-p", "a b", **environment).stdout)
        assert started[0][-2:] == ["-p", "a b"]
        assert list((tmp_path / "home").iterdir()) == []

        printed = shoal("launch", *flags, "--print", "--", "-p", "a b", **environment).stdout
        pasted = subprocess.check_output(["/bin/sh", "-c", printed], env=environment)
        arguments, variables = json.loads(pasted)
        assert arguments == started[0]
        return arguments[:-2], variables

    return launch


def test_claude_code_gets_the_address_key_and_window(launch, locked):
    _, environment = launch("claude")
    names = ["ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    assert [environment[name] for name in names] == [locked.url, "sesame", "4096"]


def test_codex_gets_them_as_toml(launch, locked):
    arguments, environment = launch("codex")
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], config["model_context_window"]) == (f"{locked.url}/v1", 4096)
    assert environment[provider["env_key"]] == "sesame"


def test_opencode_gets_them_as_json(launch, locked):
    provider = json.loads(launch("opencode")[1]["OPENCODE_CONFIG_CONTENT"])["provider"]["shoal"]
    assert (provider["options"]["baseURL"], provider["options"]["apiKey"]) == (
        f"{locked.url}/v1",
        "sesame",
    )
    assert provider["models"]["tiny"]["limit"]["context"] == 4096


def test_aider_gets_the_window_in_a_file_of_ours(launch):
    arguments, _ = launch("aider")
    file = Path(arguments[arguments.index("--model-metadata-file") + 1])
    assert json.loads(file.read_text())["openai/tiny"]["max_input_tokens"] == 4096


def test_launch_says_what_is_missing(locked, tmp_path):
    assert "npm install" in shoal("launch", "codex", PATH=str(tmp_path)).stderr
    assert "--api-key" in shoal("launch", "codex", "--print", "--url", locked.url).stderr
    with bind("127.0.0.1", 0) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "Start one" in shoal("launch", "codex", "--print", "--url", url).stderr
