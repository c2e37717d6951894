"""VibeVoice's windows of text, for the front end."""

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
#: A segment's most latents. Speech takes two or three to a token.
_LATENTS_PER_TOKEN, _SPARE_LATENTS = 8, 30


class _VibeVoiceFormatter(PromptFormatter):
    """Every window but the last is a turn that pauses, in which the model cannot stop and lose the rest."""

    def __init__(self, tokenizer: TextTokenizer, config: Config, voice_length: int, exact: int | None) -> None:
        self._tokenizer, self._config, self._room, self._exact = tokenizer, config, config.context - voice_length, exact
        self._unread: list[int] = []
        self._tokens = self._latents = 0

    def whole(self, text: str) -> list[Turn]:
        ids = self._tokenizer.encode(text.strip() + "\n")
        if self._exact:
            ids = ids[: -(-self._exact // WINDOW_SPEECH) * WINDOW_TEXT]
        if len(ids) + (self._exact or 2 * len(ids)) > self._room:
            raise too_long(self._room / self._config.step_shape.per_second * 2 / 3)
        return self.add(ids) + self._last()

    def add(self, text_ids: list[int]) -> list[Turn]:
        self._unread, self._tokens, turns = self._unread + text_ids, self._tokens + len(text_ids), []
        while len(self._unread) > WINDOW_TEXT:
            turns.append(Turn(self._unread[:WINDOW_TEXT], WINDOW_SPEECH, WINDOW_SPEECH, pauses=True))
            self._unread, self._latents = self._unread[WINDOW_TEXT:], self._latents + WINDOW_SPEECH
        return turns

    def close(self) -> list[Turn]:
        """A stop and the line break after it may be one token."""
        stop = self._tokenizer.decode(self._unread[-1:])
        if is_stop := re.fullmatch(r"[^\w\s\ufffd]+", stop):
            self._unread, self._tokens = self._unread[:-1], self._tokens - 1
        return self.add(self._tokenizer.encode(stop + "\n" if is_stop else "\n")) + self._last()

    def _last(self) -> list[Turn]:
        most = min(_LATENTS_PER_TOKEN * self._tokens + _SPARE_LATENTS, self._room - self._tokens)
        left = (self._exact or most) - self._latents
        turn = Turn(self._unread, left if self._exact else 1, left)
        self._unread, self._tokens, self._latents = [], 0, 0
        return [turn]


class VibeVoiceFrontend(FrontendStage):
    def __init__(self, model: ModelFolder) -> None:
        self._config = config = Config.from_dict(model.config)
        super().__init__(model, CAPABILITIES, None, config.preset_kind, config.step_shape.per_second)

    def formatter(self, request: Request, mode: str, voice: Conditioning, transcript: str | None) -> PromptFormatter:
        if not voice.tensors:
            self.warn_unprompted(request, "import a preset with `speechrt voices import`, and name it")
        length = voice.tensors["speech"].shape[2] if voice.tensors else 0
        return _VibeVoiceFormatter(self._tokenizer, self._config, length, request.exact_tokens)
