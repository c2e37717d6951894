"""Limits on request bodies, applied as they arrive."""

from __future__ import annotations

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechrt.errors import BusyError, SpeechError
from speechrt_app.gateway.errors import ApiError, error_response

#: The largest clip, in base64.
MAX_BODY_BYTES = 44 << 20
#: For the bodies of all requests that have no answer yet. Small ones are always let in.
_BUDGET_BYTES, _SMALL_BYTES = 256 << 20, 1 << 17
_BODY_SECONDS = 120
#: Parsed, each of a JSON body's values takes many times its bytes.
MAX_JSON_MARKS = 20_000


def json_marks(text: bytes) -> int:
    return sum(map(text.count, b",[{"))


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._sizes: dict[object, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        key = object()
        parts: list[Message] = []

        async def replay() -> Message:
            return parts.pop(0) if parts else await receive()

        async def send_and_release(message: Message) -> None:
            self._sizes.pop(key, None)
            await send(message)

        try:
            try:
                parts += await self._read(key, Headers(scope=scope), receive)
            except SpeechError as error:
                return await (await error_response(None, error))(scope, receive, send)
            if parts[-1]["type"] != "http.disconnect":
                await self._app(scope, replay, send_and_release)
        finally:
            self._sizes.pop(key, None)

    async def _read(self, key: object, headers: Headers, receive: Receive) -> list[Message]:
        self._reserve(key, int(headers.get("content-length", 0)))
        is_form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        parts: list[Message] = []
        size, marks, give_up_at = 0, 0, time.monotonic() + _BODY_SECONDS
        while not parts or parts[-1].get("more_body"):
            try:
                parts.append(await asyncio.wait_for(receive(), give_up_at - time.monotonic()))
            except asyncio.TimeoutError:
                raise ApiError(f"the body took over {_BODY_SECONDS} s to come; send it again", status=408) from None
            body = parts[-1].get("body", b"")
            size, marks = size + len(body), marks + (0 if is_form else json_marks(body))
            self._reserve(key, size)
            if marks > MAX_JSON_MARKS:
                raise ApiError("the body has more text or values than any request takes; shorten it", status=413)
        return parts

    def _reserve(self, key: object, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(f"the body is over {MAX_BODY_BYTES >> 20} MiB; send a shorter clip", status=413)
        if size > self._sizes.get(key, _SMALL_BYTES):
            self._sizes[key] = size
            if sum(self._sizes.values()) > _BUDGET_BYTES:
                raise BusyError("too many uploads are in progress; send it again in a second")
