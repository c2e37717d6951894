"""Cuts text that arrives in pieces, at the places where more text can no longer change how it is read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from speechrt.text.language import CJK_LETTERS
from speechrt.text.markdown import Markdown
from speechrt.text.split import is_abbreviation, sentence_ends

Granularity = Literal["sentence", "clause", "token"]

#: A sentence that runs on past this is spoken as far as it has come.
_MAX_WAITING_CHARACTERS = 500
_WORD_END = re.compile(rf"(?<!\S)(\S+)(?=\s)|[，。？！；：、]|[{CJK_LETTERS}]{{4}}")
_MONTH = re.compile(r"(?:Jan|Febr)uary|March|April|May|June|July|August|(?:Septem|Octo|Novem|Decem)ber")


class LiveText:
    """Buffers live text, and releases it by the sentence, the clause or the phrase.

    The cuts depend on the text alone, and not on the pieces in which it came.
    """

    def __init__(self, granularity: Granularity, strip_markdown: bool = True) -> None:
        self._granularity = granularity
        self._markdown = Markdown() if strip_markdown else None
        self._waiting = ""

    def feed(self, text: str) -> list[str]:
        ready = []
        for word in self._markdown.feed(text) if self._markdown else text:
            self._waiting += word
            while cut := self._next_cut():
                ready.append(self._waiting[:cut])
                self._waiting = self._waiting[cut:]
        return ready

    def finish(self) -> list[str]:
        ready = self.feed("\n")
        rest, self._waiting = self._waiting, ""
        return [*ready, rest] if rest.strip() else ready

    def _next_cut(self) -> int:
        text = self._waiting
        and_clauses = self._granularity == "clause"
        cuts = _phrase_ends(text) if self._granularity == "token" else sentence_ends(text, and_clauses)
        cut = next(cuts, 0)
        return max(_phrase_ends(text), default=len(text)) if not cut and len(text) > _MAX_WAITING_CHARACTERS else cut


def _phrase_ends(text: str) -> Iterator[int]:
    """Yields the ends of the words after which text may be cut.

    A number waits for the next word, which may be its unit or more of it. So does a word that may lead into a number,
    such as a symbol, a month or an abbreviation.
    """
    for match in _WORD_END.finditer(text):
        word = match[1]
        ends_sentence = word and re.search(r"[.?!]\W*$", word) and not re.fullmatch(r"\d{1,2}\.", word)
        is_open = word and not ends_sentence and (re.search(r"\d", word) or not re.search(r"\w", word))
        if not (is_open or (word and (is_abbreviation(word) or _MONTH.fullmatch(word)))):
            yield match.end()
