"""Cuts text into segments that are synthesised one by one."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import pairwise

from speechrt.text.language import CJK_LETTERS
from speechrt.text.marks import TAG
from speechrt.text.sentences import CLOSERS, sentence_ends

# These lengths are in characters for Chinese and Japanese, and in tokens otherwise.
_TARGET_LENGTH = 80
MIN_LENGTH = 60
_MIN_LAST_LENGTH = 20
MAX_SENTENCE_LENGTH = 100

#: A segment may also end at these marks, as it may in upstream's code.
_WEAK_STOP = re.compile(rf"[;:](?=\s)|(?<!\d)[；：、][{CLOSERS}]*(?<![“‘])")
# An overlong sentence is cut into clauses, failing that into words, and failing that anywhere outside a tag.
_SMALLER_PIECES = (
    re.compile(r".+?(?:[，、،]|,(?!\d)|\Z)", re.DOTALL),
    re.compile(rf"\s*(?:{TAG}|\S)+|\s+"),
    re.compile(rf"{TAG}|[A-Za-z\d.]{{1,20}}|.", re.DOTALL),
)


def is_speakable(text: str) -> bool:
    return re.search(r"[^\W_]", text) is not None


def is_unspaced(text: str) -> bool:
    """Returns whether a text is mostly Chinese or Japanese."""
    return len(re.findall(f"[{CJK_LETTERS}]", text)) > len(re.findall(f"[^\\W\\d{CJK_LETTERS}]+", text))


def with_stop(text: str) -> str:
    """Ends a text with a stop, unless it ends in punctuation. The models speak until they have read one."""
    if re.search(rf"[.?!;:,…。？！；：、，।॥؟،][ {CLOSERS}]*\Z", text[-20:]):
        return text
    return text + ("。" if is_unspaced(text) else ".")


def split_segments(text: str, count_tokens: Callable[[str], int]) -> list[str]:
    """Packs whole sentences into segments of about the length that the models were trained on."""
    length = len if is_unspaced(text) else count_tokens
    cuts = sorted({0, *sentence_ends(text), *(stop.end() for stop in _WEAK_STOP.finditer(text)), len(text)})
    segments, lengths = [""], [0]
    for start, end in pairwise(cuts):
        for piece, piece_length in _shorten(text[start:end], length, _SMALLER_PIECES):
            if lengths[-1] + piece_length > _TARGET_LENGTH and lengths[-1] > MIN_LENGTH:
                segments.append("")
                lengths.append(0)
            segments[-1] += piece
            lengths[-1] += piece_length
    if len(segments) > 1 and lengths[-1] < _MIN_LAST_LENGTH:
        segments[-2:] = [segments[-2] + segments[-1]]
    return list(filter(is_speakable, segments))


def _shorten(text: str, length: Callable[[str], int], pieces: tuple[re.Pattern[str], ...]) -> list[tuple[str, int]]:
    """Returns pieces of a text that are short enough, with their lengths."""
    text_length = length(text)
    if not pieces or text_length <= MAX_SENTENCE_LENGTH:
        return [(text, text_length)]
    return [short for piece in pieces[0].findall(text) for short in _shorten(piece, length, pieces[1:])]
