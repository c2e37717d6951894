"""Cuts text into segments that are synthesised one by one."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator

from speechrt.text.language import CJK_LETTERS

# These lengths are in characters for Chinese and Japanese, and in tokens otherwise.
_TARGET_LENGTH = 80
MIN_LENGTH = 60
_MIN_LAST_LENGTH = 20
MAX_SENTENCE_LENGTH = 100

_MAX_PARAGRAPH_CHARACTERS = 2000

_STOPS = ".?!;:"
_CHINESE_STOPS = "。？！；：、.?!;"
# An overlong sentence is cut at clauses, failing that at words, and failing that anywhere outside a tag.
_WEAKER_CUTS = (r"(?<=[，。？！؟।])|(?<=,)(?!\d)", r"(?=\s)", r"(?![^\[<]{0,16}[\]>])")

_CLOSERS = r"""["”’')\]）」』]*"""
# A stop counts once a space follows it, so that "3." can become "3.5".
_SENTENCE_END = rf"[.?!…]{_CLOSERS}(?=\s)|[。？！।॥؟]{_CLOSERS}|\n\s*\n"
_CLAUSE_END = r"(?<!\d)[,;:](?=\s)|[，；：،؛]"
_ABBREVIATION = re.compile(
    r"\W*(?:Mrs?|Ms|Dr|Prof|St|Mt|Sr|Jr|Gen|Capt|Lt|Rev|Nr|Fig|vs|approx|bzw|ca|[A-HJ-Z]|(?:[A-Za-z]\.)+[A-Za-z])\."
)


def paragraphs(text: str) -> list[str]:
    """Splits text into pieces that are quick to normalise. A book with no blank lines is cut between sentences."""
    pieces = []
    for rest in re.split(r"\n\s*\n", text):
        while len(rest) > _MAX_PARAGRAPH_CHARACTERS:
            head = rest[:_MAX_PARAGRAPH_CHARACTERS]
            whole_sentences = head[: max(sentence_ends(head), default=0)]
            pieces.append(whole_sentences or head.rpartition(" ")[0] or head)
            rest = rest[len(pieces[-1]) :]
        pieces.append(rest)
    return [piece for piece in pieces if piece.strip()]


def sentence_ends(text: str, and_clauses: bool = False) -> Iterator[int]:
    """Yields the offset after each sentence. An abbreviation, an initial or a list's number does not end one."""
    for match in re.finditer(f"{_SENTENCE_END}|{_CLAUSE_END}" if and_clauses else _SENTENCE_END, text):
        line = text[max(0, match.end() - 40) : match.end()].rpartition("\n")[2].split()
        if not line or not (is_abbreviation(line[-1]) or re.fullmatch(r"\d{1,3}\.", " ".join(line))):
            yield match.end()


def is_abbreviation(word: str) -> bool:
    return _ABBREVIATION.fullmatch(word) is not None


def is_speakable(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LN" for character in text)


def split_segments(text: str, count_tokens: Callable[[str], int]) -> list[str]:
    """Packs whole sentences into segments of about the length that the models were trained on."""
    chinese = re.search(f"[{CJK_LETTERS}]", text) is not None
    stops, length = (_CHINESE_STOPS, len) if chinese else (_STOPS, count_tokens)
    if not re.search(f'[{stops}]["”]?$', text):
        text += "。" if chinese else "."
    # Where digits are kept, 3.5 and 10:30 are not cut.
    sentences = re.findall(rf'(?:[^{stops}]|(?<=\d)[.:](?=\d))*[{stops}]+["”]?', text)

    segments = [""]
    for piece in (piece for sentence in sentences for piece in _shorten(sentence, length, _WEAKER_CUTS)):
        if length(segments[-1] + piece) > _TARGET_LENGTH and length(segments[-1]) > MIN_LENGTH:
            segments.append("")
        segments[-1] += piece
    if len(segments) > 1 and length(segments[-1]) < _MIN_LAST_LENGTH:
        segments[-2:] = [segments[-2] + segments[-1]]
    return list(filter(is_speakable, segments))


def _shorten(text: str, length: Callable[[str], int], cuts: tuple[str, ...]) -> list[str]:
    if not cuts or length(text) <= MAX_SENTENCE_LENGTH:
        return [text]
    return [piece for part in re.split(cuts[0], text) if part for piece in _shorten(part, length, cuts[1:])]
