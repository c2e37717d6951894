"""The state that all routes share, and the translation of a caller's settings into a request."""

from __future__ import annotations

import asyncio
import base64
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from speechrt.audio.encode import AudioEncoder, output_rate
from speechrt.errors import InputError
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.spec import model_family
from speechrt.request import Options, Request, Voice, voice_from_bytes
from speechrt.text.cleaning.cleaner import TextCleaner
from speechrt.text.cleaning.lexicon import Entries, Lexicon, checked_entries
from speechrt.text.language import language_code
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt.voices.lookup import preset_voice
from speechrt.voices.speakers import speaker_voice
from speechrt.voices.store import EncodedVoice, VoiceStore, unknown_voice
from speechrt.voices.transcript import without_system_prefix
from speechrt_app.gateway.errors import ApiError
from speechrt_app.gateway.schema import Settings, VoiceId
from speechrt_app.gateway.word_check import WordCheck
from speechrt_app.server_status import ServerStatus
from speechrt_client.async_client import AsyncClient
from speechrt_triton.limits import Limits

_OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts")
_OPENAI_SNAPSHOT = re.compile(r"(?:tts-1|gpt-.*-tts)(?:-.*)?")
_OPENAI_VOICES = (
    *("alloy", "ash", "coral", "echo", "nova", "onyx", "sage", "ballad", "shimmer", "verse", "marin", "cedar", "fable"),
)


@dataclass(frozen=True)
class Output:
    """The audio format and sample rate that a caller gets. `native_rate` is the model's rate."""

    format: str
    native_rate: int
    rate: int

    def encoder(self) -> AudioEncoder:
        return AudioEncoder(self.format, self.native_rate, self.rate)


class Service:
    """The served model as callers see it, with its ids, voices and limits.

    The application sets `client` as it starts, because the client has to be made on its event loop.
    """

    client: AsyncClient

    def __init__(
        self,
        model: ModelFolder,
        name: str,
        limits: Limits,
        status: ServerStatus,
        api_keys: list[str],
        lexicon: Entries = (),
    ) -> None:
        """`name` is the name that the server was started with, which callers may use as a model id."""
        self.name, self.limits, self.status, self.api_keys = name, limits, status, api_keys
        #: A small file may decode to 60 MB, so few are read at once.
        self.decode_pool = ThreadPoolExecutor(2, "speechrt-decode")
        self.model_ids = list(dict.fromkeys((model.family, name, *_OPENAI_MODELS)))
        self.presets = model.voice_names()
        self.store = VoiceStore()
        self._model = model
        self._tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
        family = model_family(model.family)
        self.capabilities = family.capabilities
        self._notation = self.capabilities.notation(self._tokenizer)
        self._lexicon = Lexicon(lexicon)
        self.words = WordCheck(model, self._notation, self._lexicon)
        self._tokens_per_second = family.tokens_per_second(model)
        self._sample_rate = int(model.config["sample_rate"])

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.model_ids and not _OPENAI_SNAPSHOT.fullmatch(name):
            message = f"this server has no model called {name[:100]!r}; use {self.model_ids[0]}"
            raise ApiError(message, param="model", status=404, code="model_not_found")

    def output(self, settings: Settings, default_format: str) -> Output:
        name = settings.response_format or default_format
        with _blame_field("sample_rate"):
            return Output(name, self._sample_rate, output_rate(name, settings.sample_rate, self._sample_rate))

    async def options(self, settings: Settings) -> Options:
        """Returns the request's options. A clip overrides `voice`, since OpenAI's clients always have to send that."""
        self.check_model(settings.model)
        if settings.ref_text and settings.ref_audio is None:
            raise ApiError("ref_text is the transcript of a clip; send ref_audio too", "ref_text")
        voice: Voice | str | None
        if settings.ref_audio is None:
            voice = self._voice(settings.voice.id if isinstance(settings.voice, VoiceId) else settings.voice)
        else:
            pending_voice = self.decode_pool.submit(_inline_voice, settings.ref_audio, settings.ref_text)
            voice = await asyncio.wrap_future(pending_voice)
        with _blame_field("language"):
            language = language_code(settings.language)
        with _blame_field("lexicon"):
            given = settings.model_dump(include={"lexicon"}).get("lexicon")
            lexicon = checked_entries(given or ())
        return Options(
            voice=voice,
            instruct=settings.instructions,
            seed=settings.seed,
            speed=settings.speed,
            temperature=settings.temperature,
            normalize=settings.normalize,
            language=language,
            mode=settings.mode,
            lexicon=lexicon,
        )

    def text_cleaner(self, options: Options) -> TextCleaner:
        """Returns a cleaner that does to a text what the front end would do."""
        return TextCleaner(self._notation, [Lexicon(options["lexicon"]), self._lexicon], options["normalize"])

    def count_tokens(self, request: Request, seconds: float) -> tuple[int, int]:
        """Returns (text tokens, speech tokens). The text and the instruction are counted before normalization."""
        text_tokens = sum(len(self._tokenizer.encode(text or "")) for text in (request.text, request.instruct))
        return text_tokens, round(seconds * request.speed * self._tokens_per_second)

    def named_voice(self, name: str) -> Voice | EncodedVoice | None:
        """Reads the preset of this name, else the saved voice, else the model's speaker. Returns None for none."""
        if name in self.presets:
            return preset_voice(self._model, name)
        is_speaker = name in self._model.speakers and name not in self.store
        return speaker_voice(self._model, name) if is_speaker else self.store.load(name)

    def voice_names(self, saved: list[str]) -> list[str]:
        """Returns every name that a caller can give, once, in the order in which names are looked up."""
        return list(dict.fromkeys([*self.presets, *saved, *self._model.speakers]))

    def unknown_words(self, request: Request) -> dict[str, list[str]]:
        """Returns the words that the model lacks, in the request's text and in the transcript that it would use."""
        voice = self.named_voice(request.voice) if isinstance(request.voice, str) else request.voice
        transcript = without_system_prefix(voice.transcript) if isinstance(voice, Voice | EncodedVoice) else None
        mode = self.capabilities.mode_of(request, has_voice=voice is not None, has_transcript=bool(transcript))
        uses_transcript = "transcript" in self.capabilities.modes[mode].needs
        return {
            "input": self.words.unknown_in_text(request, transcript),
            "ref_text": self.words.unknown_in(transcript) if transcript and uses_transcript else [],
        }

    def _voice(self, name: str | None) -> str | None:
        """Resolves a voice's name. OpenAI's names are spread over the presets, and the default is the first preset.

        If the model has no presets, both mean the oldest saved voice.
        """
        if name and (name in self.presets or name in self.store or name in self._model.speakers):
            return name
        if name and name not in _OPENAI_VOICES:
            raise ApiError(str(unknown_voice(name, self.voice_names(self.store.usable_names()))), "voice")
        if self.presets:
            return self.presets[_OPENAI_VOICES.index(name) % len(self.presets) if name else 0]
        oldest = min(self.store.records(), key=lambda record: record.created_at, default=None)
        return oldest.name if oldest else None


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]


async def _request_id(connection: HTTPConnection) -> str:
    return connection.state.request_id


RequestId = Annotated[str, Depends(_request_id)]


def text_request(text: str, options: Options) -> Request:
    with _blame_field("input"):
        return Request(text, stream=True, **options)


def _inline_voice(encoded: str, transcript: str | None) -> Voice:
    with _blame_field("ref_audio"):
        payload = encoded.partition(";base64,")[2] if encoded.startswith("data:") else encoded
        try:
            content = base64.b64decode("".join(payload.split()), validate=True)
        except ValueError:
            content = b""
        if not content:
            raise InputError("ref_audio is not base64, and no URL or path is read; send data:audio/wav;base64,...")
        return voice_from_bytes(content, "ref_audio", transcript)


@contextmanager
def _blame_field(param: str) -> Iterator[None]:
    """Reports an `InputError` as an error in the field `param`."""
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), param) from None
