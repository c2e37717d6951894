"""Tests how the three readers of a gRPC stream end, against a scripted server that fails in ways Triton rarely does."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from speechrt.errors import BusyError, DeadlineError, InputError, SpeechError, SynthesisError, UnavailableError
from speechrt.pipeline.messages import Start
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_client import GrpcClient, contract
from speechrt_client.async_client import AsyncClient
from speechrt_triton.front.ensemble_client import EnsembleClient
from tests.support import eventually

CHUNK = Speech(np.zeros(3 * 8000, np.float32), 8000)
# The steps of a script. A string is one of Triton's errors, and a (code, details) pair aborts the stream.
AUDIO, FINAL, LISTEN, HANG, RECEIPT = range(5)
#: The receipt shows that the client has the audio, which an abort might otherwise overtake.
READ_AUDIO = [AUDIO, AUDIO, RECEIPT]


class ScriptedServer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """A server that plays its script on each stream, and records the input names of the continuations."""

    def __init__(self):
        self.script = []
        self.continuations = []
        self.ended = threading.Event()

    def ModelStreamInfer(self, requests, context):
        context.add_callback(self.ended.set)
        request_id = next(requests).id
        for step in self.script:
            if isinstance(step, tuple):
                context.abort(*step)
            elif isinstance(step, str):
                yield service_pb2.ModelStreamInferResponse(error_message=step)
            elif step == LISTEN:
                self.continuations.extend(request.inputs[-1].name for request in requests)
            elif step == RECEIPT:
                next(requests)
            elif step == HANG:
                self.ended.wait(30)
            else:
                yield response(request_id, is_final=step == FINAL)


def response(request_id, is_final):
    message = service_pb2.ModelInferResponse(id=request_id)
    message.parameters["triton_final_response"].bool_param = is_final
    if not is_final:
        for name, tensor in contract.speech_to_tensors(CHUNK).items():
            message.outputs.add(name=name, datatype=np_to_triton_dtype(tensor.dtype), shape=tensor.shape)
            message.raw_output_contents.append(tensor.tobytes())
    return service_pb2.ModelStreamInferResponse(infer_response=message)


@pytest.fixture
def server():
    scripted, listener = ScriptedServer(), grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(scripted, listener)
    scripted.url = f"127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    yield scripted
    listener.stop(None).wait()


def read_sync(server, limit=None):
    stream = GrpcClient(server.url, model="m", timeout=30, wait=False).stream("Hi.")
    chunks = []
    for chunk in stream:
        chunks.append(chunk)
        if len(chunks) == limit:
            stream.close()
    return chunks


def read_async(server, limit=None):
    async def read():
        client, chunks = AsyncClient(server.url, "m"), []
        try:
            with client.call(Request("Hi.", stream=True), "id") as call:
                async for chunk in call:
                    chunks.append(chunk)
                    if len(chunks) == limit:
                        break
        finally:
            assert await asyncio.to_thread(server.ended.wait, 10)
            await client.close()
        return chunks

    return asyncio.run(read())


BOTH = [read_sync, read_async]
FAILED = "the request to {} failed: "
CUT_OFF = "the server at {} went away before the audio was whole; send the request again"
ABSENT = "no gRPC server answers at {}; check the port, and that `speechrt serve` is running"
FAILURES = [
    (BOTH, ["invalid request: no text"], InputError, "no text"),
    (BOTH, ["busy: full"], BusyError, "full"),
    (BOTH, ["unavailable: stopping"], UnavailableError, "stopping"),
    (BOTH, [AUDIO, "deadline exceeded: late"], DeadlineError, "late"),
    (BOTH, [AUDIO, "it\n broke"], SynthesisError, FAILED + "it broke"),
    (BOTH, [(StatusCode.UNAVAILABLE, "gone")], UnavailableError, ABSENT),
    (BOTH, [*READ_AUDIO, (StatusCode.UNAVAILABLE, "gone")], UnavailableError, CUT_OFF),
    ([read_sync], [(StatusCode.INTERNAL, "reset")], SynthesisError, FAILED + "reset"),
    ([read_async], [(StatusCode.INTERNAL, "reset")], SynthesisError, FAILED + "INTERNAL"),
    ([read_sync], [*READ_AUDIO, (StatusCode.INTERNAL, "reset")], SynthesisError, FAILED + "reset"),
    ([read_async], [*READ_AUDIO, (StatusCode.INTERNAL, "reset")], UnavailableError, CUT_OFF),
    ([read_sync], [(StatusCode.CANCELLED, "")], SynthesisError, FAILED + "Locally cancelled by application!"),
    ([read_async], [(StatusCode.CANCELLED, "")], SynthesisError, FAILED + "CANCELLED"),
    ([read_sync], [(StatusCode.INTERNAL, "")], SynthesisError, FAILED),
    (BOTH, [AUDIO], SynthesisError, FAILED + "the stream ended early"),
]


@pytest.mark.parametrize(
    ("read", "script", "error_type", "message"), [(read, *case) for readers, *case in FAILURES for read in readers]
)
def test_each_failure_has_its_error(server, read, script, error_type, message):
    server.script = script
    with pytest.raises(SpeechError) as caught:
        read(server)
    place = server.url if read is read_sync else "the model's port"  # The gateway's callers learn no private address.
    assert (type(caught.value), str(caught.value)) == (error_type, message.format(place))


@pytest.mark.parametrize("read", BOTH)
def test_a_whole_stream_sends_receipts_and_no_stop(server, read):
    server.script = [AUDIO] * 5 + [FINAL, LISTEN]
    assert len(read(server)) == 5 and server.continuations == ["chunks_read"] * 2


@pytest.mark.parametrize(("read", "closing_seconds"), [(read_sync, 1), (read_async, 2)])
def test_a_caller_who_leaves_sends_stop_and_then_cancels_a_stream_that_stays_open(server, read, closing_seconds):
    server.script = [AUDIO, LISTEN, HANG]
    started_at = time.monotonic()
    read(server, limit=1)
    assert server.ended.wait(10) and server.continuations == ["stop"]
    assert time.monotonic() - started_at >= closing_seconds


def test_a_whole_utterance_that_times_out_is_cancelled_without_stop_and_leaves_no_thread(server):
    server.script = [LISTEN, HANG]
    before = set(threading.enumerate())
    with pytest.raises(SynthesisError, match="no audio came for 2 s"):
        GrpcClient(server.url, model="m", timeout=2).synthesize("Hi.")
    assert server.ended.wait(10) and not server.continuations
    eventually(lambda: all("ThreadPool" in thread.name for thread in set(threading.enumerate()) - before), 5)


def test_the_ensembles_client_reads_on_after_an_error(server, caplog):
    server.script = ["first", FINAL, "second", (StatusCode.INTERNAL, "reset")]
    client, seen = EnsembleClient(server.url, "m", [], b"secret"), SimpleNamespace(messages=[], errors=[])
    client.run(Start("id", Request("Hi.")), seen.messages.append, seen.errors.append)
    client.close()
    assert not seen.messages and caplog.messages == ["first", "second"]
    assert list(map(str, seen.errors)) == [
        *["Triton failed; the cause is in the server's log"] * 2,
        "the stages cannot be reached (INTERNAL)",
        "the stages dropped the request before its end; send it again",
    ]
