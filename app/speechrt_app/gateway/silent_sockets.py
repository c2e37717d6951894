"""Keeps WebSockets that send nothing from holding every connection."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastapi import WebSocket, WebSocketDisconnect, status

#: A WebSocket has this long to send its first message before it can lose its connection.
_FIRST_MESSAGE_SECONDS = 10
#: A peer that reads nothing cannot be told why it is closed, and the newcomer does not wait for it.
_FAREWELL_SECONDS = 0.1


class SilentSockets:
    """The WebSockets that have yet to send a message, oldest first.

    One is closed only when a newcomer needs its connection, so a program may open sockets long before it uses them.
    """

    def __init__(self) -> None:
        #: The key is the socket's `id`, since a `WebSocket` is a mapping.
        self._deadlines: dict[int, tuple[WebSocket, float]] = {}

    @contextmanager
    def holding(self, socket: WebSocket) -> Iterator[None]:
        """Counts the socket as silent inside the `with` block."""
        self._deadlines[id(socket)] = socket, time.monotonic() + _FIRST_MESSAGE_SECONDS
        try:
            yield
        finally:
            self._deadlines.pop(id(socket), None)

    async def close_oldest(self) -> bool:
        """Frees the connection of the oldest socket if it is past its deadline, and returns whether it did."""
        oldest = next(iter(self._deadlines.values()), None)
        if oldest is None or time.monotonic() < oldest[1]:
            return False
        socket, _ = self._deadlines.pop(id(oldest[0]))
        farewell = socket.close(status.WS_1013_TRY_AGAIN_LATER, "the server is full, and this socket has sent nothing")
        with suppress(asyncio.TimeoutError, WebSocketDisconnect):
            await asyncio.wait_for(farewell, _FAREWELL_SECONDS)
        socket.state.connection.transport.abort()  # uvicorn would keep the connection until the peer answered.
        return True
