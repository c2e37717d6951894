"""Finds the words of a request that a model with a closed vocabulary lacks, as the front end does for its log."""

from __future__ import annotations

from collections.abc import Iterator

from speechrt.formats.model_folder import ModelFolder
from speechrt.pipeline.text_input import TextInput
from speechrt.request import Request
from speechrt.text.cleaning.lexicon import Lexicon
from speechrt.text.marks import Notation
from speechrt.text.reader import TextReader
from speechrt.text.vocabulary import VOCABULARY_FILE, Vocabulary


class WordCheck:
    """Compares texts with a model's vocabulary. `known` is None if the model can say any word."""

    def __init__(self, model: ModelFolder, notation: Notation, lexicon: Lexicon) -> None:
        self._notation, self._lexicon = notation, lexicon
        self._vocabulary = Vocabulary(model.path / VOCABULARY_FILE) if VOCABULARY_FILE in model.files else None
        self.known = self._vocabulary.words if self._vocabulary else None

    def unknown_in_text(self, request: Request, transcript: str | None) -> list[str]:
        """The text is read first, so a number or a lexicon's entry counts as the words that are spoken for it."""
        return self.unknown_in(" ".join(self._spoken(request, transcript))) if self.known else []

    def unknown_in(self, spoken: str) -> list[str]:
        return self._vocabulary.others_in(spoken) if self._vocabulary else []

    def _spoken(self, request: Request, transcript: str | None) -> Iterator[str]:
        text, reader = TextInput(request, self._notation, self._lexicon), TextReader(request.language, transcript)
        while text.is_ready:
            for piece in text.next_pieces():
                # The lengths of the segments do not matter here, so no tokens are counted.
                parts = reader.segments(piece, lambda _: 0) if request.normalize else [piece]
                yield from (part for part in parts if isinstance(part, str))
