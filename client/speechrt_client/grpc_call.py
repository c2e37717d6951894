"""One blocking call over Triton's gRPC port."""

from __future__ import annotations

import queue
import threading
import uuid
from collections.abc import Generator
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from speechrt.errors import BusyError, InputError
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_client import grpc_wire, wire_errors
from speechrt_client.contract import OFFLINE_SUFFIX
from speechrt_client.stream_control import Caller, Stop


def call(url: str, model: str, request: Request, timeout: float) -> Generator[Speech, None, None]:
    """Yields a request's chunks, waiting up to `timeout` for each. The call has a channel and a stream to itself."""
    is_paced = not model.endswith(OFFLINE_SUFFIX)
    protocol = grpc_wire.SpeechProtocol(url, model, uuid.uuid4().hex, request)
    # None ends the outgoing half of the stream.
    outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
    outgoing.put(protocol.first_message(Caller(paced=is_paced)))
    responses: queue.SimpleQueue[grpc_wire.Response] = queue.SimpleQueue()

    def read() -> None:
        for response in grpc_wire.read_responses(stream):
            responses.put(response)

    with grpc.insecure_channel(url, grpc_wire.CALL_CHANNEL_OPTIONS) as channel:
        stream = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(outgoing.get, None))
        # gRPC has no timeout for a single read, so a thread reads and the caller waits on the queue.
        reader = threading.Thread(target=read)
        reader.start()
        try:
            while not protocol.has_ended:
                if (speech := protocol.receive(_next_response(responses, url, timeout))) is not None:
                    if is_paced and (receipt := protocol.receipt_after(speech)):
                        outgoing.put(protocol.next_message(receipt))
                    yield speech
        except (InputError, BusyError):
            protocol.has_ended = True
            raise
        finally:
            if is_paced and not protocol.has_ended:
                outgoing.put(protocol.next_message(Stop(protocol.request_id)))
            if is_paced or protocol.has_ended:  # the offline model takes no `Stop`, so it is cancelled at once
                outgoing.put(None)
                reader.join(grpc_wire.CLOSING_SECONDS)
            stream.cancel()
            outgoing.put(None)  # gRPC's sending thread would otherwise wait on the queue for ever
            reader.join()


def _next_response(responses: queue.SimpleQueue[grpc_wire.Response], url: str, timeout: float) -> grpc_wire.Response:
    try:
        response = responses.get(timeout=timeout)
    except queue.Empty:
        raise wire_errors.timed_out(url, timeout) from None
    if response.status == grpc.StatusCode.CANCELLED and not response.error:  # tritonclient reports it in these words
        return response._replace(error="Locally cancelled by application!")
    return response
