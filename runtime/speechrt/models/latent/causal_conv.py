"""The layers of causal audio networks.

They take [B, T, channels]. Their `rate` is the number of positions that one step of latents has in that signal.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from speechrt.layers.conv_state import ConvState
from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Activation
from speechrt.models.latent.weights import Weights, by_rows


def _prepend_tail(kernels: Kernels, conv_state: ConvState, x: Tensor, length: int, rate: int) -> Tensor:
    """Puts the `length` positions that came before x in front of it."""
    if kernels.is_fused:
        return kernels.conv_input(x, Activation(), x.dtype, *conv_state.padding(x, length, rate))[0]
    return conv_state.prepend(x.transpose(1, 2), length, rate).transpose(1, 2)


class Convolution:
    """A causal convolution with a stride of one. Its weight's shape says whether it is dense or depthwise."""

    def __init__(self, weights: Weights, dilation: int = 1) -> None:
        self._weight, self._bias = weights["weight"][:, :, None], weights["bias"]
        self._dilation = dilation
        _, self._inputs, _, self._kernel = self._weight.shape
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, conv_state: ConvState, rate: int) -> Tensor:
        groups = int(x.shape[2]) // self._inputs
        x = _prepend_tail(self._kernels, conv_state, x, (self._kernel - 1) * self._dilation, rate)
        # As an image of one row, the signal stays channels-last, whereas conv1d would copy it both ways.
        image = x[:, None].permute(0, 3, 1, 2)
        return conv2d(image, self._weight, self._bias, 1, 0, (1, self._dilation), groups)[:, :, 0].transpose(1, 2)


class Resampling:
    """A strided or transposed convolution whose kernel is twice its stride, as a linear layer on adjacent positions."""

    def __init__(self, weights: Weights, name: str, up: int = 1, down: int = 1) -> None:
        self._linear = weights.linear(name)
        self._up, self._down = up, down
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, conv_state: ConvState, rate: int) -> Tensor:
        x = x.reshape(x.shape[0], -1, int(x.shape[2]) * self._down)
        x = _prepend_tail(self._kernels, conv_state, x, 1, rate // self._down)
        y = by_rows(self._linear, torch.cat([x[:, :-1], x[:, 1:]], 2))
        return y.reshape(x.shape[0], -1, int(y.shape[2]) // self._up)


class CausalDecoder(ABC):
    """A network from latents to audio that runs chunk by chunk, and carries its convolutions' tails between calls."""

    def __call__(self, latents: Tensor, steps: Tensor, tails: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns audio [B, samples] and the next tails, from latents [B, T, width].

        `steps` [B] is each row's length without padding. `tails` is None at the start of a segment.
        """
        conv_state = ConvState(tails, steps)
        return self.decode(latents, conv_state), conv_state.pack()

    @abstractmethod
    def decode(self, latents: Tensor, conv_state: ConvState) -> Tensor:
        """Returns audio [B, samples]. Every convolution takes its tail from `conv_state`."""
