"""Cuts cleaned text that arrives in pieces, at the places where more text can no longer change how it is read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from speechrt.text.language import CJK_LETTERS, shown_language
from speechrt.text.marks import PAUSE, TAG
from speechrt.text.normalize.english.words import continues_span, opens_span
from speechrt.text.sentences import LOOKAHEAD_CHARACTERS, MAX_QUOTATION_CHARACTERS, sentence_ends

Granularity = Literal["sentence", "clause", "token"]

#: A sentence that runs on past this is spoken as far as it has come.
_MAX_WAITING_CHARACTERS = 500
#: A longer paragraph is cut between sentences, so that each piece is quick to normalise.
MAX_PARAGRAPH_CHARACTERS = 2000

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
# A word that a space does not yet follow is matched too, so that the search passes over it in one go.
_WORD = re.compile(rf"(?P<word>(?:{TAG}|[^\s{CJK_LETTERS}])+)(?P<is_spaced>(?=\s))?|[{CJK_LETTERS}]{{4}}")


class LiveText:
    """Buffers text, and releases it by the paragraph, the sentence, the clause or the phrase. A pause ends a piece.

    The cuts depend on the text alone, and not on the pieces in which it came.
    """

    def __init__(self, granularity: Granularity | Literal["paragraph"], knows_language: bool = False) -> None:
        """`knows_language` says that the request names its language, so no number need wait for a sign of it."""
        self._granularity = granularity
        self._knows_language = knows_language
        self._waiting = ""
        #: The end of the text that has been released, in which a quotation may have been opened.
        self._released = ""
        #: The part of the current sentence that has been released shows its language.
        self._has_shown_language = False

    def feed(self, text: str, is_last: bool = False) -> list[str]:
        self._waiting += text
        ready = []
        while cut := self._next_cut() or (is_last and len(self._waiting)):
            ready.append(self._waiting[:cut])
            if self._granularity in ("clause", "token"):
                goes_on = not self._ends_sentence(cut)
                self._has_shown_language = goes_on and (self._has_shown_language or bool(shown_language(ready[-1])))
            self._released = (self._released + ready[-1])[-MAX_QUOTATION_CHARACTERS:]
            self._waiting = self._waiting[cut:]
        return ready

    def _next_cut(self) -> int:
        """Returns the length of the next piece, or 0 if it is not complete yet."""
        limit = MAX_PARAGRAPH_CHARACTERS if self._granularity == "paragraph" else _MAX_WAITING_CHARACTERS
        head = self._waiting[:limit]
        pause = PAUSE.search(head)
        text = head[: pause.start()] if pause else head
        if cut := next(self._cuts(text), pause.end() if pause else 0):
            return cut
        if len(head) < limit:
            return 0
        return max(self._sentence_ends(head), default=0) or max(self._phrase_ends(head), default=limit)

    def _cuts(self, text: str) -> Iterator[int]:
        if self._granularity == "paragraph":
            yield from (blank.end() for blank in _BLANK_LINE.finditer(text))
        elif self._granularity == "sentence":
            yield from self._sentence_ends(text)
        else:
            for cut in self._phrase_ends(text) if self._granularity == "token" else self._sentence_ends(text, True):
                # A span waits for the words that show its language, but not past the end of its sentence.
                is_known = self._knows_language or self._has_shown_language
                is_readable = is_known or not re.search(r"[\d&.+=%@]", text[:cut]) or shown_language(text[:cut])
                if is_readable or self._ends_sentence(cut):
                    yield cut

    def _ends_sentence(self, cut: int) -> bool:
        return cut in self._sentence_ends(self._waiting[: cut + LOOKAHEAD_CHARACTERS])

    def _sentence_ends(self, text: str, and_clauses: bool = False) -> Iterator[int]:
        start = len(self._released)
        return (end - start for end in sentence_ends(self._released + text, start, and_clauses))

    def _phrase_ends(self, text: str) -> Iterator[int]:
        """Yields the ends of the words after which text may be cut, up to the end of the first sentence.

        A number waits for the words that may be its unit or more of it. So does a word that may lead into a number, and
        a stop that is not known to end its sentence.
        """
        sentence_end = next(self._sentence_ends(text), 0)
        is_open = False
        for match in _WORD.finditer(text):
            if sentence_end and match.end() >= sentence_end:
                break
            word = match["word"]
            if word and match["is_spaced"] is None:
                continue
            is_open = bool(word) and (opens_span(word) or (is_open and continues_span(word)))
            if not is_open:
                yield match.end()
        if sentence_end:
            yield sentence_end
