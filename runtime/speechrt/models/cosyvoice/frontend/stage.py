"""CosyVoice's prompts, voices and voice conversion, for the front end."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.cosyvoice.config import SPEECH_TOKENIZER_FILE, Config
from speechrt.models.cosyvoice.frontend.formatter import CosyVoiceFormatter
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.frontend.voice_encoder import VoiceEncoder
from speechrt.models.cosyvoice.voice import VoicePrompt
from speechrt.pipeline.capabilities import Capabilities, Mode
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.request import Conditioning, Request

CAPABILITIES = Capabilities(
    "CosyVoice",
    {
        "instruct": Mode(("instruction",), takes_instruction=True),
        "zero_shot": Mode(("transcript",)),
        "cross_lingual": Mode(),
    },
    converts=True,
    interleaves=True,
    samples_tokens=True,
)


def encoder_name(model: ModelFolder) -> str:
    """Returns the voice encoder's name. It is the same for a model and its fine-tunes, which share speech tokens."""
    return f"{model.family} {model.files[SPEECH_TOKENIZER_FILE]}"


class CosyVoiceFrontend(FrontendStage):
    """The front end stage, with CosyVoice's voice encoder and prompt formatter."""

    def __init__(self, model: ModelFolder) -> None:
        self._config = config = Config.from_dict(model.config)
        self._voice_encoder = VoiceEncoder(model.path, config)
        mel, speaker = np.zeros((0, config.flow.mel_bins), np.float32), np.zeros(config.flow.speaker_dim, np.float32)
        self.no_voice = VoicePrompt(np.zeros(0, np.int64), mel, speaker).as_conditioning("no voice")
        super().__init__(model, CAPABILITIES, self._voice_encoder, encoder_name(model), config.tokens_per_second)

    def formatter(self, request: Request, mode: str, voice: Conditioning, transcript: str | None) -> CosyVoiceFormatter:
        if voice is self.no_voice:
            self.warn_unprompted(request, "give a reference clip")
        prompts = PromptBuilder(
            self._tokenizer,
            transcript,
            request.instruct,
            voice_tokens=VoicePrompt.of(voice).tokens.tolist(),
            markup=request.markup,
            has_system_prompt=self._config.llm.has_system_prompt,
        )
        return CosyVoiceFormatter(prompts, self._config, request.exact_tokens)

    def tokens_of(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.int64]:
        return self._voice_encoder.tokens_of(samples, rate)
