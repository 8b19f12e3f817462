"""Finds the server for `shoal launch`, or runs one for as long as the agent does."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib import error, parse, request

from shoal.cli.defaults import CONFIG_VARIABLE
from shoal.cli.serve import KEY_VARIABLE
from shoal.cli.terminal import note, write_aside
from shoal.config import Settings
from shoal.errors import ShoalError
from shoal.remembered import cache_home

_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
_POLL_S = 0.1
_STOP_S = 30  # the server writes its disk cache as it stops
_PR_SET_PDEATHSIG = 1


class ServedModel(NamedTuple):
    name: str
    context: int
    supports_tools: bool


class _StillLoadingError(Exception):
    pass


def find_server(url: str, key: str | None, *, may_start: bool) -> ServedModel | None:
    """What `url` serves, once it has loaded. None if nothing listens and we may start a server."""
    waiting = False
    while True:
        try:
            return _ask(url, key)
        except _StillLoadingError:
            if not waiting:
                note(f"Waiting for {url} to load its model.")
            waiting = True
            time.sleep(_POLL_S)
        except ConnectionRefusedError as cause:
            address = parse.urlsplit(url)
            local = address.hostname in _THIS_MACHINE and address.scheme == "http"
            if may_start and local and not address.path:
                return None
            raise _no_server(url, cause) from None


@contextmanager
def started_server(
    url: str, key: str | None, settings: Settings, config: Path | None
) -> Iterator[ServedModel]:
    """Runs `shoal serve` at `url`. Its log is shown until it is ready, and then only kept."""
    address = parse.urlsplit(url)
    flags = vars(settings) | {"host": address.hostname, "port": address.port or 80}
    command = [sys.executable, "-P", "-m", "shoal", "serve"]
    command += [f"--{name.replace('_', '-')}={v}" for name, v in flags.items() if v is not None]
    variables = {KEY_VARIABLE: key, CONFIG_VARIABLE: config}
    log = cache_folder() / f"server-{flags['port']}.log"
    note(f"No server answers at {url}, so one is starting. Its log is {log}.")
    with log.open("wb") as output:
        server = subprocess.Popen(
            command,
            env=os.environ | {name: str(value) for name, value in variables.items() if value},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # out of reach of a Ctrl-C that is meant for the agent
            preexec_fn=_end_with_parent,
        )
    try:
        yield _wait_until_ready(server, url, key, log)
    finally:
        server.terminate()
        try:
            server.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def cache_folder() -> Path:
    folder = cache_home()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _end_with_parent() -> None:
    """Even a `launch` that is killed must not leave a server holding the GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _wait_until_ready(
    server: subprocess.Popen[bytes], url: str, key: str | None, log: Path
) -> ServedModel:
    with log.open(errors="replace") as lines:
        while server.poll() is None:
            try:
                return _ask(url, key)
            except (ConnectionRefusedError, _StillLoadingError, ShoalError):
                time.sleep(_POLL_S)  # a server that is busy loading may also time out
            finally:
                write_aside(lines.read())
        write_aside(lines.read())
    raise ShoalError(f"The server ended before it was ready. The cause is above, and in {log}.")


def _ask(url: str, key: str | None) -> ServedModel:
    try:
        query = request.Request(f"{url}/v1/models", headers={"authorization": f"Bearer {key}"})
        with request.build_opener(request.ProxyHandler({})).open(query, timeout=10) as response:
            model = json.load(response)["data"][0]
        tools = bool(model.get("supports_tools", True))
        return ServedModel(str(model["id"]), int(model["max_model_len"]), tools)
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as cause:
        reason = getattr(cause, "reason", cause)
        if isinstance(reason, ConnectionRefusedError):
            raise reason from None
        if isinstance(cause, error.HTTPError) and cause.code == 401:
            raise ShoalError(f"{url} wants its API key. Give it with --api-key.") from None
        if isinstance(cause, error.HTTPError) and cause.code == 503:
            raise _StillLoadingError from None
        raise _no_server(url, reason) from None


def _no_server(url: str, reason: object) -> ShoalError:
    return ShoalError(
        f"No shoal server answers at {url} ({reason}). "
        "Start one with shoal serve, or give its --url."
    )
