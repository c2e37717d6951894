"""The routes and the web page as one application."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from speechrt.errors import SpeechError
from speechrt_app.gateway.errors import error_response
from speechrt_app.gateway.middleware.auth import AuthMiddleware
from speechrt_app.gateway.middleware.body_limit import BodyLimitMiddleware
from speechrt_app.gateway.routes import health as health_routes
from speechrt_app.gateway.routes import speech as speech_routes
from speechrt_app.gateway.routes import voices as voice_routes
from speechrt_app.gateway.service import Service
from speechrt_app.gateway.websocket import session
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
    for routes in (speech_routes, voice_routes, session, health_routes):
        app.include_router(routes.router)
    app.add_api_route("/", _page, include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (SpeechError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(AuthMiddleware, service=service)
    return app


async def _page() -> FileResponse:
    return FileResponse(_PAGE / "index.html", headers={"content-security-policy": "default-src 'self'; img-src data:"})
