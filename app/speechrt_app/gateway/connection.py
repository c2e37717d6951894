"""Extends uvicorn's HTTP connection with a connection limit, an idle timeout, trailers and a TCP reset."""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

#: This many connections past the limit are still answered: a probe with its status, and anything else with 429.
_EXCESS_CONNECTIONS = 64
#: A connection is closed if it takes longer than this to send a request's headers.
_HEAD_SECONDS = 10


class _Parser(h11.Connection):
    """An h11 connection that ends an HTTP/1.1 response with `trailers`."""

    trailers: list[tuple[str, str]]

    def send(self, event: Any) -> Any:
        if isinstance(event, h11.Response):
            self.trailers = []
        elif isinstance(event, h11.EndOfMessage) and self.their_http_version == b"1.1":
            event = h11.EndOfMessage(headers=self.trailers)
        return super().send(event)


class Connection(H11Protocol):
    """One client's HTTP connection, which the application finds in `scope["state"]["connection"]`."""

    conn: _Parser

    def __init__(self, max_connections: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._max_connections = max_connections
        self.conn = _Parser(h11.SERVER)
        self.app_state = self.app_state | {"connection": self}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.is_excess = len(self.connections) > self._max_connections
        self._timer = self.loop.call_later(_HEAD_SECONDS, self._close_if_idle)
        if len(self.connections) > self._max_connections + _EXCESS_CONNECTIONS:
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
        """Sets whether closing an HTTP/1.0 connection resets it.

        Such a body ends where the connection closes, so only a reset shows the caller that it is incomplete.
        """
        if self.conn.their_http_version == b"1.0":
            with suppress(OSError):
                raw_socket = self.transport.get_extra_info("socket")
                raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def _close_if_idle(self) -> None:
        # A connection that has become a WebSocket is no longer in `connections`, and stays open.
        if self in self.connections and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()
