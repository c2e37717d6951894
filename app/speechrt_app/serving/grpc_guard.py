"""The guard of Triton's gRPC port."""

from __future__ import annotations

import math
from contextlib import suppress

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from speechrt.audio.decode import MAX_SAMPLES
from speechrt.errors import InputError
from speechrt_app.server_status import ServerStatus
from speechrt_app.serving import http2
from speechrt_app.serving.guards import Refusal
from speechrt_app.serving.http2 import Frame
from speechrt_client.contract import MAX_MESSAGE_BYTES, check_sizes
from speechrt_client.wire_errors import error_message

_MESSAGE_HEAD_BYTES = 5
_MAX_UNFINISHED_MESSAGES = 256
_MAX_HEADER_BYTES = 1 << 20
_CANCEL = (8).to_bytes(4, "big")
#: These gRPC messages have 1, 0 and 2 in their first field. A health check reads the first as SERVING.
_READY, _NOT_READY, _NOT_SERVING = (b"\0\0\0\0\2\x08" + bytes([value]) for value in (1, 0, 2))
#: Maps each readiness probe's path, as it is and then in the Huffman code of HTTP/2, to its negative answer.
_PROBES = {
    b"/inference.GRPCInferenceService/ServerReady": _NOT_READY,
    bytes.fromhex("60d54a5b0b510abe2dbaef64aa52d85a885dc5b3b988563716cee5b3694727af"): _NOT_READY,
    b"/inference.GRPCInferenceService/ModelReady": _NOT_READY,
    bytes.fromhex("60d54a5b0b510abe2dbaef64aa52d85a885dc5b3b98856341e42d1b4a393d7"): _NOT_READY,
    b"/grpc.health.v1.Health/Check": _NOT_SERVING,
    bytes.fromhex("626b2b22f394742675fb857c651d099d8bd3949d7f"): _NOT_SERVING,
}


class GrpcGuard:
    """Follows one HTTP/2 connection's frames in both directions.

    It disconnects a caller whose message is too large or compressed. It fails a call as soon as its first bytes
    announce too long a clip, which Triton would take a second to copy. It also turns the answer to a readiness probe
    negative while the server takes no requests.
    """

    def __init__(self, status: ServerStatus) -> None:
        self._status = status
        self._preface_left = http2.PREFACE_BYTES
        self._from_caller, self._from_triton = http2.FrameReader(), http2.FrameReader()
        self._headers, self._header_block = http2.HeaderReader(), bytearray()
        #: This is the stream of the caller's latest call, until that sends data.
        self._new_call: int | None = None
        #: Maps a stream to its unfinished message: the part of the head that has come, and the body's remaining bytes.
        self._messages: dict[int, tuple[bytes, int]] = {}
        #: Maps the stream of each unanswered probe to its negative answer.
        self._probes: dict[int, bytes] = {}
        #: The guard's own frames wait here until Triton has sent its settings and is not inside a header block.
        self._replies: list[Frame] = []
        self._may_reply = False

    def too_many_connections(self) -> Refusal:
        return Refusal(b"")

    def read(self, data: bytes) -> bytes:
        preface = data[: self._preface_left]
        self._preface_left -= len(preface)
        passed = []
        for frame in self._from_caller.read(data[len(preface) :]):
            passed.append(frame)
            if frame.kind in (http2.HEADERS, http2.CONTINUATION):
                self._read_headers(frame)
            elif frame.kind == http2.DATA:
                self._follow(frame.stream, frame.content)
                if error := self._early_error(frame):
                    # The call's later frames still go to Triton, which discards them and credits their bytes.
                    passed.append(Frame(http2.RESET, 0, frame.stream, _CANCEL))
                    self._replies.append(_failure(frame.stream, error))
                if frame.flags & http2.END_STREAM:
                    self._messages.pop(frame.stream, None)
            elif frame.kind == http2.RESET:
                self._messages.pop(frame.stream, None)
                self._probes.pop(frame.stream, None)
        return preface + b"".join(map(bytes, passed))

    def answer(self, data: bytes) -> bytes:
        passed = []
        for frame in self._from_triton.read(data):
            self._may_reply = not frame.leaves_headers_open
            is_refused = frame.stream in self._probes and frame.payload == _READY and self._status.phase != "ready"
            passed.append(frame._replace(payload=self._probes[frame.stream]) if is_refused else frame)
            if frame.kind == http2.RESET or frame.flags & http2.END_STREAM:
                self._probes.pop(frame.stream, None)
        if self._may_reply:
            passed += self._replies
            self._replies.clear()
        return b"".join(map(bytes, passed))

    def _read_headers(self, frame: Frame) -> None:
        self._header_block += frame.content
        if len(self._header_block) > _MAX_HEADER_BYTES:
            raise Refusal(b"")
        if frame.leaves_headers_open:
            return
        try:
            values = self._headers.values(bytes(self._header_block))
        except IndexError:
            raise Refusal(b"") from None
        self._header_block.clear()
        self._new_call = frame.stream
        for path in _PROBES.keys() & values:
            self._probes[frame.stream] = _PROBES[path]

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

    def _early_error(self, frame: Frame) -> InputError | None:
        """Checks the shapes in a call's first frame of data. The front model checks whatever is missed here."""
        if frame.stream != self._new_call:
            return None
        self._new_call = None
        if int.from_bytes(frame.content[1:_MESSAGE_HEAD_BYTES], "big") > MAX_SAMPLES:
            sizes = _announced_sizes(frame.content[_MESSAGE_HEAD_BYTES:])
            try:
                # A broadcast array has a size but takes no memory.
                check_sizes({name: np.broadcast_to(0.0, size) for name, size in sizes.items()})
            except InputError as error:
                return error
        return None


def _announced_sizes(start: bytes) -> dict[str, int]:
    """Returns the inputs' sizes from the start of a `ModelInferRequest`, where they precede the inputs' contents."""
    whole_fields = 0
    with suppress(IndexError):
        # Each field is a tag of one byte, a length, and that many bytes.
        while (end := sum(http2.varint(start, whole_fields + 1))) <= len(start):
            whole_fields = end
    try:
        inputs = service_pb2.ModelInferRequest.FromString(start[:whole_fields]).inputs
    except Exception:  # Triton refuses a message that cannot be parsed.
        return {}
    return {tensor.name: size for tensor in inputs if 0 <= (size := math.prod(tensor.shape[:8])) <= MAX_MESSAGE_BYTES}


def _failure(stream: int, error: InputError) -> Frame:
    """Returns the frame that ends a call with `error`."""
    fields = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": str(grpc.StatusCode.INVALID_ARGUMENT.value[0]),
        "grpc-message": error_message(error),
    }
    return Frame(http2.HEADERS, http2.END_HEADERS | http2.END_STREAM, stream, http2.header_block(fields))
