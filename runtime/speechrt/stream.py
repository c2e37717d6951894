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

#: A blocked caller wakes this often. A signal may be delivered to any thread, and Python then handles it only when
#: the main thread next runs.
WAKE_SECONDS = 0.1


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
            with contextlib.suppress(RuntimeError):  # The reader's event loop may have closed.
                wake()

    def get(self) -> Message:
        with self._changed:
            while not self._messages:
                self._changed.wait(WAKE_SECONDS)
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
    """An iterator over the chunks of one request, each of them a `Speech`.

    Get one from `Engine.stream`; the constructor is internal. Read it with `for` or `async for`, from one reader at a
    time. Generation stays at most 30 s ahead of the reader. If the request fails, iteration raises a `SpeechError`.

    Leaving the stream's `with` or `async with` block cancels the request, and so does dropping the stream.
    """

    def __init__(self, request_id: str, mailbox: Mailbox, send: Callable[[Control], None], live: bool) -> None:
        self._id = request_id
        self._mailbox = mailbox
        self._send = send
        self._takes_text = live
        self._played_tokens = 0
        self._cancel = weakref.finalize(self, send, Cancel(request_id))

    def append(self, text: str) -> None:
        """Adds text to a live stream. The text may be cut anywhere, even inside a word.

        Raises `InputError` if the stream is not live, if `end` has been called, or if the text is not valid Unicode.
        """
        if not self._takes_text:
            raise InputError("this stream takes no more text; open it with live=True, and append before end()")
        clean_text("the text", text)
        self._send(AppendText(self._id, text))

    def end(self) -> None:
        """Tells a live stream that no more text follows. Iteration ends once the remaining text has been spoken."""
        self._takes_text = False
        self._send(EndText(self._id))

    def cancel(self) -> None:
        """Stops the request, from any thread. Iteration ends at once, without an error."""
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
        """Returns the message's chunk and credits the pipeline for it, or returns None at the end of the stream."""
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
