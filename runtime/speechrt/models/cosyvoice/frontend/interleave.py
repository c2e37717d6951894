"""Live text at token level: the LLM reads 5 text tokens and then says 15 speech tokens, in turns."""

from __future__ import annotations

from typing import NamedTuple

from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.models.cosyvoice.frontend.prompt import Prompt

TURN_TEXT, TURN_SPEECH = 5, 15


class InterleavedTurn(NamedTuple):
    #: To read, in the id space of `Embeddings`.
    ids: list[int]
    speech_tokens: int


class Interleaver:
    """One segment. The voice's transcript and speech take the first turns."""

    def __init__(self, prompt: Prompt, config: LlmConfig) -> None:
        """`prompt` is that of an empty text."""
        self._config = config
        known = prompt.prompt_text_ids + prompt.text_ids
        head = known.index(config.end_of_prompt_id) + 1 if config.has_system_prompt else 0
        self._unread = [config.start_id, *self._shifted(known[:head])]
        self._text, self._speech = known[head:], prompt.speech_tokens
        # Turns would use up so fast a speaker's speech before the transcript, and the LLM would say the rest of that.
        if len(self._speech) * TURN_TEXT < len(self._text) * TURN_SPEECH:
            self._text, self._speech = [], []
        self.text_tokens = self.speech_tokens = 0

    def add(self, text_ids: list[int]) -> list[InterleavedTurn]:
        self._text += text_ids
        self.text_tokens += len(text_ids)
        turns = []
        while len(self._text) >= TURN_TEXT:
            heard = self._speech[:TURN_SPEECH]
            self._unread += self._shifted(self._text[:TURN_TEXT]) + heard
            self._text, self._speech = self._text[TURN_TEXT:], self._speech[TURN_SPEECH:]
            if len(heard) < TURN_SPEECH:
                turns.append(InterleavedTurn(self._unread, TURN_SPEECH - len(heard)))
                self._unread = []
        self.speech_tokens += sum(turn.speech_tokens for turn in turns)
        return turns

    def last_ids(self) -> list[int]:
        """After these the LLM speaks until it stops. Upstream drops what is left of the voice's speech here."""
        return [*self._unread, *self._shifted(self._text), self._config.task_id, *self._speech]

    def _shifted(self, text_ids: list[int]) -> list[int]:
        return [self._config.speech_vocab + token for token in text_ids]
