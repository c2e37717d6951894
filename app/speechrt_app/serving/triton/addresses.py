"""Triton's addresses, and the server's listening sockets."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from speechrt.errors import InputError

PROTOCOLS = ("http", "grpc", "metrics")


@dataclass(frozen=True)
class Addresses:
    """A host, and a port for each of Triton's protocols."""

    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002

    @classmethod
    def unused(cls) -> Addresses:
        with cls.reserved() as addresses:
            return addresses

    @classmethod
    @contextmanager
    def reserved(cls) -> Iterator[Addresses]:
        """Reserves free ports. A server can listen on them, and no outgoing connection takes one while it restarts."""
        with ExitStack() as held:
            sockets = [held.enter_context(socket.socket()) for _ in PROTOCOLS]
            for placeholder in sockets:
                placeholder.bind((cls.host, 0))
                placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield cls(cls.host, *(placeholder.getsockname()[1] for placeholder in sockets))

    def of(self, protocol: str) -> str:
        return f"{self.host}:{getattr(self, protocol)}"

    def flags(self) -> list[str]:
        return [
            flag
            for protocol in PROTOCOLS
            for flag in (f"--{protocol}-address={self.host}", f"--{protocol}-port={getattr(self, protocol)}")
        ]

    def get(self, protocol: str, path: str) -> bytes | None:
        """Returns the body of a prompt 200 response, or None. It avoids urllib, which would use the user's proxy."""
        with closing(HTTPConnection(self.host, getattr(self, protocol), timeout=2)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
            except (OSError, HTTPException):
                return None


def listen(host: str, port: int, flag: str) -> socket.socket:
    if not 1 <= port <= 65_535:
        raise InputError(f"{flag} is {port}; use 1 to 65535")
    try:
        return socket.create_server((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {port} is already in use; stop what uses it, or pass another {flag}") from None
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror}); check the host and {flag}") from None


def tune(listener: socket.socket, idle_seconds: float) -> None:
    """Sets the TCP options that the listener's connections inherit."""
    for level, option, value in (
        # Without this, the first audio waits 40 ms for the headers to be acknowledged.
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
        # A slow reader then holds the sender up, and fills no megabytes of socket buffer.
        (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1 << 17),
        # A peer that has vanished, or reads nothing, is dropped.
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60),
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(1000 * (idle_seconds + 5)), 2**31 - 1)),
    ):
        listener.setsockopt(level, option, value)
