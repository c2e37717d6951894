"""Formats what the LLM reads for a segment, and limits how long it may speak."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import MAX_SEGMENT_FRAMES, Config
from speechrt.models.cosyvoice.frontend.interleave import Interleaver
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.pipeline.segmenter import PromptFormatter, Turn, too_long
from speechrt.voices.transcript import END_OF_PROMPT

# A segment has between this few and this many speech tokens for each text token.
_MIN_RATIO, _MAX_RATIO = 2, 20


class CosyVoiceFormatter(PromptFormatter):
    """Formats one request's segments. The voice's tokens count towards each segment's limit on length."""

    def __init__(self, prompts: PromptBuilder, config: Config, exact_tokens: int | None) -> None:
        self._prompts = prompts
        self._config = config
        self._exact_tokens = exact_tokens
        #: This holds the open segment of live text, if there is one.
        self._interleaver: Interleaver | None = None
        self._max_tokens = MAX_SEGMENT_FRAMES // config.flow.frames_per_token - len(prompts.voice_tokens)

    def spoken_part(self, text: str) -> str:
        return text.rpartition(END_OF_PROMPT)[2] if self._prompts.markup else text

    def whole(self, text: str) -> list[Turn]:
        prompt = self._prompts.build(text)
        count, exact = len(prompt.text_ids), self._exact_tokens
        least, most = (_MIN_RATIO * count, _MAX_RATIO * count) if exact is None else (exact, exact)
        if least > self._max_tokens:
            raise too_long(self._max_tokens / self._config.tokens_per_second)
        return [Turn(prompt.prefill_ids(self._config.llm), least, min(most, self._max_tokens))]

    def add(self, text_ids: list[int]) -> list[Turn]:
        self._interleaver = self._interleaver or Interleaver(self._prompts.build(""), self._config.llm)
        return self._interleaver.add(text_ids)

    def close(self) -> list[Turn]:
        interleaver, self._interleaver = self._interleaver, None
        assert interleaver is not None
        spoken = interleaver.speech_tokens
        least, most = (ratio * interleaver.text_tokens - spoken for ratio in (_MIN_RATIO, _MAX_RATIO))
        return [Turn(interleaver.last_ids(), max(0, least), min(most, self._max_tokens - spoken))]
