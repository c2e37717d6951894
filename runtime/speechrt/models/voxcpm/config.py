"""Every size of a VoxCPM2 model, as the converter stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from speechrt.models.latent.model import StepShape
from speechrt.models.latent.stacks import StackSizes, with_stacks

AUDIO_START, REFERENCE_START, REFERENCE_END = 101, 103, 104
#: In a prefill's ids, these stand for the next patch of the clip as a reference, and as speech to go on from.
REFERENCE, PROMPT = -1, -2
#: Stands for a reference that is the request's own first segment, if that is over.
SELF_REFERENCE = -3
#: The most patches that it takes of that.
SELF_PATCHES = 64
DILATIONS = (1, 3, 9)


@dataclass(frozen=True)
class Config:
    sample_rate: int
    base: StackSizes
    residual: StackSizes
    encoder: StackSizes
    dit: StackSizes
    vocab: int
    context: int
    #: A step makes a patch of this many frames, each of `latent_dim`.
    patch_frames: int
    latent_dim: int
    quantised_dim: int
    quantised_levels: int
    guidance: float
    clip_rate: int
    vae_encoder_dim: int
    vae_encoder_rates: list[int]
    vae_decoder_dim: int
    vae_decoder_rates: list[int]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Config:
        return cls(**with_stacks(fields))

    @property
    def step_shape(self) -> StepShape:
        width, samples = self.patch_frames * self.latent_dim, self.patch_frames * math.prod(self.vae_decoder_rates)
        cache = self.base.layers + self.residual.layers, self.base.kv_heads, self.base.head_dim
        return StepShape(width, samples, self.sample_rate, 3 * self.dit.hidden + width, cache, self.context)
