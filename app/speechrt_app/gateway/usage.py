"""What a request used, in tokens, for APIs that report it."""

from __future__ import annotations

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.spec import model_family
from speechrt.request import Request
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer


class Usage:
    def __init__(self, model: ModelFolder) -> None:
        self._tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
        self._tokens_per_second = model_family(model.family).tokens_per_second(model)

    def of(self, request: Request, seconds: float) -> tuple[int, int]:
        """Tokens of the text and instruction as they were written, and of the speech."""
        written = sum(len(self._tokenizer.encode(text or "")) for text in (request.text, request.instruct))
        return written, round(seconds * request.speed * self._tokens_per_second)
