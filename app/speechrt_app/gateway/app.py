"""The routes and the web page as one application."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from speechrt.errors import SpeechError
from speechrt_app.gateway import session, speech_routes, voice_routes
from speechrt_app.gateway.errors import ApiError, error_response
from speechrt_app.gateway.service import Service
from speechrt_client.async_client import AsyncClient

_PAGE = Path(__file__).parent / "page"


def create_app(service: Service, triton_url: str, triton_model: str) -> FastAPI:
    @asynccontextmanager
    async def connected(app: FastAPI) -> AsyncIterator[None]:
        service.client = AsyncClient(triton_url, triton_model)
        yield
        await service.client.close()

    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="speechrt", lifespan=connected, docs_url=None, redoc_url=None)
    app.state.service = service
    for routes in (speech_routes, voice_routes, session):
        app.include_router(routes.router)
    app.add_api_route("/", _page, include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (SpeechError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(_SameOrigin)
    return app


async def _page() -> FileResponse:
    return FileResponse(_PAGE / "index.html", headers={"content-security-policy": "default-src 'self'; img-src data:"})


class _SameOrigin:
    """A browser lets any site post a form or open a WebSocket to this one, which could replace a saved voice."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(raw=scope.get("headers", [])), self._app
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            refusal = ApiError("pages of another origin may not call this server; serve them from its own", status=403)
            answer = WebSocketClose() if scope["type"] == "websocket" else await error_response(None, refusal)
        await answer(scope, receive, send)
