"""The audio VAE: 16 kHz in, 48 kHz out, and causal both ways."""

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
        self._activation, self._kernels = Activation(snake=(alpha, (alpha + 1e-9).reciprocal())), weights.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.conv_input(x, self._activation, torch.float32, None, (0, 0))[0]


class _Units:
    def __init__(self, weights: Weights) -> None:
        self._units = [
            (_Snake(own, "first"), Convolution(own / "mix", dilation), _Snake(own, "second"), own.linear("out"))
            for own, dilation in ((weights / index, dilation) for index, dilation in enumerate(DILATIONS))
        ]

    def __call__(self, x: Tensor, tails: ConvState, rate: int) -> Tensor:
        for first, mix, second, out in self._units:
            x = x + by_rows(out, second(mix(first(x), tails, rate)))
        return x


class VaeDecoder(CausalDecoder):
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config, self._mix, self._widen = config, Convolution(weights / "mix"), weights.linear("widen")
        self._levels = [
            (own["scale"], own["shift"], _Snake(own, "snake"), Resampling(own, "up", up=stride), _Units(own))
            for own, stride in ((weights / index, stride) for index, stride in enumerate(config.vae_decoder_rates))
        ]
        self._snake, self._last = _Snake(weights, "snake"), Convolution(weights / "last")

    def decode(self, latents: Tensor, tails: ConvState) -> Tensor:
        x, rate = latents.reshape(latents.shape[0], -1, self._config.latent_dim), self._config.patch_frames
        x = by_rows(self._widen, self._mix(x, tails, rate))
        for (scale, shift, snake, up, units), stride in zip(self._levels, self._config.vae_decoder_rates, strict=True):
            x = units(up(snake(torch.addcmul(shift, x, scale)), tails, rate), tails, rate := rate * stride)
        return self._last(self._snake(x), tails, rate)[:, :, 0].tanh()


class VaeEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._first, self._last = Convolution(weights / "first"), Convolution(weights / "last")
        self._levels = [
            (_Units(own), _Snake(own, "snake"), Resampling(own, "down", down=stride))
            for own, stride in ((weights / index, stride) for index, stride in enumerate(config.vae_encoder_rates))
        ]
        self.patch_samples = config.patch_frames * math.prod(config.vae_encoder_rates)

    def __call__(self, samples: Tensor) -> Tensor:
        """Whole patches of audio to [patches, width]."""
        tails = ConvState(None, torch.zeros(1, dtype=torch.long, device=samples.device))  # the next ones are not used
        x = self._first(samples[None, :, None], tails, 0)
        for units, snake, down in self._levels:
            x = down(snake(units(x, tails, 0)), tails, 0)
        return self._last(x, tails, 0).reshape(len(samples) // self.patch_samples, -1)
