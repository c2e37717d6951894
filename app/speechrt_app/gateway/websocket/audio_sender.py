"""The sending side of the WebSocket."""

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
from speechrt.text.marks import PAUSE, without_readings
from speechrt_app.gateway.errors import api_error
from speechrt_app.gateway.service import Output
from speechrt_app.server_status import ServerStatus
from speechrt_client.async_client import Call

#: An utterance that starts this soon after the last audio, as after a barge-in, is admitted as its continuation.
_GRACE_SECONDS = 2.0
#: The next call does not overlap a longer text than this, because it would wait unread until it timed out.
_MAX_OVERLAPPED_CHARACTERS = 1000


@dataclass(eq=False)
class Utterance:
    """The state of all the text up to one `input.done`, which may be spoken by several calls."""

    index: int
    output: Output
    stream_audio: bool
    sentences: int = 0
    failed: bool = False
    has_sounded: bool = False

    def __post_init__(self) -> None:
        self.leveler = Leveler(self.output.native_rate)


class AudioSender:
    """Sends each queued call's audio to the WebSocket, in order.

    The next call starts once the current one has its first audio, so that no gap opens between sentences.
    """

    def __init__(self, socket: WebSocket, status: ServerStatus) -> None:
        self._socket, self._status = socket, status
        #: These utterances have begun, and their `session.done` is not yet sent.
        self.utterances: set[Utterance] = set()
        self._sounded_at = -math.inf
        #: None in place of a call ends the utterance.
        self._waiting: deque[tuple[Utterance, Call | None]] = deque()
        self._changed = asyncio.Event()
        self._is_sounding = self._may_overlap = False
        self._task = asyncio.create_task(self._run())

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def begin(self, utterance: Utterance) -> None:
        self.utterances.add(utterance)
        self._status.unfinished.add(utterance)

    def enqueue(self, utterance: Utterance, calls: list[Call], is_last: bool = False) -> None:
        self._waiting += [(utterance, call) for call in calls]
        if is_last:
            self._waiting.append((utterance, None))
        self._changed.set()
        self._start_next()

    async def stop(self) -> None:
        """Cancels the current call and those that wait. No audio is sent after this."""
        self._task.cancel()
        self._status.unfinished.difference_update(self.utterances)
        for _, call in self._waiting:
            if call:
                call.cancel()
        with contextlib.suppress(asyncio.CancelledError, WebSocketDisconnect):
            await self._task

    async def restart(self) -> None:
        """Drops every utterance in progress, and is then ready for new ones."""
        await self.stop()
        if self._is_sounding:
            self._sounded_at = time.monotonic()
        self._waiting.clear()
        self.utterances.clear()
        self._is_sounding = False
        self._task = asyncio.create_task(self._run())

    async def send_error(self, error: Exception) -> None:
        failure = api_error(error)
        await self._send("error", message=str(failure), code=failure.code)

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
        output = utterance.output
        indices = {"utterance_index": utterance.index, "sentence_index": utterance.sentences}
        utterance.sentences += 1
        self._may_overlap = not call.request.live and len(call.request.text) <= _MAX_OVERLAPPED_CHARACTERS
        text = "" if call.request.live else call.request.text
        text = (without_readings(PAUSE.sub("", text)) if call.request.cleaned else text).strip()
        await self._send(
            "audio.start", **indices, sentence_text=text, format=output.format, sample_rate=output.rate, channels=1
        )
        encoder = output.encoder()
        buffered = [np.zeros(0, np.float32)]
        sent_bytes = 0
        truncated = False
        try:
            async for chunk in call:
                truncated = truncated or chunk.truncated
                self._is_sounding = utterance.has_sounded = True
                self._sounded_at = time.monotonic()
                self._start_next()
                samples = utterance.leveler.apply(chunk.samples)
                if utterance.stream_audio:
                    sent_bytes += await self._send_audio(await asyncio.to_thread(encoder.encode, samples))
                else:
                    buffered.append(samples)
            if utterance.stream_audio:
                sent_bytes += await self._send_audio(encoder.finish())
            else:
                whole = Speech(np.concatenate(buffered), output.native_rate)
                audio = await asyncio.to_thread(encode_whole, whole, output.format, output.rate)
                sent_bytes = await self._send_audio(audio)
        except SpeechError as error:
            utterance.failed = True
            await self.send_error(error)
        self._is_sounding = False
        utterance.leveler.end_segment()
        await self._send("audio.done", **indices, total_bytes=sent_bytes, error=utterance.failed, truncated=truncated)

    async def _send_audio(self, audio: bytes) -> int:
        if audio:
            await self._socket.send_bytes(audio)
        return len(audio)

    async def _send(self, message_type: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": message_type, **fields}))
