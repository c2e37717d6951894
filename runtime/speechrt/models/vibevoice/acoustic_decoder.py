"""Latents to audio. The converter has folded the layer scales into the weights."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import gelu

from speechrt.layers.conv_state import ConvState
from speechrt.layers.kernels.twins import rms_norm
from speechrt.models.latent.causal_conv import CausalDecoder, Convolution, Resampling
from speechrt.models.latent.weights import Weights, by_rows
from speechrt.models.vibevoice.config import Config


class _Block:
    def __init__(self, weights: Weights, eps: float) -> None:
        self._mix_norm, self._ff_norm, self._eps = weights["mix_norm"], weights["ff_norm"], eps
        self._mix, self._up, self._down = Convolution(weights / "mix"), weights.linear("up"), weights.linear("down")

    def __call__(self, x: Tensor, tails: ConvState, rate: int) -> Tensor:
        x = x + self._mix(rms_norm(x, self._mix_norm, self._eps), tails, rate)
        return x + by_rows(self._down, gelu(by_rows(self._up, rms_norm(x, self._ff_norm, self._eps))))


class AcousticDecoder(CausalDecoder):
    def __init__(self, weights: Weights, config: Config) -> None:
        self._scale, self._shift, self._strides = weights["scale"], weights["shift"], [1, *config.decoder_rates]
        entries: list[Convolution | Resampling] = [Convolution(weights / "first")]
        entries += [
            Resampling(weights / level, "up", up=stride) for level, stride in enumerate(config.decoder_rates, 1)
        ]
        self._levels = [
            (entry, [_Block(weights / level / index, config.decoder_eps) for index in range(depth)])
            for level, (entry, depth) in enumerate(zip(entries, config.decoder_depths, strict=True))
        ]
        self._last = Convolution(weights / "last")

    def decode(self, latents: Tensor, tails: ConvState) -> Tensor:
        x, rate = latents / self._scale - self._shift, 1
        for (entry, blocks), stride in zip(self._levels, self._strides, strict=True):
            x, rate = entry(x, tails, rate), rate * stride
            for block in blocks:
                x = block(x, tails, rate)
        return self._last(x, tails, rate)[:, :, 0]
