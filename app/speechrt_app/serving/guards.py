"""Checks the bytes that a caller sends to Triton, which would buffer a request of any size before looking at it."""

from __future__ import annotations

import json
from http import HTTPStatus
from typing import Protocol

import h11

from speechrt.errors import BusyError, InputError, SpeechError
from speechrt_app.allowed_hosts import AllowedHosts
from speechrt_app.server_status import ServerStatus
from speechrt_client.contract import MAX_MESSAGE_BYTES
from speechrt_client.wire_errors import error_message

_TOO_LARGE = InputError(f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB; send a shorter clip or text")


class Refusal(Exception):
    """Ends a connection. Its argument is the bytes to send first, which may be empty."""


class Guard(Protocol):
    """Stands between one caller and Triton."""

    def too_many_connections(self) -> Refusal: ...

    def read(self, data: bytes) -> bytes:
        """Takes bytes from the caller and returns those for Triton, or raises `Refusal`."""

    def answer(self, data: bytes) -> bytes:
        """Takes bytes from Triton, which may be none, and returns those for the caller."""


class HttpGuard:
    """Parses one HTTP/1 connection's requests, and refuses those that are malformed, too large or compressed.

    It also fails readiness probes while the server takes no requests, since Triton would still report ready.
    """

    def __init__(self, status: ServerStatus, allowed_hosts: AllowedHosts | None = None) -> None:
        self._status = status
        self._allowed_hosts = allowed_hosts
        self._parser = h11.Connection(h11.SERVER)
        self._body_bytes = 0

    def too_many_connections(self) -> Refusal:
        return _http_refusal(503, BusyError("there are too many connections; send it again in a second"))

    def read(self, data: bytes) -> bytes:
        self._parser.receive_data(data)
        try:
            while (event := self._parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                self._check(event)
        except h11.ProtocolError:
            raise _http_refusal(400, InputError("this is not HTTP/1; check the port")) from None
        return data

    def answer(self, data: bytes) -> bytes:
        return data

    def _check_host(self, headers: dict[bytes, bytes]) -> None:
        try:
            if self._allowed_hosts:
                self._allowed_hosts.check({name.decode(): value.decode("latin-1") for name, value in headers.items()})
        except InputError as error:
            raise _http_refusal(403, error) from None

    def _check(self, event: object) -> None:
        if isinstance(event, h11.Request):
            headers = dict(event.headers)
            self._check_host(headers)
            self._body_bytes = 0
            if int(headers.get(b"content-length", 0)) > MAX_MESSAGE_BYTES:
                raise _http_refusal(413, _TOO_LARGE)
            if headers.get(b"content-encoding", b"identity") != b"identity":
                raise _http_refusal(415, InputError("a compressed request has no known size; send it as it is"))
            if event.target.partition(b"?")[0].endswith(b"/ready"):
                try:
                    self._status.check_ready()
                except SpeechError as error:
                    raise _http_refusal(503, error) from None
        elif isinstance(event, h11.Data):
            self._body_bytes += len(event.data)
            if self._body_bytes > MAX_MESSAGE_BYTES:
                raise _http_refusal(413, _TOO_LARGE)
        elif isinstance(event, h11.EndOfMessage):
            # The parser never sees the response, so the next request needs a new one.
            rest = self._parser.trailing_data[0]
            self._parser = h11.Connection(h11.SERVER)
            if rest:
                self._parser.receive_data(rest)


def _http_refusal(status: int, error: SpeechError) -> Refusal:
    body = json.dumps({"error": error_message(error)})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\nconnection: close"
    return Refusal(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
