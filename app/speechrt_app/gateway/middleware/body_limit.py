"""Limits on request bodies, applied as they arrive."""

from __future__ import annotations

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechrt.errors import BusyError
from speechrt_app.gateway.errors import ApiError

#: A body of this size holds the largest clip in base64.
MAX_BODY_BYTES = 44 << 20
#: The bodies of all requests that have no response yet share this budget. Small bodies do not count against it.
_BUDGET_BYTES, _SMALL_BYTES = 256 << 20, 1 << 17
_BODY_SECONDS = 120
#: A JSON value takes many times its size once it is parsed, so the number of values is limited too.
MAX_JSON_MARKS = 20_000


def json_marks(text: bytes) -> int:
    """Counts commas and opening brackets, which bounds the number of JSON values without parsing them."""
    return sum(map(text.count, b",[{"))


class BodyLimitMiddleware:
    """Reads each HTTP body within limits of size, time and total memory, and then replays it to the route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._sizes: dict[object, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        key = object()
        messages: list[Message] = []

        async def replay() -> Message:
            return messages.pop(0) if messages else await receive()

        async def send_and_release(message: Message) -> None:
            self._sizes.pop(key, None)
            await send(message)

        try:
            messages += await self._read(key, Headers(scope=scope), receive)
            if messages[-1]["type"] != "http.disconnect":
                await self._app(scope, replay, send_and_release)
        finally:
            self._sizes.pop(key, None)

    async def _read(self, key: object, headers: Headers, receive: Receive) -> list[Message]:
        self._reserve(key, int(headers.get("content-length", 0)))
        is_form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        messages: list[Message] = []
        size = marks = 0
        give_up_at = time.monotonic() + _BODY_SECONDS
        while not messages or messages[-1].get("more_body"):
            try:
                messages.append(await asyncio.wait_for(receive(), give_up_at - time.monotonic()))
            except asyncio.TimeoutError:
                raise ApiError(f"the body took over {_BODY_SECONDS} s to come; send it again", status=408) from None
            body = messages[-1].get("body", b"")
            size += len(body)
            marks += 0 if is_form else json_marks(body)
            self._reserve(key, size)
            if marks > MAX_JSON_MARKS:
                raise ApiError("the body has more text or values than any request takes; shorten it", status=413)
        return messages

    def _reserve(self, key: object, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send a shorter clip", status=413)
        if size > self._sizes.get(key, _SMALL_BYTES):
            self._sizes[key] = size
            if sum(self._sizes.values()) > _BUDGET_BYTES:
                raise BusyError("too many uploads are in progress; send it again in a second")
