"""Every size of a VibeVoice-Realtime model, as the converter stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from speechrt.models.latent.model import LatentConfig, StepShape
from speechrt.models.latent.stacks import StackSizes

#: The model reads this many text tokens, and then makes this many latents, in turns.
WINDOW_TEXT, WINDOW_SPEECH = 5, 6
SAMPLE_RATE = 24_000
TIME_DIM = 256


@dataclass(frozen=True)
class Config(LatentConfig):
    """The stored config. `text` and `speech` are the two LLMs, and the second reads the output of the first."""

    sample_rate: int
    text: StackSizes
    speech: StackSizes
    vocab: int
    context: int
    #: In a preset, the unguided row has read only this token.
    blank_id: int
    latent_dim: int
    head_layers: int
    head_intermediate: int
    head_eps: float
    train_steps: int
    decoder_channels: int
    decoder_rates: list[int]
    decoder_depths: list[int]
    decoder_eps: float

    @property
    def step_shape(self) -> StepShape:
        """The sizes of a step. A slot has the KV heads of the guided row, and then those of the unguided one."""
        cache = self.text.layers + self.speech.layers, 2 * self.speech.kv_heads, self.speech.head_dim
        width, samples = self.latent_dim, math.prod(self.decoder_rates)
        return StepShape(width, samples, self.sample_rate, self.speech.hidden, cache, self.context)

    @property
    def preset_layout(self) -> str:
        """The name of the cache layout. A preset fits every model for which this name is the same."""
        sizes = self.text.layers, self.speech.layers, self.speech.kv_heads, self.speech.head_dim, self.speech.hidden
        return f"vibevoice {' '.join(map(str, sizes))}"
