"""The first stage, which turns a request's text and voice into prompts, or a recording to convert into tokens."""

from __future__ import annotations

import logging
import secrets
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from speechrt.audio.loudness import cut_at_pauses
from speechrt.errors import InputError
from speechrt.formats.model_folder import ModelFolder
from speechrt.pipeline.capabilities import Capabilities
from speechrt.pipeline.messages import AppendText, Begin, Done, EndText, Message, Prefill, Start, Tokens
from speechrt.pipeline.segmenter import PromptFormatter, Segmenter, TokenSegmenter, Turn, is_verbatim
from speechrt.pipeline.stage import Stage
from speechrt.request import MAX_CLIP_SECONDS, NOTHING_TO_SAY, Conditioning, Request, Voice
from speechrt.text.live import LiveText
from speechrt.text.markdown import plain_text
from speechrt.text.normalize import normalize
from speechrt.text.split import paragraphs
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt.text.vocabulary import VOCABULARY_FILE, Vocabulary
from speechrt.voices.cache import CachingEncoder
from speechrt.voices.lookup import VoiceLookup

log = logging.getLogger(__name__)

_MAX_PROMPT_TEXT_TOKENS = 1024


@dataclass
class _Request:
    id: str
    request: Request
    segmenter: Segmenter
    #: The live text is None once no more of it can come.
    live: LiveText | None = None
    #: These pieces of text, or of the speech to convert, have yet to be read.
    pieces: deque[str | NDArray[np.float32]] = field(default_factory=deque)
    has_spoken: bool = False


class FrontendStage(Stage[_Request]):
    """The base of every family's front end. A subclass supplies the `formatter` of its prompts.

    Each step reads one paragraph of one request, so a long document starts at once and delays no other request.
    """

    name = "frontend"
    has_dedicated_thread = True  # Encoding a new voice must not stall streams that are playing.
    reads_text = True

    #: The networks get this conditioning when a request has no voice.
    no_voice = Conditioning("no voice")

    def __init__(
        self,
        model: ModelFolder,
        capabilities: Capabilities,
        encoder: CachingEncoder | None,
        encoder_name: str,
        tokens_per_second: float,
    ) -> None:
        super().__init__(max_batch=1)
        self._capabilities = capabilities
        self._encoder = encoder
        self._token_seconds = 1 / tokens_per_second
        self._has_warned = False
        self._tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
        self._voices = VoiceLookup(model, self._encode, encoder_name)
        self._vocabulary = Vocabulary(model.path / VOCABULARY_FILE) if VOCABULARY_FILE in model.files else None

    @abstractmethod
    def formatter(self, request: Request, mode: str, voice: Conditioning, transcript: str | None) -> PromptFormatter:
        """Returns the formatter of one request's prompts. `transcript` is None unless the mode needs one."""

    def tokens_of(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.int64]:
        """Returns the speech tokens of a recording. Only a family that converts voices implements it."""
        raise NotImplementedError

    def warn_unprompted(self, request: Request, remedy: str) -> None:
        """Warns once that the model speaks with no voice. The benchmark's requests cause no warning."""
        if not self._has_warned and request.exact_tokens is None:
            self._has_warned = True
            log.warning("no voice was given and the model has none, so it speaks unprompted; %s", remedy)

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Start)
        request = message.request
        found, transcript = self._voices.find(request)
        voice = found or self.no_voice
        mode = self._capabilities.mode_of(request, has_voice=bool(found), has_transcript=bool(transcript))
        transcript = transcript if "transcript" in self._capabilities.modes[mode].needs else None
        if len(self._tokenizer.encode(transcript or request.instruct or "")) > _MAX_PROMPT_TEXT_TOKENS:
            raise InputError(f"the transcript or instruction is over {_MAX_PROMPT_TEXT_TOKENS} tokens; shorten it")
        formatter = self.formatter(request, mode, voice, transcript)
        if transcript and request.source is None:
            self._check_words("the transcript", formatter.spoken_part(transcript), request, "so leave it out")

        def on_text(text: str) -> None:
            self._check_words("the text", text, request, "which it will skip or garble")

        segmenter_class = TokenSegmenter if request.granularity == "token" else Segmenter
        state = _Request(message.request_id, request, segmenter_class(request, formatter, self._tokenizer, on_text))
        if request.source is not None:
            state.pieces += cut_at_pauses(request.source.samples, request.source.sample_rate, MAX_CLIP_SECONDS)
        elif request.live:
            state.live = LiveText(request.granularity, request.normalize)
            self._queue(state, state.live.feed(request.text))
        else:
            self._queue(state, [request.text if is_verbatim(request, request.text) else plain_text(request.text)])
        seed = secrets.randbits(63) if request.seed is None else request.seed
        begin = Begin(
            state.id,
            voice,
            stream=request.stream,
            seed=seed,
            temperature=request.temperature,
            speed=request.speed,
            trace=request.trace,
            token_seconds=self._token_seconds / request.speed,
        )
        return state, [begin]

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
        if self._encoder:
            self._encoder.encode(Voice(np.zeros(24_000, np.float32), 24_000))

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"voice_bytes": self._encoder.cached_bytes if self._encoder else 0}

    def run(self, batch: list[_Request]) -> list[Message]:
        (state,) = batch
        self.count_batch(1)
        out = self._read(state, state.pieces.popleft()) if state.pieces else []
        state.has_spoken |= bool(out)
        if state.live or state.pieces:
            return out
        if not state.has_spoken and not state.request.live:
            raise InputError(NOTHING_TO_SAY)
        return [*out, *_prefills(state, state.segmenter.end()), Done(state.id)]

    def _encode(self, voice: Voice) -> Conditioning:
        if self._encoder is None:
            raise InputError(
                f"{self._capabilities.title} cannot clone a clip; use a preset from `speechrt voices import`"
            )
        return self._encoder.encode(voice)

    def _read(self, state: _Request, piece: str | NDArray[np.float32]) -> list[Message]:
        if isinstance(piece, str):
            return _prefills(state, state.segmenter.add(piece))
        assert state.request.source is not None
        return [Tokens(state.id, self.tokens_of(piece, state.request.source.sample_rate), ends_segment=True)]

    def _queue(self, state: _Request, pieces: list[str]) -> None:
        """Queues text to be read. Sentences that arrive together are joined, so that they can share a segment."""
        if state.request.granularity == "token":
            state.pieces += pieces
        elif text := "".join(pieces):
            state.pieces += [text] if is_verbatim(state.request, text) else paragraphs(text)

    def _check_words(self, what: str, text: str, request: Request, consequence: str) -> None:
        # The benchmark's speech has a set length, and nobody listens to it.
        if self._vocabulary and request.exact_tokens is None:
            self._vocabulary.warn_of_others(what, text, consequence)


def _prefills(state: _Request, turns: list[Turn]) -> list[Message]:
    return [Prefill(state.id, np.array(t.ids, np.int64), t.min_tokens, t.max_tokens, t.pauses) for t in turns]
