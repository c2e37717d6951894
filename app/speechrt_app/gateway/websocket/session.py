"""The WebSocket for live text: what the caller sends, turned into calls for the speaker."""

from __future__ import annotations

import asyncio
import contextlib
import json
from functools import partial
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from speechrt.errors import InputError, SpeechError
from speechrt.request import Options, Request, clean_text
from speechrt.text.live import LiveText
from speechrt.text.markdown import plain_text
from speechrt.text.split import is_speakable
from speechrt_app.gateway.errors import api_error
from speechrt_app.gateway.middleware.body_limit import MAX_JSON_MARKS, json_marks
from speechrt_app.gateway.schema import SessionConfig
from speechrt_app.gateway.service import Output, RequestId, Served, Service
from speechrt_app.gateway.websocket.audio_sender import AudioSender, Utterance
from speechrt_client.async_client import Call

router = APIRouter()
_MAX_CHARACTERS = 1 << 17
#: Of one session.
_MAX_UTTERANCES, _MAX_WAITING_SENTENCES = 32, 4096
#: Splitting takes time, in which no other caller gets audio.
_SLICE_CHARACTERS = 500
_TYPES = "session.config, input.text, input.done, input.cancel or session.close"


@router.websocket("/v1/audio/speech/stream")
async def stream(socket: WebSocket, service: Served, request_id: RequestId) -> None:
    await socket.accept()
    session = WebSocketSession(socket, service, request_id)
    with contextlib.suppress(WebSocketDisconnect):
        try:
            while (frame := await socket.receive())["type"] != "websocket.disconnect":
                if not await session.handle(frame.get("text")):
                    break
            else:
                return
        finally:
            await session.speaker.stop()
        await socket.close()


class _Input:
    """One utterance's text. At token level it is one call; otherwise each sentence or clause has its own."""

    def __init__(
        self, utterance: Utterance, config: SessionConfig, options: Options, service: Service, request_id: str
    ) -> None:
        self.utterance, self._options = utterance, options
        self._call = partial(service.client.call, log_id=request_id)
        self._granularity = granularity = config.split_granularity
        self._splitter = LiveText(granularity, config.normalize) if granularity in ("sentence", "clause") else None
        self._pieces: list[str] = []
        self._characters = 0
        is_held = not config.stream_audio and not self._splitter
        self._most = min(_MAX_CHARACTERS, service.limits.max_buffered_characters) if is_held else _MAX_CHARACTERS
        self._live: Call | None = None

    def count(self, text: str) -> None:
        clean_text("the text", text)
        if self._characters + len(text) > self._most:
            raise InputError(f"an utterance has at most {self._most} characters; send input.done first")
        self._characters += len(text)

    def add(self, text: str) -> list[Call]:
        if self._splitter:
            return self._calls(self._splitter.feed(text))
        if self._granularity == "none":
            self._pieces.append(text)
        elif self._live:
            self._live.append(text)
        else:
            request = Request(text, stream=True, live=True, granularity="token", **self._options)
            self._live = self._call(request)
            return [self._live]
        return []

    def end(self) -> list[Call]:
        if self._live:
            self._live.append("", is_last=True)
        return self._calls(self._splitter.finish() if self._splitter else ["".join(self._pieces)])

    def _calls(self, texts: list[str]) -> list[Call]:
        spoken = [text for text in texts if is_speakable(plain_text(text) if self._options["normalize"] else text)]
        return [self._call(Request(text, stream=True, **self._options)) for text in spoken]


class WebSocketSession:
    def __init__(self, socket: WebSocket, service: Service, request_id: str) -> None:
        self._socket, self._service, self._request_id = socket, service, request_id
        self.speaker = AudioSender(socket, service.status)
        self._settings: tuple[SessionConfig, Options, Output] | None = None
        self._input: _Input | None = None
        self._utterances = 0

    async def handle(self, frame: str | None) -> bool:
        """False once the caller has closed the session."""
        try:
            message = _parse(frame)
            match message.get("type"):
                case "session.config":
                    await self._configure(message)
                case "input.text":
                    if not isinstance(text := message.get("text"), str):
                        raise InputError('input.text has no "text"; give it a string')
                    await self._read(self._current(), text)
                case "input.done":
                    current, self._input = self._current(), None
                    self.speaker.say(current.utterance, current.end(), is_last=True)
                case "input.cancel":
                    await self.speaker.restart()
                    self._input = None
                    await self._socket.send_json({"type": "session.cancelled", "utterance_index": self._utterances})
                case "session.close":
                    return False
                case _:
                    raise InputError(f"the message has no known type; use {_TYPES}")
        except (SpeechError, ValidationError) as error:
            failure = api_error(error)
            await self._socket.send_text(json.dumps({"type": "error", "message": str(failure), "code": failure.code}))
        await asyncio.sleep(0)  # a flood of messages must not hold up the audio
        return True

    async def _read(self, current: _Input, text: str) -> None:
        current.count(text)
        for start in range(0, len(text), _SLICE_CHARACTERS):
            if self.speaker.backlog >= _MAX_WAITING_SENTENCES:
                cause = f"{_MAX_WAITING_SENTENCES} sentences wait, so this text is dropped from character {start} on"
                raise InputError(f"{cause}; send it once some have played")
            self.speaker.say(current.utterance, current.add(text[start : start + _SLICE_CHARACTERS]))
            await asyncio.sleep(0)

    async def _configure(self, message: dict[str, Any]) -> None:
        if self._input:
            raise InputError("an utterance is open; send input.done or input.cancel before session.config")
        self._settings = None  # no text is spoken in an earlier voice by mistake
        config = SessionConfig.model_validate(message)
        options = await self._service.options(config)
        self._settings = config, options, self._service.output(config, "pcm" if config.stream_audio else "wav")

    def _current(self) -> _Input:
        if self._settings is None:
            raise InputError("there is no valid session.config; send one first")
        if self._input is None:
            self._service.status.check_ready()
            if len(self.speaker.utterances) >= _MAX_UTTERANCES:
                raise InputError(f"{_MAX_UTTERANCES} utterances wait; send this one after a session.done")
            config, options, output = self._settings
            self.speaker.begin(utterance := Utterance(self._utterances, output, config.stream_audio))
            self._input = _Input(utterance, config, options, self._service, self._request_id)
            self._utterances += 1
        return self._input


def _parse(frame: str | None) -> dict[str, Any]:
    if frame and json_marks(frame.encode()) > MAX_JSON_MARKS:
        raise InputError("the frame has too much text or too many values; send the text in smaller pieces")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(frame or ""), dict):
            return message
    raise InputError('the frame is not a JSON object; send text frames such as {"type": "input.done"}')
