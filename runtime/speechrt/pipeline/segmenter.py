"""Splits one request's text into segments, and has the family format them as the LLM's prompts."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from speechrt.errors import InputError
from speechrt.request import Request
from speechrt.text.language import detect
from speechrt.text.normalize import normalize
from speechrt.text.split import MAX_SENTENCE_LENGTH, MIN_LENGTH, is_speakable, split_segments
from speechrt.text.tokenizer import TextTokenizer

_ENDS_SENTENCE = re.compile(r"[.?!。？！]\W*$")


class Turn(NamedTuple):
    """Ids for the LLM to read, and limits on what it then generates. It becomes a `Prefill` message."""

    ids: list[int]
    min_tokens: int
    max_tokens: int
    pauses: bool = False


class PromptFormatter(ABC):
    """Lays out the segments of one request as a family's prompts."""

    def spoken_part(self, text: str) -> str:
        """Returns the part of `text` that is spoken, without any prefix that only instructs the model."""
        return text

    @abstractmethod
    def whole(self, text: str) -> list[Turn]:
        """Returns the turns of one complete segment."""

    def add(self, text_ids: list[int]) -> list[Turn]:
        """Adds text to the open segment, or opens one, and returns the turns that are ready.

        Only a family that interleaves text with speech implements this and `close`.
        """
        raise NotImplementedError

    def close(self) -> list[Turn]:
        """Ends the open segment, and returns its remaining turns."""
        raise NotImplementedError


def too_long(seconds: float) -> InputError:
    return InputError(
        f"the text needs more than the {seconds:.0f} s that fit in one segment with this voice; shorten it, or leave "
        "normalisation on so that it is split"
    )


def is_verbatim(request: Request, text: str) -> bool:
    """Returns whether the text reaches the model as it is, without being normalised or split."""
    return not request.normalize or (request.markup and "<|" in text and "|>" in text)


class Segmenter:
    """Normalises each piece of a request's text, and splits it into whole segments."""

    def __init__(
        self, request: Request, formatter: PromptFormatter, tokenizer: TextTokenizer, on_text: Callable[[str], None]
    ) -> None:
        """`on_text` is called with the text as the model gets it."""
        self._request, self._formatter, self._tokenizer, self._on_text = request, formatter, tokenizer, on_text
        self._language = "en"

    def add(self, piece: str) -> list[Turn]:
        texts = self.split(piece)
        self._on_text(self._formatter.spoken_part(" ".join(texts)))
        return [turn for text in texts for turn in self._formatter.whole(text)]

    def end(self) -> list[Turn]:
        """Returns the turns that remain once no more text can come."""
        return []

    def split(self, text: str) -> list[str]:
        if not is_speakable(self._formatter.spoken_part(text)):
            return []
        if is_verbatim(self._request, text):
            return [text.strip()]
        self._language = self._request.language or detect(text, self._language)
        text = normalize(text, self._tokenizer.tags, self._language)
        return split_segments(text, lambda part: len(self._tokenizer.encode(part)))


class TokenSegmenter(Segmenter):
    """A segmenter for live text that is spoken token by token.

    Each piece is a word or a few, and adds turns to the open segment. The segment closes at the end of a sentence once
    it is long enough, or anywhere once it is too long.
    """

    _open_tokens = 0
    _sentence = ""

    def add(self, piece: str) -> list[Turn]:
        if not self._open_tokens and not is_speakable(piece):
            return []
        self._sentence = ("" if _ENDS_SENTENCE.search(self._sentence) else self._sentence[-200:]) + piece
        self._language = self._request.language or detect(self._sentence, self._language)
        text = piece.strip()
        if self._request.normalize:
            text = normalize(text, self._tokenizer.tags, self._language, is_whole=False)
        self._on_text(self._formatter.spoken_part(text))
        is_spaced = self._open_tokens and piece[0].isspace() and (self._language != "zh" or text[:1].isascii())
        ids = self._tokenizer.encode(" " + text if is_spaced else text)
        out: list[Turn] = []
        for start in range(0, len(ids), MAX_SENTENCE_LENGTH):
            part = ids[start : start + MAX_SENTENCE_LENGTH]
            out += self._formatter.add(part)
            self._open_tokens += len(part)
            if self._open_tokens >= (MIN_LENGTH if _ENDS_SENTENCE.search(text) else MAX_SENTENCE_LENGTH):
                out += self._close()
        return out

    def end(self) -> list[Turn]:
        if not self._open_tokens:
            return []
        needs_stop = self._request.normalize and self._sentence.rstrip()[-1].isalnum()
        stop = self._tokenizer.encode("。" if self._language in ("zh", "ja") else ".") if needs_stop else []
        return self._formatter.add(stop) + self._close()

    def _close(self) -> list[Turn]:
        self._open_tokens = 0
        return self._formatter.close()
