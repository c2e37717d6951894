"""Every size of a VibeVoice-Realtime model, as the converter stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from speechrt.models.latent.model import StepShape
from speechrt.models.latent.stacks import StackSizes, with_stacks

#: The model reads this many text tokens, and then makes this many latents, in turns.
WINDOW_TEXT, WINDOW_SPEECH = 5, 6
SAMPLE_RATE = 24_000
TIME_DIM = 256


@dataclass(frozen=True)
class Config:
    sample_rate: int
    text: StackSizes
    speech: StackSizes
    vocab: int
    context: int
    #: The one token that the unguided row has read.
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

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Config:
        return cls(**with_stacks(fields))

    @property
    def step_shape(self) -> StepShape:
        """A slot has the heads of the guided row, and then those of the unguided one."""
        cache = self.text.layers + self.speech.layers, 2 * self.speech.kv_heads, self.speech.head_dim
        return StepShape(
            self.latent_dim, math.prod(self.decoder_rates), self.sample_rate, self.speech.hidden, cache, self.context
        )

    @property
    def preset_kind(self) -> str:
        """Presets fit any model that has the same."""
        sizes = self.text.layers, self.speech.layers, self.speech.kv_heads, self.speech.head_dim, self.speech.hidden
        return f"vibevoice {' '.join(map(str, sizes))}"
