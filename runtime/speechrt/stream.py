"""The reading end of one request."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable

from speechrt.errors import InputError
from speechrt.pipeline.messages import AppendText, Audio, Cancel, Control, Credit, Done, EndText, Failed, Message
from speechrt.request import clean_text
from speechrt.speech import Speech


class Mailbox:
    """A queue with one reader, which may be a thread or a coroutine. Waiting coroutines take no thread."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._changed = threading.Condition()
        self._wake_reader: Callable[[], object] | None = None

    def put(self, message: Message) -> None:
        with self._changed:
            self._messages.append(message)
            self._changed.notify()
            wake, self._wake_reader = self._wake_reader, None
        if wake is not None:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def get(self) -> Message:
        with self._changed:
            self._changed.wait_for(lambda: self._messages)
            return self._messages.popleft()

    async def aget(self) -> Message:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        with self._changed:
            if self._messages:
                return self._messages.popleft()
            self._wake_reader = lambda: loop.call_soon_threadsafe(arrived.set)
        await arrived.wait()
        return self.get()


class Stream:
    """Chunks of `Speech`, by `for` or `async for`. Leaving its `with` block, or dropping it, cancels it."""

    def __init__(self, request_id: str, mailbox: Mailbox, send: Callable[[Control], None], live: bool) -> None:
        self._id = request_id
        self._mailbox = mailbox
        self._send = send
        self._takes_text = live
        self._played_tokens = 0
        self._cancel = weakref.finalize(self, send, Cancel(request_id))

    def append(self, text: str) -> None:
        """Add text to a live stream, cut anywhere."""
        if not self._takes_text:
            raise InputError("this stream takes no more text; open it with live=True, and append before end()")
        clean_text("the text", text)
        self._send(AppendText(self._id, text))

    def end(self) -> None:
        """Tell a live stream that no more text follows."""
        self._takes_text = False
        self._send(EndText(self._id))

    def cancel(self) -> None:
        """Stop the work, from any thread. Iteration ends at once, without an error."""
        self._cancel()
        self._mailbox.put(Done(self._id))

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Speech:
        speech = self._unwrap(self._mailbox.get()) if self._cancel.alive else None
        if speech is None:
            raise StopIteration
        return speech

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Speech:
        speech = self._unwrap(await self._mailbox.aget()) if self._cancel.alive else None
        if speech is None:
            raise StopAsyncIteration
        return speech

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Stream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def _unwrap(self, message: Message) -> Speech | None:
        if not self._cancel.alive:
            return None
        if isinstance(message, Audio):
            self._played_tokens += message.num_tokens
            self._send(Credit(self._id, self._played_tokens))
            return message.speech
        self._cancel.detach()
        if isinstance(message, Failed):
            raise message.exception()
        return None
