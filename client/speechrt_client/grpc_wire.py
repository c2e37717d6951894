"""Builds the requests of a Triton gRPC stream and interprets its responses.

The synchronous client, the asynchronous client and the front models' ensemble client all use it. They differ in how
they wait for a response, and in how they close a stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_client import contract, wire_errors
from speechrt_client.stream_control import Caller, Continuation, Receipt, continuation_to_tensors

_ANY_SIZE = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
#: Options for a channel that carries one call to a server. They amount to tritonclient's defaults.
CALL_CHANNEL_OPTIONS = [*_ANY_SIZE, ("grpc.keepalive_timeout_ms", 20_000)]
#: Options for a long-lived channel to the Triton on the same machine.
LOCAL_CHANNEL_OPTIONS = [
    *_ANY_SIZE,
    ("grpc.enable_http_proxy", 0),
    # By default, the next attempt to connect might be minutes away when Triton is back from a restart.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
#: A receipt is sent after this much speech at its natural speed. The server generates 30 s beyond the last receipt.
_RECEIPT_EVERY_SECONDS = 4


def infer_request(model: str, request_id: str, tensors: contract.Tensors) -> Any:
    """Returns a `ModelInferRequest`. One that has an id asks for a final response, so that its end can be seen."""
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    message.parameters["triton_enable_empty_final_response"].bool_param = bool(request_id)
    for name, tensor in tensors.items():
        message.inputs.add(name=name, datatype=np_to_triton_dtype(tensor.dtype), shape=tensor.shape)
        is_text = tensor.dtype == object
        message.raw_input_contents.append(serialize_byte_tensor(tensor).item() if is_text else tensor.tobytes())
    return message


class Response(NamedTuple):
    """One event on a stream: output tensors, the end of a request, or an error."""

    #: Returns an output tensor by name. It is None if the response has no outputs.
    output: Callable[[str], Any] | None = None
    #: The id of the request that this response ends.
    ends: str | None = None
    #: Triton's error for one request, after which the stream goes on, or the details of `status`.
    error: str = ""
    #: The status with which the gRPC call itself failed. Nothing follows it.
    status: grpc.StatusCode | None = None


#: A client reads this when a stream has ended without an error, but before the request's final response.
ENDED_EARLY = Response(error="the stream ended early")


def parse_response(message: Any) -> Response:
    """Interprets a `ModelStreamInferResponse`."""
    if message.error_message:
        return Response(error=message.error_message)
    response = message.infer_response
    is_final = response.parameters["triton_final_response"].bool_param
    return Response(InferResult(response).as_numpy if response.outputs else None, response.id if is_final else None)


def read_responses(stream: Iterable[Any]) -> Iterator[Response]:
    """Yields the responses of a synchronous stream. A failure of the gRPC call is yielded as the last of them."""
    try:
        yield from map(parse_response, stream)
    except grpc.RpcError as error:
        yield Response(error=error.details() or "", status=error.code())


class SpeechProtocol:
    """The client's side of one speech request on a stream. It does no I/O, so both clients can share it."""

    def __init__(self, url: str, model: str, request_id: str, request: Request) -> None:
        self.url = url
        self.request_id = request_id
        self.has_audio = self.has_ended = False
        self._model = model
        self._request = request
        self._chunks_read = 0
        self._seconds_since_receipt = 0.0

    def first_message(self, caller: Caller) -> Any:
        tensors = {**contract.request_to_tensors(self._request), **caller.to_tensors()}
        return infer_request(self._model, self.request_id, tensors)

    def next_message(self, continuation: Continuation) -> Any:
        return infer_request(self._model, "", continuation_to_tensors(continuation))

    def receive(self, response: Response) -> Speech | None:
        """Returns the response's chunk, if it has one, or raises its error."""
        if response.status == grpc.StatusCode.UNAVAILABLE:
            raise wire_errors.cut_off(self.url) if self.has_audio else wire_errors.unreachable(self.url, "gRPC")
        if response.status or response.error:
            raise wire_errors.server_error(self.url, response.error)
        self.has_ended = response.ends == self.request_id
        if response.output is None:
            return None
        self.has_audio = True
        return contract.speech_from_tensors(response.output)

    def receipt_after(self, chunk: Speech) -> Receipt | None:
        """Counts a chunk of a paced request as read, and returns a receipt if one is due."""
        self._chunks_read += 1
        self._seconds_since_receipt += chunk.seconds * self._request.speed
        if self._seconds_since_receipt < _RECEIPT_EVERY_SECONDS:
            return None
        self._seconds_since_receipt = 0.0
        return Receipt(self.request_id, self._chunks_read)
