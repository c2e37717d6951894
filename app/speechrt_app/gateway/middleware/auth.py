"""What every request passes first: its id and log line, and the checks that need no body."""

from __future__ import annotations

import hmac
import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechrt.errors import SpeechError
from speechrt_app.gateway.errors import ApiError, error_response
from speechrt_app.gateway.service import Service

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_OPEN_PATHS = re.compile(r"/|/page/.*|/health/(?:live|ready)")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._status = app, service.status
        self._keys = [key.encode() for key in service.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers, started_at, status = Headers(scope=scope), time.monotonic(), 0
        given = headers.get("x-request-id", "")
        request_id = scope["state"]["request_id"] = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"].endswith(("response.start", "accept")):
                status = message.get("status", 101)
                message["headers"] = [*message.get("headers", []), (b"x-request-id", request_id.encode())]
                if self._status.phase == "draining" and scope["type"] == "http":
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        is_probe, mark = scope["path"].startswith("/health/"), object()
        try:
            self._check(scope, headers, is_probe)
        except SpeechError as error:
            answer: ASGIApp = await error_response(None, error)
        else:
            answer = self._app
            if scope["type"] == "http" and self._status.phase == "ready":
                self._status.unfinished.add(mark)
        try:
            await answer(scope, receive, send_with_id)
        except Exception as error:
            log.error("the gateway failed", exc_info=error, extra={"request_id": request_id})
            if not status:
                await (await error_response(None, error))(scope, receive, send_with_id)
        finally:
            self._status.unfinished.discard(mark)
        if not is_probe:
            status = status or 499  # the caller left first
            self._status.responses[status] += 1
            # The route and not the path, which may hold a voice's name.
            fields = {"method": scope.get("method", "GET"), "route": getattr(scope.get("route"), "path", None)}
            fields |= {"status": status, "seconds": round(time.monotonic() - started_at, 4)}
            log.info("response", extra={"fields": fields, "request_id": request_id})

    def _check(self, scope: Scope, headers: Headers, is_probe: bool) -> None:
        if scope["state"]["connection"].is_excess and not is_probe:
            message = "there are too many connections; send the request again in a second"
            raise ApiError(message, status=429, code="too_many_connections", headers={"connection": "close"})
        # A browser lets any site post a form or open a WebSocket to this one, which could replace a saved voice.
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            raise ApiError("pages of another origin may not call this server; serve them from its own", status=403)
        if self._keys and not _OPEN_PATHS.fullmatch(scope["path"]):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = [hmac.compare_digest(given.strip().encode(), key) for key in self._keys]
            if scheme.lower() != "bearer" or not any(matches):
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise ApiError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
