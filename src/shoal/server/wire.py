"""JSON and server-sent events as they go on the wire."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from shoal.server.errors import ApiError

# Escaping all but ASCII also protects clients that split a stream's lines at U+2028 or U+0085.
encode = json.JSONEncoder(separators=(",", ":")).encode


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content).encode()


class EventStream(StreamingResponse):
    """Once the headers are out, an error can only be told in a last frame, made by `failure`."""

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncIterator[str], failure: Callable[[ApiError], str]) -> None:
        async def guarded() -> AsyncIterator[str]:
            try:
                async for frame in frames:
                    if frame:
                        yield frame
            except Exception as error:
                yield failure(ApiError.of(error))

        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(guarded(), headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # `Guard` is the one that watches for a disconnect


def error_response(error: ApiError, path: str) -> Json:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return Json(error.for_path(path), error.status, headers)


def data(payload: dict[str, Any]) -> str:
    return f"data: {encode(payload)}\n\n"


def event(kind: str, **payload: Any) -> str:
    return f"event: {kind}\n{data({'type': kind, **payload})}"


def new_id() -> str:
    return secrets.token_hex(12)
