"""What the LLM reads for a segment, and how long it may speak."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import MAX_SEGMENT_FRAMES, Config
from speechrt.models.cosyvoice.frontend.interleave import Interleaver
from speechrt.models.cosyvoice.frontend.prompt import END_OF_PROMPT, PromptBuilder
from speechrt.pipeline.segmenter import PromptFormatter, Turn, too_long

# Speech tokens per text token.
_MIN_RATIO, _MAX_RATIO = 2, 20


class CosyVoiceFormatter(PromptFormatter):
    _open: Interleaver | None = None

    def __init__(self, prompts: PromptBuilder, config: Config, exact_tokens: int | None) -> None:
        self._prompts, self._config, self._exact = prompts, config, exact_tokens
        self._room = MAX_SEGMENT_FRAMES // config.flow.frames_per_token - len(prompts.voice_tokens)

    def spoken_part(self, text: str) -> str:
        return text.rpartition(END_OF_PROMPT)[2] if self._prompts.markup else text

    def whole(self, text: str) -> list[Turn]:
        prompt, exact = self._prompts.build(text), self._exact
        count = len(prompt.text_ids)
        least, most = (_MIN_RATIO * count, _MAX_RATIO * count) if exact is None else (exact, exact)
        if least > self._room:
            raise too_long(self._room / self._config.tokens_per_second)
        return [Turn(prompt.prefill_ids(self._config.llm), least, min(most, self._room))]

    def add(self, text_ids: list[int]) -> list[Turn]:
        self._open = self._open or Interleaver(self._prompts.build(""), self._config.llm)
        return [Turn(ids, count, count, pauses=True) for ids, count in self._open.add(text_ids)]

    def close(self) -> list[Turn]:
        turns, self._open = self._open, None
        assert turns is not None
        least, most = (ratio * turns.text_tokens - turns.speech_tokens for ratio in (_MIN_RATIO, _MAX_RATIO))
        return [Turn(turns.last_ids(), max(0, least), min(most, self._room - turns.speech_tokens))]
