"""Reads along with what a caller sends to Triton, which would hold a request of any size before looking at it."""

from __future__ import annotations

import json
from http import HTTPStatus

import h11

from speechrt.errors import BusyError, InputError, SpeechError
from speechrt_app.server_status import ServerStatus
from speechrt_client.contract import MAX_MESSAGE_BYTES, error_message

_TOO_LARGE = InputError(f"the request is over {MAX_MESSAGE_BYTES >> 20} MiB; send a shorter clip or text")
_HTTP2_PREFACE_BYTES, _FRAME_HEAD_BYTES, _MESSAGE_HEAD_BYTES = 24, 9, 5
_DATA, _RESET, _END_STREAM, _PADDED = 0, 3, 1, 8
_MOST_UNFINISHED_MESSAGES = 256


class Refusal(Exception):
    """Its argument is what to send before the connection is closed."""


class HttpGuard:
    def __init__(self, status: ServerStatus) -> None:
        self._status, self._parser, self._body_bytes = status, h11.Connection(h11.SERVER), 0

    def crowded(self) -> Refusal:
        return _answer(503, BusyError("there are too many connections; send it again in a second"))

    def read(self, data: bytes) -> None:
        self._parser.receive_data(data)
        try:
            while (event := self._parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                self._check(event)
        except h11.ProtocolError:
            raise _answer(400, InputError("this is not HTTP/1; check the port")) from None

    def _check(self, event: object) -> None:
        if isinstance(event, h11.Request):
            headers, self._body_bytes = dict(event.headers), 0
            if int(headers.get(b"content-length", 0)) > MAX_MESSAGE_BYTES:
                raise _answer(413, _TOO_LARGE)
            if headers.get(b"content-encoding", b"identity") != b"identity":
                raise _answer(415, InputError("a compressed request has no known size; send it as it is"))
            if event.target.partition(b"?")[0].endswith(b"/ready"):
                try:
                    self._status.check_ready()
                except SpeechError as error:
                    raise _answer(503, error) from None
        elif isinstance(event, h11.Data):
            self._body_bytes += len(event.data)
            if self._body_bytes > MAX_MESSAGE_BYTES:
                raise _answer(413, _TOO_LARGE)
        elif isinstance(event, h11.EndOfMessage):
            rest, self._parser = self._parser.trailing_data[0], h11.Connection(h11.SERVER)
            if rest:
                self._parser.receive_data(rest)


class GrpcGuard:
    """Follows HTTP/2's frames to each gRPC message's flag and length. It cannot answer: a refusal only disconnects."""

    def __init__(self, status: ServerStatus) -> None:
        self._unread, self._preface = bytearray(), _HTTP2_PREFACE_BYTES
        #: By stream: the part of a message's head that has come, and how much of its body has not.
        self._messages: dict[int, tuple[bytes, int]] = {}

    def crowded(self) -> Refusal:
        return Refusal(b"")

    def read(self, data: bytes) -> None:
        unread = self._unread
        unread += data[self._preface :]
        self._preface = max(0, self._preface - len(data))
        while len(unread) >= (end := _FRAME_HEAD_BYTES + int.from_bytes(unread[:3], "big")):
            kind, flags, stream = unread[3], unread[4], int.from_bytes(unread[5:9], "big") & (2**31 - 1)
            if kind == _DATA and (payload := bytes(unread[_FRAME_HEAD_BYTES:end])):
                self._follow(stream, payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload)
            if kind == _RESET or (kind == _DATA and flags & _END_STREAM):
                self._messages.pop(stream, None)
            del unread[:end]

    def _follow(self, stream: int, payload: bytes) -> None:
        (head, owed), at = self._messages.pop(stream, (b"", 0)), 0
        while at < len(payload):
            step = min(owed or _MESSAGE_HEAD_BYTES - len(head), len(payload) - at)
            head, owed = (head, owed - step) if owed else (head + payload[at : at + step], 0)
            at += step
            if len(head) == _MESSAGE_HEAD_BYTES:
                is_compressed, head, owed = head[0], b"", int.from_bytes(head[1:], "big")
                if is_compressed or owed > MAX_MESSAGE_BYTES:
                    raise Refusal(b"")
        if head or owed:
            self._messages[stream] = head, owed
        if len(self._messages) > _MOST_UNFINISHED_MESSAGES:
            raise Refusal(b"")


def _answer(status: int, error: SpeechError) -> Refusal:
    body = json.dumps({"error": error_message(error)})
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\nconnection: close"
    return Refusal(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
