"""The guards of Triton's ports give the same verdict wherever the bytes are cut into reads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.guards import GrpcGuard, HttpGuard, Refusal
from speechrt_client.contract import MAX_MESSAGE_BYTES
from tests.helpers.properties import cut

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
GET = b"GET /v2/health/ready HTTP/1.1\r\nhost: x\r\n\r\n"
POST = b"POST /v2/models/a/infer HTTP/1.1\r\nhost: x\r\n%s\r\n\r\n"


def refusal(guard, pieces):
    try:
        for piece in filter(None, pieces):
            guard.read(piece)
    except Refusal as refused:
        return refused.args[0]
    return None


def frame(stream, payload, padding):
    body = bytes([padding]) + payload + b"\xff" * padding if padding else payload
    return len(body).to_bytes(3, "big") + bytes([0, 8 * bool(padding)]) + stream.to_bytes(4, "big") + body


@given(st.lists(st.binary(max_size=30), max_size=4), st.sampled_from([0, 1, 2]), st.integers(0, 3), st.data())
def test_grpc_finds_each_messages_length_among_frames_of_other_streams(bodies, last, padding, data):
    head = bytes([last == 2]) + (MAX_MESSAGE_BYTES + (last == 1)).to_bytes(4, "big")
    pieces = cut(b"".join(b"\0" + len(body).to_bytes(4, "big") + body for body in bodies) + head, data)
    other = frame(3, b"\0\0\0\0\2\xff\xff", 0)
    wire = PREFACE + b"".join(frame(1, piece, padding) + other for piece in pieces)
    assert refusal(GrpcGuard(ServerStatus("ready")), cut(wire, data)) == (b"" if last else None)


@pytest.mark.parametrize(
    ("last", "status"),
    [
        (GET, None),
        (POST % b"content-length: 67108865", b" 413 "),
        (POST % b"content-encoding: gzip", b" 415 "),
        (PREFACE + b"\0\0\r\n\r\n", b" 400 "),
    ],
)
@given(st.data())
def test_http_checks_every_request_of_a_connection(last, status, data):
    wire = GET + POST % b"content-length: 2" + b"{}" + POST % b"transfer-encoding: chunked" + b"1\r\na\r\n0\r\n\r\n"
    answer = refusal(HttpGuard(ServerStatus("ready")), cut(wire + last, data))
    assert answer is None if status is None else status in answer


def test_a_chunked_body_is_counted():
    pieces = [POST % b"transfer-encoding: chunked", *[b"100000\r\n" + bytes(1 << 20) + b"\r\n"] * 64]
    assert refusal(guard := HttpGuard(ServerStatus("ready")), pieces) is None
    assert b" 413 " in refusal(guard, [b"1\r\na\r\n"])
