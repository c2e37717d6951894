"""Checks the bytes that a caller sends to Triton, which would buffer a request of any size before looking at it."""

from __future__ import annotations

import json
from http import HTTPStatus

import h11

from speechrt.errors import BusyError, InputError, SpeechError
from speechrt_app.server_status import ServerStatus
from speechrt_client.contract import MAX_MESSAGE_BYTES
from speechrt_client.wire_errors import error_message

_TOO_LARGE = InputError(f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB; send a shorter clip or text")
_HTTP2_PREFACE_BYTES, _FRAME_HEAD_BYTES, _MESSAGE_HEAD_BYTES = 24, 9, 5
_DATA, _RESET, _END_STREAM, _PADDED = 0, 3, 1, 8
_MAX_UNFINISHED_MESSAGES = 256


class Refusal(Exception):
    """Ends a connection. Its argument is the bytes to send first, which may be empty."""


class HttpGuard:
    """Parses one HTTP/1 connection's requests, and refuses those that are malformed, too large or compressed.

    It also fails readiness probes while the server takes no requests, since Triton would still report ready.
    """

    def __init__(self, status: ServerStatus) -> None:
        self._status = status
        self._parser = h11.Connection(h11.SERVER)
        self._body_bytes = 0

    def too_many_connections(self) -> Refusal:
        return _http_refusal(503, BusyError("there are too many connections; send it again in a second"))

    def read(self, data: bytes) -> None:
        self._parser.receive_data(data)
        try:
            while (event := self._parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                self._check(event)
        except h11.ProtocolError:
            raise _http_refusal(400, InputError("this is not HTTP/1; check the port")) from None

    def _check(self, event: object) -> None:
        if isinstance(event, h11.Request):
            headers = dict(event.headers)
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


class GrpcGuard:
    """Follows one HTTP/2 connection's frames, and refuses gRPC messages that are too large or compressed.

    It cannot write HTTP/2, so a refusal only disconnects.
    """

    def __init__(self, status: ServerStatus) -> None:
        self._unread = bytearray()
        self._preface_left = _HTTP2_PREFACE_BYTES
        #: Maps a stream to its unfinished message: the part of the head that has come, and the body's remaining bytes.
        self._messages: dict[int, tuple[bytes, int]] = {}

    def too_many_connections(self) -> Refusal:
        return Refusal(b"")

    def read(self, data: bytes) -> None:
        unread = self._unread
        unread += data[self._preface_left :]
        self._preface_left = max(0, self._preface_left - len(data))
        while len(unread) >= (end := _FRAME_HEAD_BYTES + int.from_bytes(unread[:3], "big")):
            frame_type, flags = unread[3], unread[4]
            stream = int.from_bytes(unread[5:9], "big") & (2**31 - 1)
            if frame_type == _DATA and (payload := bytes(unread[_FRAME_HEAD_BYTES:end])):
                self._follow(stream, payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload)
            if frame_type == _RESET or (frame_type == _DATA and flags & _END_STREAM):
                self._messages.pop(stream, None)
            del unread[:end]

    def _follow(self, stream: int, payload: bytes) -> None:
        head, remaining = self._messages.pop(stream, (b"", 0))
        offset = 0
        while offset < len(payload):
            step = min(remaining or _MESSAGE_HEAD_BYTES - len(head), len(payload) - offset)
            if remaining:
                remaining -= step
            else:
                head += payload[offset : offset + step]
            offset += step
            if len(head) == _MESSAGE_HEAD_BYTES:
                is_compressed, remaining = head[0], int.from_bytes(head[1:], "big")
                if is_compressed or remaining > MAX_MESSAGE_BYTES:
                    raise Refusal(b"")
                head = b""
        if head or remaining:
            self._messages[stream] = head, remaining
        if len(self._messages) > _MAX_UNFINISHED_MESSAGES:
            raise Refusal(b"")


def _http_refusal(status: int, error: SpeechError) -> Refusal:
    body = json.dumps({"error": error_message(error)})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\nconnection: close"
    return Refusal(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
