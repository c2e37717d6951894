"""Builds the LLM's prompt in each mode."""

from __future__ import annotations

from dataclasses import dataclass

from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.text.tokenizer import TextTokenizer
from speechrt.voices.transcript import END_OF_PROMPT

SYSTEM_PROMPT = "You are a helpful assistant."


def embedding_ids(text_ids: list[int], config: LlmConfig) -> list[int]:
    """Moves text tokens into the id space of `Embeddings`, where they follow the speech ids."""
    return [config.speech_vocab + token for token in text_ids]


@dataclass(frozen=True)
class Prompt:
    """One segment's prompt: the text that conditions the LLM, the text to speak, and the voice's speech tokens."""

    prompt_text_ids: list[int]
    #: The number of these sets the limits on the speech's length.
    text_ids: list[int]
    speech_tokens: list[int]

    def prefill_ids(self, config: LlmConfig) -> list[int]:
        """Returns the whole prompt in the id space of `Embeddings`."""
        text = embedding_ids(self.prompt_text_ids + self.text_ids, config)
        return [config.start_id, *text, config.task_id, *self.speech_tokens]


@dataclass(frozen=True)
class PromptBuilder:
    """Builds the prompts of one request.

    An instruction selects instruct mode. Without one, a transcript selects zero-shot mode. With neither, the mode is
    cross-lingual.
    """

    tokenizer: TextTokenizer
    transcript: str | None
    instruct: str | None
    voice_tokens: list[int]
    markup: bool = False
    has_system_prompt: bool = True

    def build(self, text: str) -> Prompt:
        text_ids = self.tokenizer.encode(text, self.markup)
        if self.instruct:
            instruction = f"{SYSTEM_PROMPT} {self.instruct}" if self.has_system_prompt else self.instruct
            return Prompt(self._with_marker(instruction), text_ids, [])
        system = self._with_marker(SYSTEM_PROMPT) if self.has_system_prompt else []
        if not self.transcript:
            return Prompt([], text_ids if self._has_marker(text) else system + text_ids, [])
        transcript_ids = self.tokenizer.encode(self.transcript, self.markup)
        if not self._has_marker(self.transcript):
            return Prompt(system + transcript_ids, text_ids, self.voice_tokens)
        # A transcript with nothing after the marker is upstream's syntax for an instruction. The voice's speech is left
        # out then, since speech without its words would make the LLM drop text.
        return Prompt(transcript_ids, text_ids, [] if self.transcript.endswith(END_OF_PROMPT) else self.voice_tokens)

    def _with_marker(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) + self.tokenizer.encode(END_OF_PROMPT, markup=True)

    def _has_marker(self, text: str) -> bool:
        return self.markup and END_OF_PROMPT in text
