"""The limit on connections, applied to the requests that they carry."""

from starlette.types import ASGIApp, Receive, Scope, Send

from speechrt_app.gateway.errors import ApiError
from speechrt_app.gateway.middleware.request_tracking import is_probe
from speechrt_app.gateway.silent_sockets import SilentSockets


class ConnectionLimitMiddleware:
    """Refuses requests on a connection past `--max-connections`, unless a silent WebSocket can make room for it.

    Probes pass, so a full server does not look dead.
    """

    def __init__(self, app: ASGIApp, silent_sockets: SilentSockets) -> None:
        self._app = app
        self._silent_sockets = silent_sockets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["state"]["connection"].is_excess and not is_probe(scope):
            if not await self._silent_sockets.close_oldest():
                message = "there are too many connections; send the request again in a second"
                raise ApiError(message, status=429, code="too_many_connections", headers={"connection": "close"})
            scope["state"]["connection"].is_excess = False
        await self._app(scope, receive, send)
