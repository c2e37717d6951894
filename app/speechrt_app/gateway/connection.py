"""One HTTP connection, with what uvicorn's own lacks: a limit, a timeout, trailers, and a reset."""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

#: Connections past the limit that are still answered: a probe with its status, and anything else with 429.
_SPARE_CONNECTIONS = 64
_HEAD_SECONDS = 10


class _Parser(h11.Connection):
    trailers: list[tuple[str, str]]

    def send(self, event: Any) -> Any:
        if isinstance(event, h11.Response):
            self.trailers = []
        elif isinstance(event, h11.EndOfMessage) and self.their_http_version == b"1.1":
            event = h11.EndOfMessage(headers=self.trailers)
        return super().send(event)


class Connection(H11Protocol):
    """The application finds it in `scope["state"]["connection"]`."""

    conn: _Parser

    def __init__(self, max_connections: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._max_connections = max_connections
        self.conn, self.app_state = _Parser(h11.SERVER), self.app_state | {"connection": self}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.is_excess = len(self.connections) > self._max_connections
        self._timer = self.loop.call_later(_HEAD_SECONDS, self._close_if_idle)
        if len(self.connections) > self._max_connections + _SPARE_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(self.timeout_keep_alive + _HEAD_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def add_trailer(self, name: str, value: str) -> None:
        self.conn.trailers.append((name, value))

    def reset_on_close(self, resets: bool) -> None:
        """An HTTP/1.0 body ends where the connection closes, so only a reset shows that it is not whole."""
        if self.conn.their_http_version == b"1.0":
            with suppress(OSError):
                own = self.transport.get_extra_info("socket")
                own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def _close_if_idle(self) -> None:
        """A WebSocket has left `connections`."""
        if self in self.connections and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()
