"""A TCP relay on Triton's public ports, since Triton 2.51 can limit neither connections nor a request's size."""

from __future__ import annotations

import asyncio
import socket
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial

from speechrt_app.allowed_hosts import AllowedHosts
from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.grpc_guard import GrpcGuard
from speechrt_app.serving.guards import Guard, HttpGuard, Refusal
from speechrt_app.serving.triton.addresses import Addresses

_READ_BYTES = 1 << 18
_FIRST_BYTES_SECONDS = 30
#: A refused caller's bytes are discarded for this long. Closing at once would reset the connection, and lose the
#: refusal.
_LINGER_SECONDS = 2
_STOP_SECONDS = 5


class _Relay:
    """Copies bytes between each caller and Triton, through a guard."""

    def __init__(
        self, triton: Addresses, status: ServerStatus, max_connections: int, allowed_hosts: AllowedHosts | None
    ) -> None:
        self._triton, self._max_connections = triton, max_connections
        self._guards: dict[str, Callable[[], Guard]] = {
            "http": partial(HttpGuard, status, allowed_hosts),
            "grpc": partial(GrpcGuard, status),
        }
        #: Each connection's task is held here, since the event loop itself keeps no task alive.
        self._tasks: set[object] = set()

    async def serve(self, listeners: Mapping[str, socket.socket], stop: threading.Event) -> None:
        servers = [
            await asyncio.start_server(partial(self._accept, name), sock=listeners[name]) for name in self._guards
        ]
        while not stop.is_set():
            await asyncio.sleep(0.1)
        for server in servers:
            server.close()

    async def _accept(self, protocol: str, reader: StreamReader, writer: StreamWriter) -> None:
        guard = self._guards[protocol]()
        with closing(writer), suppress(OSError, asyncio.TimeoutError, asyncio.CancelledError):
            try:
                if len(self._tasks) >= self._max_connections:
                    raise guard.too_many_connections()
                await self._forward(protocol, reader, writer, guard)
            except Refusal as refusal:
                if answer := refusal.args[0]:
                    writer.write(answer)
                    await asyncio.wait_for(_discard(reader), _LINGER_SECONDS)

    async def _forward(self, protocol: str, reader: StreamReader, writer: StreamWriter, guard: Guard) -> None:
        connection_task = asyncio.current_task()
        self._tasks.add(connection_task)
        try:
            if not (first := await asyncio.wait_for(reader.read(_READ_BYTES), _FIRST_BYTES_SECONDS)):
                return
            first = guard.read(first)
            answers, requests = await asyncio.open_connection(self._triton.host, getattr(self._triton, protocol))
            requests.write(first)
            up = asyncio.create_task(_pump_requests(reader, requests, writer, guard))
            down = asyncio.create_task(_pump_answers(answers, writer, guard))

            def on_caller_done(task: asyncio.Task[None]) -> None:
                # An HTTP caller who has only stopped sending still gets its answer.
                if not task.cancelled() and (task.exception() or protocol != "http"):
                    down.cancel()

            up.add_done_callback(on_caller_done)
            with closing(requests):
                try:
                    await asyncio.wait([down])
                finally:
                    up.cancel()
                    down.cancel()
            for task in (down, up):
                if task.done() and not task.cancelled():
                    task.result()
        finally:
            self._tasks.remove(connection_task)


async def _pump_requests(reader: StreamReader, triton: StreamWriter, caller: StreamWriter, guard: Guard) -> None:
    while data := await reader.read(_READ_BYTES):
        await _send(triton, guard.read(data))
        await _send(caller, guard.answer(b""))  # The guard may have an answer of its own.
    triton.write_eof()


async def _pump_answers(reader: StreamReader, caller: StreamWriter, guard: Guard) -> None:
    while data := await reader.read(_READ_BYTES):
        await _send(caller, guard.answer(data))
    caller.write_eof()


async def _send(writer: StreamWriter, data: bytes) -> None:
    if data:
        writer.write(data)
        await writer.drain()


async def _discard(reader: StreamReader) -> None:
    while await reader.read(_READ_BYTES):
        pass


@contextmanager
def relaying(
    listeners: Mapping[str, socket.socket],
    triton: Addresses,
    status: ServerStatus,
    max_connections: int,
    allowed_hosts: AllowedHosts | None = None,
) -> Iterator[None]:
    """Relays the HTTP and gRPC listeners to Triton, on a thread, inside the `with` block."""
    stop = threading.Event()
    work = _Relay(triton, status, max_connections, allowed_hosts).serve(listeners, stop)
    thread = threading.Thread(target=asyncio.run, args=[work], name="speechrt-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_STOP_SECONDS)
