"""An engine in this process and a server's client, used alike."""

from __future__ import annotations

from collections.abc import Iterator

from speechrt.engine import Engine
from speechrt.errors import InputError
from speechrt.request import Options, Request
from speechrt.speech import Speech
from speechrt_client import GrpcClient, HttpClient

Synthesizer = Engine | GrpcClient | HttpClient


def client_for(url: str, stream: bool) -> Synthesizer:
    if not url.startswith(("http://", "https://")):
        return GrpcClient(url)
    if stream:
        raise InputError("--stream needs gRPC; give --url as HOST:PORT of the gRPC port")
    return HttpClient(url)


def chunks_of(speaker: Synthesizer, request: Request) -> Iterator[Speech]:
    """A request that is not streamed comes a segment at a time, except over HTTP."""
    if isinstance(speaker, HttpClient):
        yield speaker._call(request)
    else:
        yield from speaker._submit(request)


def chunks_from(speaker: Synthesizer, text: str, options: Options, stream: bool) -> list[Speech]:
    if not stream:
        return [speaker.synthesize(text, **options)]
    assert not isinstance(speaker, HttpClient)
    return list(speaker.stream(text, **options))
