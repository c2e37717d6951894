"""One request's text to the LLM's segments."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from speechrt.cosyvoice.config import Config
from speechrt.cosyvoice.interleaving import Interleaver
from speechrt.cosyvoice.prompt import END_OF_PROMPT, PromptBuilder
from speechrt.errors import InputError
from speechrt.messages import Segment
from speechrt.request import Request
from speechrt.text.language import detect
from speechrt.text.normalize import normalize
from speechrt.text.split import MAX_SENTENCE_LENGTH, MIN_LENGTH, is_speakable, split_segments

# Speech tokens per text token.
_MIN_RATIO, _MAX_RATIO = 2, 20
_ENDS_SENTENCE = re.compile(r"[.?!。？！]\W*$")


def spoken_part(text: str, request: Request) -> str:
    return text.rpartition(END_OF_PROMPT)[2] if request.markup else text


def is_verbatim(request: Request, text: str) -> bool:
    return not request.normalize or (request.markup and "<|" in text and "|>" in text)


class Segmenter:
    """Each piece of text gives whole segments."""

    def __init__(
        self,
        request_id: str,
        request: Request,
        prompts: PromptBuilder,
        config: Config,
        room: int,
        on_text: Callable[[str], None],
    ) -> None:
        """`room` is the speech tokens that fit in a segment. `on_text` sees the text as the model gets it."""
        self._id, self._request, self._prompts, self._config = request_id, request, prompts, config
        self._room, self._on_text = room, on_text
        self._tokenizer, self._language = prompts.tokenizer, "en"

    def add(self, piece: str) -> list[Segment]:
        texts = self.split(piece)
        self._on_text(" ".join(texts))
        return list(map(self._segment, texts))

    def end(self) -> list[Segment]:
        return []

    def split(self, text: str) -> list[str]:
        if not is_speakable(spoken_part(text, self._request)):
            return []
        if is_verbatim(self._request, text):
            return [text.strip()]
        self._language = self._request.language or detect(text, self._language)
        text = normalize(text, self._tokenizer.tags, self._language)
        return split_segments(text, lambda part: len(self._tokenizer.encode(part)))

    def _segment(self, text: str) -> Segment:
        prompt, exact = self._prompts.build(text), self._request.exact_tokens
        count = len(prompt.text_ids)
        least, most = (_MIN_RATIO * count, _MAX_RATIO * count) if exact is None else (exact, exact)
        if least > self._room:
            raise InputError(
                f"the text needs more than the {self._room / self._config.tokens_per_second:.0f} s that fit in one "
                "segment with this voice; shorten it, or leave normalisation on so that it is split"
            )
        return Segment(self._id, np.array(prompt.prefill_ids(self._config.llm)), least, min(most, self._room))


class TokenSegmenter(Segmenter):
    """Each piece is a word or a few, and adds turns to a segment. That ends at a sentence's end, once it is long."""

    _open: Interleaver | None = None
    _sentence = ""

    def add(self, piece: str) -> list[Segment]:
        if self._open is None and not is_speakable(piece):
            return []
        self._sentence = ("" if _ENDS_SENTENCE.search(self._sentence) else self._sentence[-200:]) + piece
        self._language = self._request.language or detect(self._sentence, self._language)
        text = piece.strip()
        if self._request.normalize:
            text = normalize(text, self._tokenizer.tags, self._language, is_whole=False)
        self._on_text(text)
        is_spaced = self._open and piece[0].isspace() and (self._language != "zh" or text[:1].isascii())
        ids, out = self._tokenizer.encode(" " + text if is_spaced else text), []
        for start in range(0, len(ids), MAX_SENTENCE_LENGTH):
            out += self._read(ids[start : start + MAX_SENTENCE_LENGTH])
            assert self._open is not None
            if self._open.text_tokens >= (MIN_LENGTH if _ENDS_SENTENCE.search(text) else MAX_SENTENCE_LENGTH):
                out.append(self._close(self._open))
        return out

    def end(self) -> list[Segment]:
        if self._open is None:
            return []
        needs_stop = self._request.normalize and self._sentence.rstrip()[-1].isalnum()
        out = self._read(self._tokenizer.encode("。" if self._language in ("zh", "ja") else ".") if needs_stop else [])
        return [*out, self._close(self._open)]

    def _read(self, ids: list[int]) -> list[Segment]:
        self._open = self._open or Interleaver(self._prompts.build(""), self._config.llm)
        return [Segment(self._id, np.array(ids), count, count, pauses=True) for ids, count in self._open.add(ids)]

    def _close(self, turns: Interleaver) -> Segment:
        self._open = None
        least, most = (ratio * turns.text_tokens - turns.speech_tokens for ratio in (_MIN_RATIO, _MAX_RATIO))
        return Segment(self._id, np.array(turns.last_ids()), max(0, least), min(most, self._room - turns.speech_tokens))
