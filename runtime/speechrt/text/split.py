"""Cutting text into segments that are synthesised one by one."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable

from speechrt.text.normalize import is_chinese

# In characters for Chinese, and in tokens otherwise.
_TARGET_LENGTH = 80
_MIN_LENGTH = 60
_MIN_LAST_LENGTH = 20
_MAX_SENTENCE_LENGTH = 100

_MAX_PARAGRAPH_CHARACTERS = 2000

_STOPS = ".?!;:"
_CHINESE_STOPS = "。？！；：、.?!;"
# Where an overlong sentence is cut, best first: clauses, words, anywhere outside a tag.
_WEAKER_CUTS = (r"(?<=[,，。？！؟।])", r"(?=\s)", r"(?![^\[<]{0,16}[\]>])")


def paragraphs(text: str) -> list[str]:
    """Pieces that are quick to normalise: a book with no blank lines is cut between sentences."""
    pieces = []
    for rest in re.split(r"\n\s*\n", text):
        while len(rest) > _MAX_PARAGRAPH_CHARACTERS:
            head = rest[:_MAX_PARAGRAPH_CHARACTERS]
            pieces.append(take_sentences(head)[0] or head.rpartition(" ")[0] or head)
            rest = rest[len(pieces[-1]) :]
        pieces.append(rest)
    return [piece for piece in pieces if piece.strip()]


def take_sentences(text: str) -> tuple[str, str]:
    """Complete sentences, and the rest. A stop counts once a space follows it, so that "3." can become "3.5"."""
    end = max((match.end() for match in re.finditer(r'[.?!]["”]?(?=\s)|[。？！]”?|\n\s*\n', text)), default=0)
    return text[:end], text[end:]


def is_speakable(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LN" for character in text)


def split_segments(text: str, count_tokens: Callable[[str], int]) -> list[str]:
    """Whole sentences, packed to about the length that the models were trained on."""
    chinese = is_chinese(text)
    stops, length = (_CHINESE_STOPS, len) if chinese else (_STOPS, count_tokens)
    if not re.search(f'[{stops}]["”]?$', text):
        text += "。" if chinese else "."
    sentences = re.findall(f'[^{stops}]*[{stops}]+["”]?', text)

    segments = [""]
    for piece in (piece for sentence in sentences for piece in _shorten(sentence, length, _WEAKER_CUTS)):
        if length(segments[-1] + piece) > _TARGET_LENGTH and length(segments[-1]) > _MIN_LENGTH:
            segments.append("")
        segments[-1] += piece
    if len(segments) > 1 and length(segments[-1]) < _MIN_LAST_LENGTH:
        segments[-2:] = [segments[-2] + segments[-1]]
    return list(filter(is_speakable, segments))


def _shorten(text: str, length: Callable[[str], int], cuts: tuple[str, ...]) -> list[str]:
    if not cuts or length(text) <= _MAX_SENTENCE_LENGTH:
        return [text]
    return [piece for part in re.split(cuts[0], text) if part for piece in _shorten(part, length, cuts[1:])]
