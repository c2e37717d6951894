"""The guards of Triton's ports give the same verdict wherever the bytes are cut into reads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.grpc_guard import GrpcGuard
from speechrt_app.serving.guards import HttpGuard, Refusal
from speechrt_app.serving.http2 import DATA, END_HEADERS, HEADERS, RESET, Frame, HeaderReader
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


def test_headers_are_read_as_in_the_examples_of_rfc_7541():
    """These are the requests of its appendix C.3, and the last has a change of the table's size put before it."""
    reader = HeaderReader()
    assert reader.values(b"\x82\x86\x84\x41\x0fwww.example.com") == [b"www.example.com"]
    assert reader.values(b"\x82\x86\x84\xbe\x58\x08no-cache") == [b"www.example.com", b"no-cache"]
    last = b"\x3f\xe1\x1f\x82\x87\x85\xbf\x40\x0acustom-key\x0ccustom-value"
    assert reader.values(last) == [b"www.example.com", b"custom-value"]


@pytest.mark.parametrize(
    ("path_field", "phase", "answer"),
    [
        (b"\x44\x2b/inference.GRPCInferenceService/ServerReady", "ready", 1),
        (b"\x44\x2b/inference.GRPCInferenceService/ServerReady", "draining", 0),
        (b"\x44\x2a/inference.GRPCInferenceService/ServerLive", "draining", 1),
        (b"\x44\x95" + bytes.fromhex("626b2b22f394742675fb857c651d099d8bd3949d7f"), "draining", 2),
    ],
)
@given(st.data())
def test_grpc_readiness_follows_the_phase_also_when_the_path_is_a_table_entry(path_field, phase, answer, data):
    def answers(value):
        return b"".join(frame(stream, b"\0\0\0\0\2\x08" + bytes([value]), 0) for stream in (1, 3))

    guard = GrpcGuard(ServerStatus(phase))
    calls = [Frame(HEADERS, END_HEADERS, 1, path_field), Frame(HEADERS, END_HEADERS, 3, b"\xbe")]
    wire = PREFACE + b"".join(map(bytes, calls))
    assert b"".join(map(guard.read, cut(wire, data))) == wire
    assert b"".join(map(guard.answer, cut(answers(1), data))) == answers(answer)


@pytest.mark.parametrize(("samples", "is_refused"), [(14_400_000, False), (14_400_001, True), (-1, False)])
def test_grpc_refuses_a_long_clip_from_its_first_bytes_once_triton_has_sent_its_settings(samples, is_refused):
    request = service_pb2.ModelInferRequest(model_name="a", raw_input_contents=[bytes(1000)])
    request.inputs.add(name="source_wav", datatype="FP32", shape=[1, samples])
    start = b"\0" + (60_000_000).to_bytes(4, "big") + request.SerializeToString()[:-500]
    wire = PREFACE + bytes(Frame(HEADERS, END_HEADERS, 1, b"\x83")) + bytes(Frame(DATA, 0, 1, start))
    guard, settings = GrpcGuard(ServerStatus("ready")), bytes(Frame(4, 0, 0, b""))
    assert guard.read(wire) == wire + is_refused * bytes(Frame(RESET, 0, 1, b"\0\0\0\x08"))
    assert guard.answer(b"") == b""
    answer = guard.answer(settings)
    assert answer.startswith(settings) and (b"source_wav has over 14400000 samples" in answer) == is_refused


@given(st.binary(max_size=60), st.binary(max_size=60), st.integers(0, 255))
def test_grpc_passes_or_refuses_any_headers_and_any_start_of_a_message(block, start, flags):
    frames = [Frame(HEADERS, flags, 1, block), Frame(DATA, 0, 1, b"\0\3\0\0\0" + start)]
    assert refusal(GrpcGuard(ServerStatus("ready")), [PREFACE, *map(bytes, frames)]) in (None, b"")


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
