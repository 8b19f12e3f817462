"""Puts the routes together behind the guard, and runs them on uvicorn."""

from __future__ import annotations

import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from shoal import __version__
from shoal.errors import ShoalError
from shoal.server import chat, completions, messages, responses, status
from shoal.server.errors import ApiError
from shoal.server.guard import Guard
from shoal.server.service import Service
from shoal.server.wire import error_response

# Python's 5 ms would make a 2 ms round wait that long whenever another thread reads a prompt.
_GIL_SWITCH_S = 0.0002
_SHUTDOWN_S = 3  # for clients to read their last frame
_IDLE_CONNECTION_S = 120  # longer than clients keep theirs, or they would send on a closing one


def create_app(service: Service, *, host: str, api_key: str | None) -> FastAPI:
    # The documentation pages are off because they load their scripts from elsewhere.
    app = FastAPI(
        title="shoal",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for module in (chat, completions, responses, messages, status):
        app.include_router(module.router, responses={"4XX": {"description": "Refused"}})
    for kind in (ApiError, ShoalError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, host=host, api_key=api_key)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = ApiError(400, _describe(error))
    elif isinstance(error, HTTPException):
        route = f"{request.method} {request.url.path:.80}"
        error = ApiError(
            error.status_code, f"{route}: {error.detail}. /openapi.json has the routes."
        )
    return error_response(ApiError.of(error), request.url.path)


def _describe(error: RequestValidationError) -> str:
    """Of the ways in which a body fits none of a union's types, the one that got furthest."""
    worst = max(error.errors(), key=lambda each: len(each["loc"]))
    # The location also names the types that were tried, which are ours and not the caller's.
    steps = [str(step) for step in worst["loc"][1:]]
    path = [s for s in steps if s not in ("str", "int", "bool") and s == s.lower() and "[" not in s]
    return f"{'.'.join(path) or 'The body':.200}: {worst['msg']}."


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a clash shows before the model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ShoalError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    """Runs the engine's thread for as long as it serves."""

    def __init__(
        self,
        service: Service,
        *,
        host: str = "127.0.0.1",
        api_key: str | None = None,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        config = uvicorn.Config(
            create_app(service, host=host, api_key=api_key),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        super().__init__(config)
        self._worker = service.worker
        self._on_ready = on_ready

    def run_until_signalled(self, listener: socket.socket) -> None:
        sys.setswitchinterval(_GIL_SWITCH_S)
        # uvicorn raises a signal again once it has shut down, and that should not kill us.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._worker.stop()  # first, or uvicorn would wait for every reply to finish
        await super().shutdown(sockets)
