"""Puts the routes together behind the guard, and runs them on uvicorn."""

from __future__ import annotations

import asyncio
import ctypes
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from shoal import __version__
from shoal.errors import ShoalError
from shoal.server import chat, completions, limits, messages, page_routes, responses, status
from shoal.server.connection import Connection
from shoal.server.errors import ApiError
from shoal.server.guard import Guard
from shoal.server.reading import describe
from shoal.server.service import Service
from shoal.server.signals import interrupt, on_stop_signal
from shoal.server.sites import Sites
from shoal.server.wire import error_response

# Python's 5 ms would make a 2 ms round wait that long whenever another thread reads a prompt.
_GIL_SWITCH_S = 0.0002
_SHUTDOWN_S = 2  # for clients to read their last frame
_IDLE_CONNECTION_S = 120  # longer than clients keep theirs, or they would send on a closing one
_BACKLOG = 1024
_M_ARENA_MAX = -8  # from malloc.h


def create_app(
    service: Service | None, *, host: str, api_key: str | None, sites: Sites | None = None
) -> FastAPI:
    """Until `app.state.service` is set, the routes that need it answer 503."""
    # The documentation pages are off because they load their scripts from elsewhere.
    app = FastAPI(
        title="shoal",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    app.state.huge_bodies = asyncio.Semaphore(limits.MAX_HUGE_BODIES)
    for module in (chat, completions, responses, messages, status, page_routes):
        app.include_router(module.router, responses={"4XX": {"description": "Refused"}})
    for kind in (ApiError, ShoalError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, host=host, api_key=api_key, sites=sites)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = ApiError(400, describe(list(error.errors())))
    elif isinstance(error, HTTPException):
        route = f"{request.method} {request.url.path:.80}"
        error = ApiError(
            error.status_code, f"{route}: {error.detail}. /openapi.json has the routes."
        )
    return error_response(ApiError.of(error), request.url.path)


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a clash shows before the model is loaded."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)  # with SO_REUSEADDR, two sockets can bind but only one can listen
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", None) or error
        raise ShoalError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    """Serves `service`, or else the one that `load_and_run` loads. `on_ready` is called once."""

    def __init__(
        self,
        service: Service | None,
        *,
        host: str = "127.0.0.1",
        api_key: str | None = None,
        sites: Sites | None = None,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        app = create_app(service, host=host, api_key=api_key, sites=sites)
        config = uvicorn.Config(
            app,
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        super().__init__(config)
        self._state = app.state
        self._on_ready = on_ready
        self._listening = threading.Event()

    def run_until_signalled(self, listener: socket.socket) -> None:
        _prepare_process()
        on_stop_signal(self.handle_exit)
        self.run([listener])

    def load_and_run(
        self, listener: socket.socket, loading: AbstractContextManager[Service]
    ) -> None:
        """Answer 503 from another thread while this one loads the model. Ends at a signal."""

        def on_signal(number: int, frame: FrameType | None) -> None:
            interrupts_loading = self._state.service is None and not self.should_exit
            self.handle_exit(number, frame)
            if interrupts_loading:
                interrupt(number, frame)

        def run() -> None:
            try:
                self.run([listener])
            finally:
                self._listening.set()

        _prepare_process()
        on_stop_signal(on_signal)
        thread = threading.Thread(target=run, name="http", daemon=True)
        thread.start()
        try:
            self._listening.wait()
            with loading as service:
                service.worker.own_process()
                self._state.service = service
                self._loop.call_soon_threadsafe(self._start_serving)
                while thread.is_alive():
                    thread.join(0.5)  # Python runs signal handlers here, between the waits
        finally:
            self.should_exit = True
            thread.join()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().startup(sockets)
        if self._state.service:
            self._start_serving()
        self._listening.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._state.service:
            await self._state.service.worker.stop()  # or uvicorn would wait for every reply
        # A hang-up ends a handler quietly. uvicorn's own deadline would log a traceback for each.
        self._loop.call_later(_SHUTDOWN_S, self._hang_up)
        await super().shutdown(sockets)
        self._hang_up()  # a second Ctrl-C skips the wait
        while self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)

    def _start_serving(self) -> None:
        self._state.service.worker.start()
        self._on_ready()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.transport.abort()


def _prepare_process() -> None:
    sys.setswitchinterval(_GIL_SWITCH_S)
    if sys.platform == "linux":
        # glibc would give each thread a heap of its own, and each heap would keep the memory of
        # the largest request that its thread had read.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    if sys.platform == "win32":
        return
    import resource

    # The usual limit of 1,024 open files would be reached before our own on connections.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * (limits.MAX_CONNECTIONS + _BACKLOG)
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )
