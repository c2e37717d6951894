"""Streams for an event loop, all on one gRPC connection. The gateway uses it."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import InferResult, service_pb2_grpc

from speechrt.request import Request, clean_text
from speechrt.speech import Speech
from speechrt_client import contract
from speechrt_client.grpc_wire import CHANNEL_OPTIONS, infer_request

#: The event loop itself keeps no task alive.
_CLOSING: set[asyncio.Task[None]] = set()


class AsyncClient:
    """Make it on the loop that will use it."""

    def __init__(self, url: str, model: str) -> None:
        self._url, self._model = url, model
        self._channel = grpc.aio.insecure_channel(url, CHANNEL_OPTIONS)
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
        self._outgoing: asyncio.Queue[contract.Continuation | None] = asyncio.Queue()
        self._responses: Any = None
        self._is_done = self._is_closing = False
        self._reading: asyncio.Task[Any] | None = None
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
        if self._responses is not None and not self._is_closing:
            self._is_closing = True
            if not self._is_done:
                self._outgoing.put_nowait(contract.Stop(self._id))
            self._outgoing.put_nowait(None)
            _CLOSING.add(task := asyncio.create_task(self._close()))
            task.add_done_callback(_CLOSING.discard)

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

    async def _close(self) -> None:
        async def read_to_the_end() -> None:
            while await self._reply() is not grpc.aio.EOF:
                pass

        try:
            with suppress(grpc.RpcError, asyncio.TimeoutError):
                await asyncio.wait_for(read_to_the_end(), contract.CLOSING_SECONDS)
        finally:
            self._responses.cancel()

    async def _reply(self) -> Any:
        """Shielded, since gRPC cancels the call with a read."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._responses.read())
        reply, self._reading = await asyncio.shield(self._reading), None
        return reply

    async def _read(self) -> Any:
        try:
            reply = await self._reply()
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

    async def _requests(self, caller: contract.Caller) -> AsyncIterator[Any]:
        """Made only as they are sent, so that calls that wait hold no copy of their clip."""
        yield infer_request(self._model, self._id, {**contract.request_to_tensors(self.request), **caller.to_tensors()})
        while more := await self._outgoing.get():
            yield infer_request(self._model, "", more.to_tensors())
