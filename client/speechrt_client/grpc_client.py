"""Streamed and whole synthesis over Triton's gRPC port."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

from speechrt.request import Options, Request
from speechrt.speech import Speech
from speechrt_client import contract
from speechrt_client.retry import DEFAULT_TIMEOUT_SECONDS, RetryPolicy

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GrpcClient:
    """A client of Triton's gRPC port.

    It is thread-safe. Each call has a separate gRPC stream, so cancelling one leaves the others alone.
    """

    def __init__(
        self,
        url: str = "127.0.0.1:8001",
        *,
        model: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        wait: bool = True,
    ) -> None:
        """`timeout` is the longest wait, in seconds, for the next audio. Without `wait`, a busy server is an error."""
        self._transport = GrpcTransport(url, model, timeout, wait)

    def synthesize(self, text: str, **options: Unpack[Options]) -> Speech:
        return self._transport.synthesize(Request(text, **options))

    def stream(self, text: str, **options: Unpack[Options]) -> Generator[Speech, None, None]:
        """Yields chunks. The request is sent when the first is asked for, and closing the generator cancels it."""
        return self._transport.submit(Request(text, stream=True, **options))

    def convert(self, source: Speech, **options: Unpack[Options]) -> Speech:
        return Speech.join(self._transport.submit(Request("", source=source, **options)))


class GrpcTransport:
    """Sends a `Request` over gRPC. It is internal, and `GrpcClient` is its public face."""

    def __init__(
        self, url: str, model: str | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS, wait: bool = True
    ) -> None:
        self._url = url.removeprefix("grpc://")
        self._timeout = timeout
        self._retry_policy = RetryPolicy(model, timeout if wait else 0)

    def synthesize(self, request: Request) -> Speech:
        return Speech.join(self.submit(request, contract.OFFLINE_SUFFIX))

    def submit(self, request: Request, suffix: str = "") -> Generator[Speech, None, None]:
        """Yields a request's audio. A request that is not streamed still arrives a segment at a time."""
        from speechrt_client.grpc_call import call  # commands that call no server need not import grpc

        return self._retry_policy.call(lambda model: call(self._url, model + suffix, request, self._timeout))
