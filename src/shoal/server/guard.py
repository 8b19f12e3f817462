"""What every request passes through: who may call, how much they may send, and hanging up."""

from __future__ import annotations

import asyncio
import ipaddress
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.server import limits
from shoal.server.errors import ApiError
from shoal.server.wire import error_response

_OPEN_PATHS = re.compile(r"/|/health|/page/[\w.]+")


class Guard:
    """ASGI middleware. `host` is the address that the server was told to listen on."""

    def __init__(self, app: ASGIApp, *, host: str, api_key: str | None) -> None:
        self._app = app
        self._names = {"localhost", host.lower()}
        self._api_key = api_key
        self._posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_site(request.headers)
            if not _OPEN_PATHS.fullmatch(scope["path"]):
                self._check_key(request.headers)
            if request.method == "POST":
                await self._post(request, send)
            else:
                await self._app(scope, receive, send)
        except ApiError as error:
            await error_response(error, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _post(self, request: Request, send: Send) -> None:
        if self._posts >= limits.MAX_REQUESTS:
            raise ApiError(
                429, f"The queue is full, at {limits.MAX_REQUESTS} requests. Try again shortly."
            )
        self._posts += 1
        try:
            body = await _read_json(request)
            # Plain `curl -d` calls its body a form. Other sites' forms are stopped by their origin.
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            await self._run_while_connected(request.scope, body, request.receive, send)
        finally:
            self._posts -= 1

    def _check_site(self, headers: Headers) -> None:
        """A page elsewhere gives itself away by its origin, or by a name rebound to our address."""
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        if not (self._api_key or name in self._names or _is_address(name)):
            raise ApiError(
                403,
                f"Requests for the host {name!r:.80} are refused. Use localhost or an IP address, "
                "or start the server with --api-key to reach it by any name.",
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError(
                403,
                f"Pages from {origin!r:.80} may not call this server. "
                "Use its own page, or call it from a program.",
            )

    def _check_key(self, headers: Headers) -> None:
        if not self._api_key:
            return
        bearer = re.sub(r"(?i)^bearer +", "", headers.get("authorization", ""))
        for offered in (bearer, headers.get("x-api-key", "")):
            if secrets.compare_digest(offered.encode("latin-1"), self._api_key.encode()):
                return
        raise ApiError(
            401,
            "The API key is missing or wrong. Send the server's --api-key as "
            "'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
            "invalid_api_key",
        )

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        """Cancel the handler when its client goes, whether it is streaming or not."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, inbox.get, send))

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            handler.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await handler
        except asyncio.CancelledError:
            if not watcher.done():
                raise
        finally:
            watcher.cancel()


async def _read_json(request: Request) -> bytes:
    too_large = ApiError(
        413, f"The body is over the limit of {limits.MAX_BODY_BYTES // 2**20} MiB. Send less."
    )
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise too_large
    return await asyncio.to_thread(limits.checked_json, bytes(body)) if body else b""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
