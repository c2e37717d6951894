"""Replaces characters that only typesetting tells apart from their plain forms."""

from __future__ import annotations

import re
import unicodedata

_LIGATURES = "ﬀﬁﬂﬃﬄﬅﬆĳĲ"
_ROMAN_NUMERALS = "".join(map(chr, range(0x2160, 0x216C)))
#: Other full-width commas, stops and brackets are left alone, since they are the punctuation of Chinese and Japanese.
_FULL_WIDTH = "".join(c for c in map(chr, range(0xFF01, 0xFF5B)) if c.isalnum()) + "％＋－＝＄＃＠＆／￥￡￦"
#: These are the soft hyphen, the zero-width space, the word joiner and the byte order mark.
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"

_PLAIN_FORMS = str.maketrans(
    {character: unicodedata.normalize("NFKC", character) for character in _LIGATURES + _ROMAN_NUMERALS + _FULL_WIDTH}
    | dict.fromkeys(_INVISIBLE, "")
    | dict.fromkeys("\u2010\u2011", "-")
)
_MAX_ACCENTS = 8
#: Between full-width digits, a full-width comma or point is part of the number.
_MARK_IN_NUMBER = re.compile("(?<=[０-９])(?:，(?=[０-９]{3}(?![０-９]))|．(?=[０-９]))")
_OPEN_NUMBER = re.compile(r"[０-９][０-９，．]{0,40}\Z")


def plain_characters(text: str) -> str:
    text = _MARK_IN_NUMBER.sub(lambda mark: unicodedata.normalize("NFKC", mark[0]), text)
    return unicodedata.normalize("NFC", text.translate(_PLAIN_FORMS))


class Characters:
    """Applies `plain_characters` to text that arrives in pieces.

    A last letter waits, since its accent may follow, and so does a full-width number.
    """

    def __init__(self) -> None:
        self._unread = ""

    def feed(self, text: str, is_last: bool) -> str:
        text = self._unread + text
        if not is_last and (number := _OPEN_NUMBER.search(text)):
            self._unread = number[0]
            return plain_characters(text[: number.start()])
        text = plain_characters(text)
        end = len(text)
        while not is_last and end > max(0, len(text) - _MAX_ACCENTS) and unicodedata.category(text[end - 1])[0] in "LM":
            end -= 1
            if not unicodedata.combining(text[end]):
                break
        self._unread = text[end:]
        return text[:end]
