"""A request's text and voice to the LLM's segments; or, to convert a voice, its speech to tokens."""

from __future__ import annotations

import secrets
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from speechrt.audio.loudness import cut_at_pauses
from speechrt.cosyvoice.config import MAX_SEGMENT_FRAMES, TOKENIZER_FILE, Config
from speechrt.cosyvoice.prompt import PromptBuilder
from speechrt.cosyvoice.segmenter import Segmenter, TokenSegmenter, is_verbatim, spoken_part
from speechrt.cosyvoice.tokenizer import TextTokenizer
from speechrt.cosyvoice.voice_encoder import VoiceEncoder
from speechrt.cosyvoice.voice_lookup import VoiceLookup
from speechrt.errors import InputError
from speechrt.messages import AppendText, Begin, Done, EndText, Message, Start, Tokens
from speechrt.model_folder import ModelFolder
from speechrt.request import MAX_CLIP_SECONDS, NOTHING_TO_SAY, Request, Voice
from speechrt.stage import Stage
from speechrt.text.live import LiveText
from speechrt.text.markdown import plain_text
from speechrt.text.normalize import normalize
from speechrt.text.split import paragraphs
from speechrt.text.vocabulary import VOCABULARY_FILE, Vocabulary

_MAX_PROMPT_TEXT_TOKENS = 1024


@dataclass
class _Request:
    id: str
    request: Request
    segmenter: Segmenter
    #: None once no more text can come.
    live: LiveText | None = None
    #: Text, or the speech to convert.
    pieces: deque[str | NDArray[np.float32]] = field(default_factory=deque)
    has_spoken: bool = False


class FrontendStage(Stage[_Request]):
    """Each step takes one paragraph of one request, so a long document starts at once and holds up nobody."""

    name = "frontend"
    reads_text = True

    def __init__(self, model: ModelFolder, config: Config) -> None:
        super().__init__(max_batch=1)
        self._config = config
        self._tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
        self._encoder = VoiceEncoder(model.path, config)
        self._voices = VoiceLookup(model, self._encoder, config.flow)
        self._vocabulary = Vocabulary(model.path / VOCABULARY_FILE) if VOCABULARY_FILE in model.files else None

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Start)
        request = message.request
        voice, transcript = self._voices.find(request)
        style = request.markup, self._config.llm.has_system_prompt
        prompts = PromptBuilder(self._tokenizer, transcript, request.instruct, voice.tokens.tolist(), *style)
        if len(prompts.build("").prompt_text_ids) > _MAX_PROMPT_TEXT_TOKENS:
            raise InputError(f"the transcript or instruction is over {_MAX_PROMPT_TEXT_TOKENS} tokens; shorten it")
        if transcript and not request.instruct and request.source is None:
            self._check_words("the transcript", transcript, request, "so leave it out")

        def on_text(text: str) -> None:
            self._check_words("the text", text, request, "which it will skip or garble")

        room = MAX_SEGMENT_FRAMES // self._config.flow.frames_per_token - len(voice.tokens)
        kind = TokenSegmenter if request.granularity == "token" else Segmenter
        state = _Request(
            message.request_id, request, kind(message.request_id, request, prompts, self._config, room, on_text)
        )
        if request.source is not None:
            state.pieces += cut_at_pauses(request.source.samples, request.source.sample_rate, MAX_CLIP_SECONDS)
        elif request.live:
            state.live = LiveText(request.granularity, request.normalize)
            self._queue(state, state.live.feed(request.text))
        else:
            self._queue(state, [request.text if is_verbatim(request, request.text) else plain_text(request.text)])
        seed = secrets.randbits(63) if request.seed is None else request.seed
        options = request.temperature, request.speed, request.trace, 1 / self._config.tokens_per_second / request.speed
        return state, [Begin(state.id, voice, request.stream, seed, *options)]

    def accept(self, state: _Request, message: Message) -> None:
        if state.live and isinstance(message, AppendText):
            self._queue(state, state.live.feed(message.text))
        elif state.live and isinstance(message, EndText):
            self._queue(state, state.live.finish())
            state.live = None

    def can_run(self, state: _Request) -> bool:
        return bool(state.pieces) or not state.live

    def is_drained(self, state: _Request) -> bool:
        return not state.pieces

    def warm_up(self) -> None:
        for text, language in (("1 word.", "en"), ("1个字。", "zh")):
            normalize(text, self._tokenizer.tags, language)
        self._encoder.encode(Voice(np.zeros(self._config.sample_rate, np.float32), self._config.sample_rate))

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"voice_bytes": self._encoder.cached_bytes}

    def run(self, batch: list[_Request]) -> list[Message]:
        (state,) = batch
        self.count_batch(1)
        out = self._read(state, state.pieces.popleft()) if state.pieces else []
        state.has_spoken |= bool(out)
        if state.live or state.pieces:
            return out
        if not state.has_spoken and not state.request.live:
            raise InputError(NOTHING_TO_SAY)
        return [*out, *state.segmenter.end(), Done(state.id)]

    def _read(self, state: _Request, piece: str | NDArray[np.float32]) -> list[Message]:
        if isinstance(piece, str):
            return list(state.segmenter.add(piece))
        assert state.request.source is not None
        return [Tokens(state.id, self._encoder.tokens_of(piece, state.request.source.sample_rate), ends_segment=True)]

    def _queue(self, state: _Request, pieces: list[str]) -> None:
        """Sentences that arrive together share segments."""
        if state.request.granularity == "token":
            state.pieces += pieces
        elif text := "".join(pieces):
            state.pieces += [text] if is_verbatim(state.request, text) else paragraphs(text)

    def _check_words(self, what: str, text: str, request: Request, consequence: str) -> None:
        # The benchmark's speech has a set length, and nobody listens to it.
        if self._vocabulary and request.exact_tokens is None:
            self._vocabulary.warn_of_others(what, spoken_part(text, request), consequence)
