"""Where Triton listens."""

from __future__ import annotations

import errno
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from speechrt.errors import InputError

PROTOCOLS = ("http", "grpc", "metrics")


@dataclass(frozen=True)
class Addresses:
    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002

    @classmethod
    def unused(cls) -> Addresses:
        with ExitStack() as held:
            return cls(
                cls.host,
                *(held.enter_context(socket.create_server((cls.host, 0))).getsockname()[1] for _ in PROTOCOLS),
            )

    def of(self, protocol: str) -> str:
        return f"{self.host}:{getattr(self, protocol)}"

    def flags(self) -> list[str]:
        return [
            flag
            for protocol in PROTOCOLS
            for flag in (f"--{protocol}-address={self.host}", f"--{protocol}-port={getattr(self, protocol)}")
        ]

    def check_free(self) -> None:
        """Triton would find out only after it has loaded every model."""
        with ExitStack() as held:
            for protocol in PROTOCOLS:
                held.enter_context(listen(self.host, getattr(self, protocol), f"--{protocol}-port"))


def listen(host: str, port: int, flag: str) -> socket.socket:
    if not 1 <= port <= 65_535:
        raise InputError(f"{flag} is {port}; use 1 to 65535")
    try:
        return socket.create_server((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {port} is already in use; stop what uses it, or pass another {flag}") from None
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and {flag}") from None
