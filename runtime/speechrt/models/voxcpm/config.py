"""Every size of a VoxCPM2 model, as the converter stores them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from speechrt.models.latent.model import LatentConfig, StepShape
from speechrt.models.latent.stacks import StackSizes

AUDIO_START, REFERENCE_START, REFERENCE_END = 101, 103, 104
#: In a prefill's ids, each of these stands for the clip's next patch: as a reference, or as speech to continue.
REFERENCE, PROMPT = -1, -2
#: This id stands for a reference made from the request's first segment. In that segment itself it is dropped.
SELF_REFERENCE = -3
#: Such a reference has at most this many patches.
SELF_PATCHES = 64
DILATIONS = (1, 3, 9)


@dataclass(frozen=True)
class Config(LatentConfig):
    """The stored config. `base` and `residual` are the LLMs, `encoder` embeds a patch, and `dit` is the head."""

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

    @property
    def step_shape(self) -> StepShape:
        width = self.patch_frames * self.latent_dim
        samples = self.patch_frames * math.prod(self.vae_decoder_rates)
        cache = self.base.layers + self.residual.layers, self.base.kv_heads, self.base.head_dim
        return StepShape(width, samples, self.sample_rate, 3 * self.dit.hidden + width, cache, self.context)
