"""Decides who may call the gateway."""

from __future__ import annotations

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from speechrt.errors import InputError
from speechrt_app.allowed_hosts import AllowedHosts
from speechrt_app.gateway.errors import ApiError
from speechrt_app.gateway.service import Service

_OPEN_PATHS = re.compile(r"/|/page/.*|/health/(?:live|ready)")


class AuthMiddleware:
    """Refuses cross-origin requests and, if the server has API keys, requests without a valid one.

    The web page and the probes need no key. With `allowed_hosts`, it also refuses browsers that call by a foreign name.
    """

    def __init__(self, app: ASGIApp, service: Service, allowed_hosts: AllowedHosts | None) -> None:
        self._app = app
        self._allowed_hosts = allowed_hosts
        self._keys = [key.encode() for key in service.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            _check_same_origin(headers)
            self._check_host(headers, is_websocket=scope["type"] == "websocket")
            if self._keys and not _OPEN_PATHS.fullmatch(scope["path"]):
                self._check_api_key(headers)
        await self._app(scope, receive, send)

    def _check_host(self, headers: Headers, is_websocket: bool) -> None:
        try:
            if self._allowed_hosts:
                self._allowed_hosts.check(headers, is_websocket)
        except InputError as error:
            raise ApiError(str(error), status=403) from None

    def _check_api_key(self, headers: Headers) -> None:
        scheme, _, given_key = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given_key.strip().encode(), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def _check_same_origin(headers: Headers) -> None:
    """A browser lets any site post a form or open a WebSocket to this one, which could replace a saved voice."""
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        raise ApiError("pages of another origin may not call this server; serve them from its own", status=403)
