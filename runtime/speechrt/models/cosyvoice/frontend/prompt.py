"""The LLM's prefill in each mode."""

from __future__ import annotations

from dataclasses import dataclass

from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.text.tokenizer import TextTokenizer

SYSTEM_PROMPT = "You are a helpful assistant."
END_OF_PROMPT = "<|endofprompt|>"


@dataclass(frozen=True)
class Prompt:
    prompt_text_ids: list[int]
    #: Their number sets the limits on the speech's length.
    text_ids: list[int]
    speech_tokens: list[int]

    def prefill_ids(self, config: LlmConfig) -> list[int]:
        """In the id space of `Embeddings`."""
        text = [config.speech_vocab + token for token in self.prompt_text_ids + self.text_ids]
        return [config.start_id, *text, config.task_id, *self.speech_tokens]


@dataclass(frozen=True)
class PromptBuilder:
    """An instruction selects instruct mode; otherwise a transcript selects zero-shot; otherwise it is cross-lingual."""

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
            return Prompt(self._closed(instruction), text_ids, [])
        system = self._closed(SYSTEM_PROMPT) if self.has_system_prompt else []
        if not self.transcript:
            return Prompt([], text_ids if self._has_marker(text) else system + text_ids, [])
        transcript_ids = self.tokenizer.encode(self.transcript, self.markup)
        if not self._has_marker(self.transcript):
            return Prompt(system + transcript_ids, text_ids, self.voice_tokens)
        # With nothing after the marker this is upstream's instruct syntax. Speech without its words would drop text.
        return Prompt(transcript_ids, text_ids, [] if self.transcript.endswith(END_OF_PROMPT) else self.voice_tokens)

    def _closed(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) + self.tokenizer.encode(END_OF_PROMPT, markup=True)

    def _has_marker(self, text: str) -> bool:
        return self.markup and END_OF_PROMPT in text
