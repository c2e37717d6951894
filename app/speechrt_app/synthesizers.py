"""The one interface through which commands use a model, in this process or on a server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from speechrt.errors import InputError
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_client.grpc_client import GrpcTransport
from speechrt_client.http_client import HttpTransport


class Synthesizer(Protocol):
    """Anything that turns a `Request` into speech: an `EngineCore`, a `GrpcTransport` or an `HttpTransport`."""

    def submit(self, request: Request) -> Iterator[Speech]:
        """Yields the audio as it is made. A request that is not streamed arrives by segment, or whole over HTTP."""

    def synthesize(self, request: Request) -> Speech:
        """Waits for the whole utterance."""


def client_for(url: str, stream: bool, model: str | None = None) -> Synthesizer:
    """Returns a client of the Triton model `model`, or else of the one that has a family's name."""
    if not url.startswith(("http://", "https://")):
        return GrpcTransport(url, model)
    if stream:
        raise InputError("--stream needs gRPC; give --url as HOST:PORT of the gRPC port")
    return HttpTransport(url, model)
