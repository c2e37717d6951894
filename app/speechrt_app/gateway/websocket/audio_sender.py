"""The WebSocket's sending side: each call's audio, in order."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastapi import WebSocket, WebSocketDisconnect

from speechrt.audio.loudness import Leveler
from speechrt.errors import SpeechError
from speechrt.speech import Speech
from speechrt.speech_writer import encode_whole
from speechrt_app.gateway.errors import api_error
from speechrt_app.gateway.service import Output
from speechrt_app.server_status import ServerStatus
from speechrt_client.async_client import Call

#: An utterance that follows audio this closely, as after a barge-in, takes over its place on the server.
_GRACE_SECONDS = 2.0
#: While a longer text plays, the next would wait unread until it timed out.
_MAX_OVERLAPPED_CHARACTERS = 1000


@dataclass(eq=False)
class Utterance:
    index: int
    output: Output
    stream_audio: bool
    sentences: int = 0
    failed: bool = False
    has_sounded: bool = False

    def __post_init__(self) -> None:
        self.leveler = Leveler(self.output.native_rate)


class AudioSender:
    """Once a call has its first audio, the next one starts, so that no gap opens between sentences."""

    def __init__(self, socket: WebSocket, status: ServerStatus) -> None:
        self._socket, self._status = socket, status
        #: Those that have begun, and whose end is not yet sent.
        self.utterances: set[Utterance] = set()
        self._sounded_at = -math.inf
        #: None in place of a call ends the utterance.
        self._waiting: deque[tuple[Utterance, Call | None]] = deque()
        self._changed, self._is_sounding = asyncio.Event(), False
        self._may_overlap = False
        self._task = asyncio.create_task(self._run())

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def begin(self, utterance: Utterance) -> None:
        self.utterances.add(utterance)
        self._status.unfinished.add(utterance)

    def say(self, utterance: Utterance, calls: list[Call], is_last: bool = False) -> None:
        self._waiting += [(utterance, call) for call in (*calls, *[None] * is_last)]
        self._changed.set()
        self._start_next()

    async def stop(self) -> None:
        """Nothing is sent after this."""
        self._task.cancel()
        self._status.unfinished.difference_update(self.utterances)
        for _, call in self._waiting:
            if call:
                call.cancel()
        with contextlib.suppress(asyncio.CancelledError, WebSocketDisconnect):
            await self._task

    async def restart(self) -> None:
        """Drops all that is under way."""
        await self.stop()
        if self._is_sounding:
            self._sounded_at = time.monotonic()
        self._waiting.clear()
        self.utterances.clear()
        self._is_sounding, self._task = False, asyncio.create_task(self._run())

    def _start_next(self) -> None:
        if self._is_sounding and self._may_overlap and self._waiting and (call := self._waiting[0][1]):
            call.start(goes_on=True)

    async def _run(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            while self._waiting:
                utterance, call = self._waiting.popleft()
                if call is None:
                    await self._send(
                        "session.done", utterance_index=utterance.index, total_sentences=utterance.sentences
                    )
                    self.utterances.discard(utterance)
                    self._status.unfinished.discard(utterance)
                elif utterance.failed:
                    call.cancel()
                else:
                    is_admitted = utterance.has_sounded or self._status.phase == "draining"
                    call.start(goes_on=is_admitted or time.monotonic() - self._sounded_at < _GRACE_SECONDS)
                    with call:
                        await self._speak(utterance, call)

    async def _speak(self, utterance: Utterance, call: Call) -> None:
        output, place = utterance.output, {"utterance_index": utterance.index, "sentence_index": utterance.sentences}
        utterance.sentences += 1
        self._may_overlap = not call.request.live and len(call.request.text) <= _MAX_OVERLAPPED_CHARACTERS
        text = "" if call.request.live else call.request.text.strip()
        await self._send(
            "audio.start", **place, sentence_text=text, format=output.format, sample_rate=output.rate, channels=1
        )
        encoder, held, size, truncated = output.encoder(), [np.zeros(0, np.float32)], 0, False
        try:
            async for chunk in call:
                self._is_sounding, truncated = True, truncated or chunk.truncated
                utterance.has_sounded, self._sounded_at = True, time.monotonic()
                self._start_next()
                samples = utterance.leveler.apply(chunk.samples)
                if utterance.stream_audio:
                    size += await self._send_audio(await asyncio.to_thread(encoder.encode, samples))
                else:
                    held.append(samples)
            if utterance.stream_audio:
                size += await self._send_audio(encoder.finish())
            else:
                whole = Speech(np.concatenate(held), output.native_rate)
                size = await self._send_audio(await asyncio.to_thread(encode_whole, whole, output.format, output.rate))
        except SpeechError as error:
            utterance.failed = True
            await self._send("error", message=str(error), code=api_error(error).code)
        self._is_sounding = False
        utterance.leveler.end_segment()
        await self._send("audio.done", **place, total_bytes=size, error=utterance.failed, truncated=truncated)

    async def _send_audio(self, audio: bytes) -> int:
        if audio:
            await self._socket.send_bytes(audio)
        return len(audio)

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, **fields}))
