"""The gateway's client: streams for an event loop, all on one gRPC connection."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2_grpc

from speechrt.request import Request, clean_text
from speechrt.speech import Speech
from speechrt_client import grpc_wire, wire_errors
from speechrt_client.stream_control import Caller, Continuation, MoreText, Stop

#: A stream has this long to end in order before it is cancelled.
_CLOSING_SECONDS = 2.0
#: Errors reach the gateway's callers, so they have these words in place of Triton's private address.
_PLACE = "the model's port"
#: The tasks that are closing streams. The event loop holds only weak references to its tasks.
_CLOSING: set[asyncio.Task[None]] = set()


class AsyncClient:
    """A connection to one streaming model. It must be created on the event loop that will use it."""

    def __init__(self, url: str, model: str) -> None:
        self._model = model
        self._channel = grpc.aio.insecure_channel(url, grpc_wire.LOCAL_CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._channel.get_state(try_to_connect=True)

    def call(self, request: Request, log_id: str) -> Call:
        """Returns a call that has not started. The server logs it under `log_id`."""
        request_id = f"{log_id}/{uuid.uuid4().hex}"
        return Call(self._stub, request, grpc_wire.SpeechProtocol(_PLACE, self._model, request_id, request))

    async def close(self) -> None:
        await self._channel.close()


class Call:
    """One request on its gRPC stream, whose chunks are read with `async for`.

    Nothing is sent before `start`. Entering its `with` block starts the call, and leaving the block cancels it.
    """

    def __init__(self, stub: Any, request: Request, protocol: grpc_wire.SpeechProtocol) -> None:
        self.request = request
        self._stub = stub
        self._protocol = protocol
        self._outgoing: asyncio.Queue[Continuation | None] = asyncio.Queue()
        self._stream: Any = None
        self._is_closing = False
        self._reading: asyncio.Task[Any] | None = None
        self._started_at = 0.0
        #: The time from handing the request to gRPC until its first chunk.
        self.waited_seconds: float | None = None

    def append(self, text: str, is_last: bool = False) -> None:
        clean_text("the text", text)
        self._outgoing.put_nowait(MoreText(self._protocol.request_id, text, is_last))

    def start(self, goes_on: bool = False) -> None:
        if self._stream is None:
            self._started_at = time.perf_counter()
            self._stream = self._stub.ModelStreamInfer(self._messages(Caller(paced=True, goes_on=goes_on)))

    def cancel(self) -> None:
        if self._stream is not None and not self._is_closing:
            self._is_closing = True
            if not self._protocol.has_ended:
                self._outgoing.put_nowait(Stop(self._protocol.request_id))
            self._outgoing.put_nowait(None)
            task = asyncio.create_task(self._close())
            _CLOSING.add(task)
            task.add_done_callback(_CLOSING.discard)

    def __enter__(self) -> Call:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __aiter__(self) -> Call:
        return self

    async def __anext__(self) -> Speech:
        while not self._protocol.has_ended:
            if (speech := self._protocol.receive(await self._next_response())) is not None:
                if self.waited_seconds is None:
                    self.waited_seconds = time.perf_counter() - self._started_at
                if receipt := self._protocol.receipt_after(speech):
                    self._outgoing.put_nowait(receipt)
                return speech
        raise StopAsyncIteration

    async def _close(self) -> None:
        async def read_to_the_end() -> None:
            while await self._read() is not grpc.aio.EOF:
                pass

        try:
            with suppress(grpc.RpcError, asyncio.TimeoutError):
                await asyncio.wait_for(read_to_the_end(), _CLOSING_SECONDS)
        finally:
            self._stream.cancel()

    async def _read(self) -> Any:
        """Returns the stream's next message. The read is shielded, since cancelling it would cancel the gRPC call."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._stream.read())
        message = await asyncio.shield(self._reading)
        self._reading = None
        return message

    async def _next_response(self) -> grpc_wire.Response:
        try:
            message = await self._read()
        except grpc.RpcError as error:
            if self._protocol.has_audio:  # after audio, any status is taken to mean that Triton went away
                raise wire_errors.cut_off(self._protocol.url) from None
            return grpc_wire.Response(error=error.code().name, status=error.code())  # gRPC's details name the address
        if message is grpc.aio.EOF:
            return grpc_wire.ENDED_EARLY
        return grpc_wire.parse_response(message)

    async def _messages(self, caller: Caller) -> AsyncIterator[Any]:
        """Builds each message only as it is sent, so that a call that waits holds no copy of its clip."""
        yield self._protocol.first_message(caller)
        while continuation := await self._outgoing.get():
            yield self._protocol.next_message(continuation)
