"""Streams for an event loop, all on one gRPC connection. The gateway uses it."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from speechrt.request import Request, clean_text
from speechrt.speech import Speech
from speechrt_client import contract

_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    # Triton is back after a restart, and by default the next try might be minutes away.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
}


class AsyncClient:
    """Make it on the loop that will use it."""

    def __init__(self, url: str, model: str) -> None:
        self._url, self._model = url, model
        self._channel = grpc.aio.insecure_channel(url, list(_OPTIONS.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._channel.get_state(try_to_connect=True)

    def call(self, request: Request, log_id: str) -> Call:
        """The server logs it under `log_id`."""
        return Call(self._stub, self._url, self._model, request, f"{log_id}/{uuid.uuid4().hex}")

    async def close(self) -> None:
        await self._channel.close()


class Call:
    """Chunks by `async for`. Nothing is sent before `start`, and leaving its `with` block cancels it."""

    def __init__(self, stub: Any, url: str, model: str, request: Request, name: str) -> None:
        self.request = request
        self._stub, self._url, self._model, self._id = stub, url, model, name
        self._receipts = contract.Receipts(name, request)
        self._outgoing: asyncio.Queue[contract.MoreText | contract.Receipt | None] = asyncio.Queue()
        self._responses: Any = None
        self._is_done = False
        self._started_at = 0.0
        #: From handing gRPC the request to its first answer.
        self.waited_seconds: float | None = None

    def append(self, text: str, is_last: bool = False) -> None:
        clean_text("the text", text)
        self._outgoing.put_nowait(contract.MoreText(self._id, text, is_last))

    def start(self, goes_on: bool = False) -> None:
        if self._responses is None:
            self._started_at = time.perf_counter()
            self._responses = self._stub.ModelStreamInfer(self._requests(contract.Caller(True, goes_on)))

    def cancel(self) -> None:
        self._outgoing.put_nowait(None)
        if self._responses is not None:
            self._responses.cancel()

    def __enter__(self) -> Call:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __aiter__(self) -> Call:
        return self

    async def __anext__(self) -> Speech:
        while not self._is_done:
            response = await self._read()
            self._is_done = response.id == self._id and response.parameters["triton_final_response"].bool_param
            if response.outputs:
                if self.waited_seconds is None:
                    self.waited_seconds = time.perf_counter() - self._started_at
                speech = contract.speech_from_tensors(InferResult(response).as_numpy)
                if receipt := self._receipts.after(speech):
                    self._outgoing.put_nowait(receipt)
                return speech
        raise StopAsyncIteration

    async def _read(self) -> Any:
        try:
            reply = await self._responses.read()
        except grpc.RpcError as error:
            if self.waited_seconds is not None:
                raise contract.cut_off(self._url) from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise contract.unreachable(self._url, "gRPC") from None
            raise contract.server_error(self._url, error.details() or error.code().name) from None
        if reply is grpc.aio.EOF:
            raise contract.server_error(self._url, "the stream ended early")
        if reply.error_message:
            raise contract.server_error(self._url, reply.error_message)
        return reply.infer_response

    def _message(self, request_id: str, tensors: contract.Tensors) -> Any:
        """Made only as it is sent, so that calls that wait hold no copy of their clip."""
        message = service_pb2.ModelInferRequest(model_name=self._model, id=request_id)
        message.parameters["triton_enable_empty_final_response"].bool_param = bool(request_id)
        for name, tensor in tensors.items():
            message.inputs.add(name=name, datatype=np_to_triton_dtype(tensor.dtype), shape=tensor.shape)
            is_text = tensor.dtype == object
            message.raw_input_contents.append(serialize_byte_tensor(tensor).item() if is_text else tensor.tobytes())
        return message

    async def _requests(self, caller: contract.Caller) -> AsyncIterator[Any]:
        yield self._message(self._id, {**contract.request_to_tensors(self.request), **caller.to_tensors()})
        while more := await self._outgoing.get():
            yield self._message("", more.to_tensors())
