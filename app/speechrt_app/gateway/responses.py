"""HTTP responses that stream a call's audio, as raw bytes or as server-sent events."""

from __future__ import annotations

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from speechrt.errors import SpeechError
from speechrt_app.gateway.connection import Connection
from speechrt_app.gateway.errors import api_error
from speechrt_app.gateway.service import Output
from speechrt_client.async_client import Call

_TRUNCATED = "x-audio-truncated"


class AudioResponse(Response):
    """Streams a call's encoded audio, and cancels the call if the caller disconnects.

    The status line is sent with the first audio, so that most failures can still get an error status.
    """

    def __init__(self, call: Call, output: Output) -> None:
        super().__init__()
        self._call, self._output = call, output
        self._has_started = self._truncated = False
        self._seconds = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._call:
            sending = asyncio.create_task(self._send_audio(send, scope["state"]["connection"]))
            disconnect = asyncio.create_task(until_disconnect())
            try:
                await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                sending.cancel()
                disconnect.cancel()
        if sending.done():
            sending.result()

    async def _send_audio(self, send: Send, connection: Connection) -> None:
        try:
            async for body in self._bodies():
                if not self._has_started:
                    self._has_started = True
                    connection.reset_on_close(True)
                    await send({"type": "http.response.start", "status": 200, "headers": self._start_headers()})
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except SpeechError:
            if not self._has_started:
                raise
            # With no last chunk the server drops the connection, and the caller sees that the audio is not whole.
            return
        connection.reset_on_close(False)
        if self._truncated:
            connection.add_trailer(_TRUNCATED, "true")
        await send({"type": "http.response.body"})

    async def _bodies(self) -> AsyncIterator[bytes]:
        await asyncio.sleep(0)  # The request leaves first, and the encoder opens while Triton works.
        encoder = self._output.encoder()
        self.media_type = self.media_type or encoder.format.media_type
        async for chunk in self._call:
            self._seconds += chunk.seconds
            self._truncated = self._truncated or chunk.truncated
            if self._output.format == "pcm":
                yield encoder.encode(chunk.samples)
            else:
                yield await asyncio.to_thread(encoder.encode, chunk.samples)
        yield encoder.finish()

    def _start_headers(self) -> list[tuple[bytes, bytes]]:
        headers = {
            "content-type": self.media_type,
            "x-audio-sample-rate": self._output.rate,
            "x-audio-channels": 1,
            "server-timing": f"triton;dur={1000 * (self._call.waited_seconds or 0):.2f}",
            "cache-control": "no-store",
            "x-accel-buffering": "no",
            "trailer": _TRUNCATED,
        }
        return [(name.encode(), str(value).encode()) for name, value in headers.items()]


class EventResponse(AudioResponse):
    """Streams the encoded audio as server-sent events, of which the last has the usage or the error."""

    def __init__(self, call: Call, output: Output, count_tokens: Callable[[float], tuple[int, int]]) -> None:
        super().__init__(call, output)
        self.media_type = "text/event-stream"
        self._count_tokens = count_tokens

    async def _bodies(self) -> AsyncIterator[bytes]:
        audio_format = {"response_format": self._output.format, "sample_rate": self._output.rate, "channels": 1}
        try:
            async for audio in super()._bodies():
                if audio:
                    yield _event("delta", audio=base64.b64encode(audio).decode(), **audio_format)
        except SpeechError as error:
            if not self._has_started:
                raise
            yield _event("error", error=api_error(error).body)
            return
        text_tokens, speech_tokens = self._count_tokens(self._seconds)
        usage = {
            "input_tokens": text_tokens,
            "output_tokens": speech_tokens,
            "total_tokens": text_tokens + speech_tokens,
        }
        yield _event("done", usage=usage, duration=round(self._seconds, 3), truncated=self._truncated)


def _event(name: str, **fields: Any) -> bytes:
    return f"data: {json.dumps({'type': f'speech.audio.{name}', **fields})}\n\n".encode()
