"""Interleaves live text with speech: in each turn the LLM reads 5 text tokens and then generates 15 speech tokens."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.models.cosyvoice.frontend.prompt import Prompt, embedding_ids
from speechrt.pipeline.segmenter import Turn

TURN_TEXT, TURN_SPEECH = 5, 15


class Interleaver:
    """Cuts one segment's text into turns. The voice's transcript and speech fill the first turns."""

    def __init__(self, prompt: Prompt, config: LlmConfig) -> None:
        """`prompt` must have been built for an empty text."""
        self._config = config
        known = prompt.prompt_text_ids + prompt.text_ids
        head = known.index(config.end_of_prompt_id) + 1 if config.has_system_prompt else 0
        self._unread = [config.start_id, *embedding_ids(known[:head], config)]
        self._text, self._speech = known[head:], prompt.speech_tokens
        # With a fast speaker, the turns would use up the voice's speech before its transcript, and the LLM would say
        # the rest of the transcript. Both are left out then.
        if len(self._speech) * TURN_TEXT < len(self._text) * TURN_SPEECH:
            self._text, self._speech = [], []
        self.text_tokens = self.speech_tokens = 0

    def add(self, text_ids: list[int]) -> list[Turn]:
        """Takes more text, and returns the turns that it completes in which the LLM has tokens to generate."""
        self._text += text_ids
        self.text_tokens += len(text_ids)
        turns = []
        while len(self._text) >= TURN_TEXT:
            voice_speech = self._speech[:TURN_SPEECH]
            self._unread += embedding_ids(self._text[:TURN_TEXT], self._config) + voice_speech
            self._text, self._speech = self._text[TURN_TEXT:], self._speech[TURN_SPEECH:]
            if count := TURN_SPEECH - len(voice_speech):
                turns.append(Turn(self._unread, count, count, pauses=True))
                self._unread = []
                self.speech_tokens += count
        return turns

    def last_ids(self) -> list[int]:
        """Returns the ids of the last turn, after which the LLM speaks until it stops.

        They end with what is left of the voice's speech, which upstream drops.
        """
        return [*self._unread, *embedding_ids(self._text, self._config), self._config.task_id, *self._speech]
