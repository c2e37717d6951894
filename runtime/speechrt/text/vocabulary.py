"""The words of a model that was trained on a closed set of them."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from speechrt.formats.files import read_text

log = logging.getLogger(__name__)

VOCABULARY_FILE = "vocabulary.txt"
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
_MAX_LISTED_WORDS = 5


class Vocabulary:
    """The words that a model can say, which are read from a file in its folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.words = _words(read_text(path))

    def others_in(self, text: str) -> list[str]:
        """Returns the words of `text` that the model does not know, each once."""
        return [word for word in dict.fromkeys(_words(text)) if word not in self.words]

    def warn_of_others(self, what: str, text: str, consequence: str) -> None:
        """Logs the words of `text` that the model does not know, with a variant for logs that hold no text."""
        if others := self.others_in(text):
            named = ", ".join(word[:40] for word in others[:_MAX_LISTED_WORDS])
            more = f" and {len(others) - _MAX_LISTED_WORDS} more" if len(others) > _MAX_LISTED_WORDS else ""
            message = "%s has words that this model does not know (%s%s), %s; its words are in %s"
            without_text = message % (what, f"{len(others)} of them", "", consequence, self._path)
            log.warning(message, what, named, more, consequence, self._path, extra={"without_text": without_text})


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("’", "'"))
