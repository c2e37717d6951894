"""VoxCPM2's audio VAE, which encodes 16 kHz and decodes to 48 kHz. Both halves are causal."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from speechrt.layers.conv_state import ConvState
from speechrt.layers.kernels.twins import Activation
from speechrt.models.latent.causal_conv import CausalDecoder, Convolution, Resampling
from speechrt.models.latent.weights import Weights, by_rows
from speechrt.models.voxcpm.config import DILATIONS, Config


class _Snake:
    def __init__(self, weights: Weights, name: str) -> None:
        alpha = weights[name]
        self._activation = Activation(snake=(alpha, (alpha + 1e-9).reciprocal()))
        self._kernels = weights.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.conv_input(x, self._activation, torch.float32, None, (0, 0))[0]


class _Units:
    """A run of residual units, one for each dilation."""

    def __init__(self, weights: Weights) -> None:
        self._units = [
            (_Snake(unit, "first"), Convolution(unit / "mix", dilation), _Snake(unit, "second"), unit.linear("out"))
            for unit, dilation in ((weights / index, dilation) for index, dilation in enumerate(DILATIONS))
        ]

    def __call__(self, x: Tensor, conv_state: ConvState, rate: int) -> Tensor:
        for first, mix, second, out in self._units:
            x = x + by_rows(out, second(mix(first(x), conv_state, rate)))
        return x


class VaeDecoder(CausalDecoder):
    """Decodes patches to audio, through levels that each upsample and then apply residual units."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._config = config
        self._mix, self._widen = Convolution(weights / "mix"), weights.linear("widen")
        self._levels = [
            (level["scale"], level["shift"], _Snake(level, "snake"), Resampling(level, "up", up=stride), _Units(level))
            for level, stride in ((weights / index, stride) for index, stride in enumerate(config.vae_decoder_rates))
        ]
        self._snake, self._last = _Snake(weights, "snake"), Convolution(weights / "last")

    def decode(self, latents: Tensor, conv_state: ConvState) -> Tensor:
        x = latents.reshape(latents.shape[0], -1, self._config.latent_dim)
        rate = self._config.patch_frames
        x = by_rows(self._widen, self._mix(x, conv_state, rate))
        for (scale, shift, snake, up, units), stride in zip(self._levels, self._config.vae_decoder_rates, strict=True):
            x = up(snake(torch.addcmul(shift, x, scale)), conv_state, rate)
            rate *= stride
            x = units(x, conv_state, rate)
        return self._last(self._snake(x), conv_state, rate)[:, :, 0].tanh()


class VaeEncoder:
    """Encodes a reference clip as patches, through levels that each apply residual units and then downsample."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._first, self._last = Convolution(weights / "first"), Convolution(weights / "last")
        self._levels = [
            (_Units(level), _Snake(level, "snake"), Resampling(level, "down", down=stride))
            for level, stride in ((weights / index, stride) for index, stride in enumerate(config.vae_encoder_rates))
        ]
        self.patch_samples = config.patch_frames * math.prod(config.vae_encoder_rates)

    def __call__(self, samples: Tensor) -> Tensor:
        """Returns [patches, width], from audio whose length is a multiple of `patch_samples`."""
        # A clip is encoded in one call, so the next tails are not used, and neither is the rate that locates them.
        conv_state = ConvState(None, torch.zeros(1, dtype=torch.long, device=samples.device))
        x = self._first(samples[None, :, None], conv_state, 0)
        for units, snake, down in self._levels:
            x = down(snake(units(x, conv_state, 0)), conv_state, 0)
        return self._last(x, conv_state, 0).reshape(len(samples) // self.patch_samples, -1)
