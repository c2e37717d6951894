"""VibeVoice's decoder from latents to audio. The converter has folded the layer scales into the weights."""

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

    def __call__(self, x: Tensor, conv_state: ConvState, rate: int) -> Tensor:
        x = x + self._mix(rms_norm(x, self._mix_norm, self._eps), conv_state, rate)
        return x + by_rows(self._down, gelu(by_rows(self._up, rms_norm(x, self._ff_norm, self._eps))))


class AcousticDecoder(CausalDecoder):
    """A stack of levels, each of which has an input convolution or upsampling, and then residual blocks."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._scale, self._shift = weights["scale"], weights["shift"]
        self._strides = [1, *config.decoder_rates]
        entries: list[Convolution | Resampling] = [Convolution(weights / "first")]
        for level, stride in enumerate(config.decoder_rates, 1):
            entries.append(Resampling(weights / level, "up", up=stride))
        self._levels = [
            (entry, [_Block(weights / level / index, config.decoder_eps) for index in range(depth)])
            for level, (entry, depth) in enumerate(zip(entries, config.decoder_depths, strict=True))
        ]
        self._last = Convolution(weights / "last")

    def decode(self, latents: Tensor, conv_state: ConvState) -> Tensor:
        x = latents / self._scale - self._shift
        rate = 1
        for (entry, blocks), stride in zip(self._levels, self._strides, strict=True):
            x = entry(x, conv_state, rate)
            rate *= stride
            for block in blocks:
                x = block(x, conv_state, rate)
        return self._last(x, conv_state, rate)[:, :, 0]
