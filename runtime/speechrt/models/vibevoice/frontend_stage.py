"""VibeVoice's front end, which cuts text into the windows that the model reads."""

from __future__ import annotations

import re

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.vibevoice.config import WINDOW_SPEECH, WINDOW_TEXT, Config
from speechrt.pipeline.capabilities import Capabilities, Mode
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.pipeline.segmenter import PromptFormatter, Turn, too_long
from speechrt.request import Conditioning, Request
from speechrt.text.tokenizer import TextTokenizer

CAPABILITIES = Capabilities("VibeVoice", {"preset": Mode()}, interleaves=True)
#: A segment has at most this many latents per text token, plus the extra ones. Speech takes two or three per token.
_LATENTS_PER_TOKEN, _EXTRA_LATENTS = 8, 30


class _VibeVoiceFormatter(PromptFormatter):
    """Makes a turn of each window. All but the last pause, so the model cannot stop early and lose the rest."""

    def __init__(self, tokenizer: TextTokenizer, config: Config, voice_length: int, exact: int | None) -> None:
        self._tokenizer, self._config, self._exact = tokenizer, config, exact
        self._free_positions = config.context - voice_length
        self._unread: list[int] = []
        self._tokens = self._latents = 0

    def whole(self, text: str) -> list[Turn]:
        ids = self._tokenizer.encode(text.strip() + "\n")
        if self._exact:
            ids = ids[: -(-self._exact // WINDOW_SPEECH) * WINDOW_TEXT]
        if len(ids) + (self._exact or 2 * len(ids)) > self._free_positions:
            raise too_long(self._free_positions / self._config.step_shape.per_second * 2 / 3)
        return self.add(ids) + self._last_turn()

    def add(self, text_ids: list[int]) -> list[Turn]:
        self._unread = self._unread + text_ids
        self._tokens += len(text_ids)
        turns = []
        while len(self._unread) > WINDOW_TEXT:
            turns.append(Turn(self._unread[:WINDOW_TEXT], WINDOW_SPEECH, WINDOW_SPEECH, pauses=True))
            self._unread = self._unread[WINDOW_TEXT:]
            self._latents += WINDOW_SPEECH
        return turns

    def close(self) -> list[Turn]:
        """Ends the segment with a line break. A final stop is encoded again with it, as the two may be one token."""
        stop = self._tokenizer.decode(self._unread[-1:])
        if is_stop := re.fullmatch(r"[^\w\s\ufffd]+", stop):
            self._unread, self._tokens = self._unread[:-1], self._tokens - 1
        return self.add(self._tokenizer.encode(stop + "\n" if is_stop else "\n")) + self._last_turn()

    def _last_turn(self) -> list[Turn]:
        limit = min(_LATENTS_PER_TOKEN * self._tokens + _EXTRA_LATENTS, self._free_positions - self._tokens)
        remaining = (self._exact or limit) - self._latents
        turn = Turn(self._unread, remaining if self._exact else 1, remaining)
        self._unread, self._tokens, self._latents = [], 0, 0
        return [turn]


class VibeVoiceFrontend(FrontendStage):
    """The front end of a model that has no voice encoder, and so takes only imported presets."""

    def __init__(self, model: ModelFolder) -> None:
        self._config = config = Config.from_dict(model.config)
        super().__init__(model, CAPABILITIES, None, config.preset_layout, config.step_shape.per_second)

    def formatter(self, request: Request, mode: str, voice: Conditioning, transcript: str | None) -> PromptFormatter:
        if not voice.tensors:
            self.warn_unprompted(request, "import a preset with `speechrt voices import`, and name it")
        length = voice.tensors["speech"].shape[2] if voice.tensors else 0
        return _VibeVoiceFormatter(self._tokenizer, self._config, length, request.exact_tokens)
