"""The layers of causal audio networks, on [B, T, channels]. `rate` is the signal's positions to one step."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from speechrt.layers.conv_state import ConvState
from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Activation
from speechrt.models.latent.weights import Weights, by_rows


def _after(kernels: Kernels, tails: ConvState, x: Tensor, length: int, rate: int) -> Tensor:
    """Puts the `length` positions that came before x in front of it."""
    if kernels.is_fused:
        return kernels.conv_input(x, Activation(), x.dtype, *tails.padding(x, length, rate))[0]
    return tails.prepend(x.transpose(1, 2), length, rate).transpose(1, 2)


class Convolution:
    """Dense or depthwise, by its weight's shape."""

    def __init__(self, weights: Weights, dilation: int = 1) -> None:
        self._weight, self._bias, self._dilation = weights["weight"][:, :, None], weights["bias"], dilation
        _, self._inputs, _, self._kernel = self._weight.shape
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, tails: ConvState, rate: int) -> Tensor:
        groups = int(x.shape[2]) // self._inputs
        x = _after(self._kernels, tails, x, (self._kernel - 1) * self._dilation, rate)
        # As an image of one row it stays channels-last, where conv1d would copy it both ways.
        image = x[:, None].permute(0, 3, 1, 2)
        return conv2d(image, self._weight, self._bias, 1, 0, (1, self._dilation), groups)[:, :, 0].transpose(1, 2)


class Resampling:
    """A strided or transposed convolution whose kernel is twice its stride, as a product of adjacent positions."""

    def __init__(self, weights: Weights, name: str, up: int = 1, down: int = 1) -> None:
        self._product, self._up, self._down = weights.linear(name), up, down
        self._kernels = weights.kernels

    def __call__(self, x: Tensor, tails: ConvState, rate: int) -> Tensor:
        x = x.reshape(x.shape[0], -1, int(x.shape[2]) * self._down)
        x = _after(self._kernels, tails, x, 1, rate // self._down)
        y = by_rows(self._product, torch.cat([x[:, :-1], x[:, 1:]], 2))
        return y.reshape(x.shape[0], -1, int(y.shape[2]) // self._up)


class CausalDecoder(ABC):
    def __call__(self, latents: Tensor, steps: Tensor, tails: Tensor | None) -> tuple[Tensor, Tensor]:
        """Audio [B, samples] and the next tails, from latents [B, T, width] of which a row has `steps` [B]."""
        carried = ConvState(tails, steps)
        return self.decode(latents, carried), carried.pack()

    @abstractmethod
    def decode(self, latents: Tensor, tails: ConvState) -> Tensor: ...
