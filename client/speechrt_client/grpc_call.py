"""One blocking call over Triton's gRPC port."""

from __future__ import annotations

import atexit
import queue
import sys
import threading
import time
import uuid
from collections.abc import Generator, Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from speechrt.errors import BusyError, InputError
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt.stream import WAKE_SECONDS
from speechrt_client import grpc_wire, wire_errors
from speechrt_client.contract import OFFLINE_SUFFIX
from speechrt_client.stream_control import Caller, Stop

#: A stream has this long to end in order before it is cancelled. Its caller waits meanwhile, and may be exiting.
_CLOSING_SECONDS = 1.0
#: The streams that are still open when the interpreter exits share this much time.
_EXIT_SECONDS = 0.25
_OPEN_CALLS: set[_OpenCall] = set()


def call(url: str, model: str, request: Request, timeout: float) -> Generator[Speech, None, None]:
    """Yields a request's chunks, waiting up to `timeout` for each."""
    open_call = _OpenCall(url, model, request)
    try:
        yield from open_call.chunks(timeout)
    finally:
        # A generator may be collected after the interpreter has stopped gRPC's threads, which closing would wait for.
        if not sys.is_finalizing():
            _close([open_call], _CLOSING_SECONDS)


class _OpenCall:
    """A request that has been sent. It has a channel, a stream and a reading thread to itself."""

    def __init__(self, url: str, model: str, request: Request) -> None:
        self._is_paced = not model.endswith(OFFLINE_SUFFIX)
        self._protocol = grpc_wire.SpeechProtocol(url, model, uuid.uuid4().hex, request)
        #: None ends the outgoing half of the stream.
        self._outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outgoing.put(self._protocol.first_message(Caller(paced=self._is_paced)))
        self._responses: queue.SimpleQueue[grpc_wire.Response] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(url, grpc_wire.CALL_CHANNEL_OPTIONS)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._stream = stub.ModelStreamInfer(iter(self._outgoing.get, None))
        # gRPC has no timeout for a single read, so a thread reads and the caller waits on the queue.
        self._reader = threading.Thread(target=self._read, name="speechrt-grpc-reader", daemon=True)
        self._reader.start()
        _OPEN_CALLS.add(self)

    def chunks(self, timeout: float) -> Generator[Speech, None, None]:
        protocol = self._protocol
        try:
            while not protocol.has_ended:
                if (speech := protocol.receive(self._next_response(timeout))) is not None:
                    if self._is_paced and (receipt := protocol.receipt_after(speech)):
                        self._outgoing.put(protocol.next_message(receipt))
                    yield speech
        except (InputError, BusyError):
            protocol.has_ended = True
            raise

    def stop(self) -> None:
        """Asks the server to end the stream. The offline model takes no `Stop`, so it is cancelled at once."""
        if not self._protocol.has_ended:
            if self._is_paced:
                self._outgoing.put(self._protocol.next_message(Stop(self._protocol.request_id)))
            else:
                self._stream.cancel()
        self._outgoing.put(None)

    def close(self, seconds: float) -> None:
        """Waits up to `seconds` for the stream to end, and then cancels it and frees the channel."""
        self._reader.join(seconds)
        self._stream.cancel()
        self._reader.join(_EXIT_SECONDS)
        self._channel.close()
        _OPEN_CALLS.discard(self)

    def _read(self) -> None:
        for response in grpc_wire.read_responses(self._stream):
            self._responses.put(response)
        self._responses.put(grpc_wire.ENDED_EARLY)  # A caller who got its final response never reads this.

    def _next_response(self, timeout: float) -> grpc_wire.Response:
        give_up_at = time.monotonic() + timeout
        response = None
        while response is None:
            try:
                response = self._responses.get(timeout=min(timeout, WAKE_SECONDS))
            except queue.Empty:
                if time.monotonic() >= give_up_at:
                    raise wire_errors.timed_out(self._protocol.url, timeout) from None
        if response.status == grpc.StatusCode.CANCELLED and not response.error:
            return response._replace(error="Locally cancelled by application!")  # These are tritonclient's words.
        return response


def _close(calls: Sequence[_OpenCall], seconds: float) -> None:
    give_up_at = time.monotonic() + seconds
    for open_call in calls:
        open_call.stop()
    for open_call in calls:
        open_call.close(give_up_at - time.monotonic())


@atexit.register
def _close_abandoned_calls() -> None:
    """Closes what the program left open, while gRPC's threads still run."""
    _close(list(_OPEN_CALLS), _EXIT_SECONDS)
