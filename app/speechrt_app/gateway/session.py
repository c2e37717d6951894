"""The WebSocket for live text: what the caller sends, turned into calls for the speaker."""

from __future__ import annotations

import asyncio
import contextlib
import json
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from speechrt.errors import InputError, SpeechError
from speechrt.request import Options, Request, clean_text
from speechrt.text.live import LiveText
from speechrt.text.markdown import plain_text
from speechrt.text.split import is_speakable
from speechrt_app.gateway.errors import api_error
from speechrt_app.gateway.schema import SessionConfig
from speechrt_app.gateway.service import Output, Served, Service
from speechrt_app.gateway.speaker import Speaker, Utterance
from speechrt_client.async_client import Call

router = APIRouter()
_MAX_CHARACTERS = 1 << 17
_TYPES = "session.config, input.text, input.done, input.cancel or session.close"


@router.websocket("/v1/audio/speech/stream")
async def stream(socket: WebSocket, service: Served) -> None:
    await socket.accept()
    session = Session(socket, service)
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

    def __init__(self, utterance: Utterance, config: SessionConfig, options: Options, service: Service) -> None:
        self.utterance, self._options, self._service = utterance, options, service
        self._granularity = granularity = config.split_granularity
        self._splitter = LiveText(granularity, config.normalize) if granularity in ("sentence", "clause") else None
        self._pieces: list[str] = []
        self._characters = 0
        self._live: Call | None = None

    def add(self, text: str) -> list[Call]:
        clean_text("the text", text)
        if self._characters + len(text) > _MAX_CHARACTERS:
            raise InputError(f"an utterance has at most {_MAX_CHARACTERS} characters; send input.done first")
        self._characters += len(text)
        if self._splitter:
            return self._calls(self._splitter.feed(text))
        if self._granularity == "none":
            self._pieces.append(text)
        elif self._live:
            self._live.append(text)
        else:
            request = Request(text, stream=True, live=True, granularity="token", **self._options)
            self._live = self._service.client.call(request)
            return [self._live]
        return []

    def end(self) -> list[Call]:
        if self._live:
            self._live.append("", is_last=True)
        return self._calls(self._splitter.finish() if self._splitter else ["".join(self._pieces)])

    def _calls(self, texts: list[str]) -> list[Call]:
        spoken = [text for text in texts if is_speakable(plain_text(text) if self._options["normalize"] else text)]
        return [self._service.client.call(Request(text, stream=True, **self._options)) for text in spoken]


class Session:
    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self.speaker = Speaker(socket)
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
                    current = self._current()
                    self.speaker.say(current.utterance, current.add(text))
                case "input.done":
                    current, self._input = self._current(), None
                    self.speaker.say(current.utterance, current.end(), is_last=True)
                case "input.cancel":
                    await self.speaker.stop()
                    self.speaker, self._input = Speaker(self._socket), None
                    await self._socket.send_json({"type": "session.cancelled", "utterance_index": self._utterances})
                case "session.close":
                    return False
                case _:
                    raise InputError(f"the message has no known type; use {_TYPES}")
        except (SpeechError, ValidationError) as error:
            await self._socket.send_text(json.dumps({"type": "error", "message": str(api_error(error))}))
        await asyncio.sleep(0)  # a flood of messages must not hold up the audio
        return True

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
            config, options, output = self._settings
            self._input = _Input(
                Utterance(self._utterances, output, config.stream_audio), config, options, self._service
            )
            self._utterances += 1
        return self._input


def _parse(frame: str | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(message := json.loads(frame or ""), dict):
            return message
    raise InputError('the frame is not a JSON object; send text frames such as {"type": "input.done"}')
