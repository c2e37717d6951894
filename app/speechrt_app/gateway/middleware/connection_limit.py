"""The limit on connections, applied to the requests that they carry."""

from starlette.types import ASGIApp, Receive, Scope, Send

from speechrt_app.gateway.errors import ApiError
from speechrt_app.gateway.middleware.request_tracking import is_probe


class ConnectionLimitMiddleware:
    """Refuses requests on a connection past `--max-connections`. Probes pass, so a full server does not look dead."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["state"]["connection"].is_excess and not is_probe(scope):
            message = "there are too many connections; send the request again in a second"
            raise ApiError(message, status=429, code="too_many_connections", headers={"connection": "close"})
        await self._app(scope, receive, send)
