"""The flow's estimator: a diffusion transformer that predicts the mel's velocity."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import gelu, layer_norm, mish, silu

from speechrt.cosyvoice.attention import rotate, split_heads
from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.precision import Part, Precision

NORM_EPS = 1e-6
#: The part that each of a block's projections belongs to.
PROJECTION_PARTS: dict[str, Part] = {"q": "qk", "k": "qk", "v": "values", "out": "values", "up": "ff", "down": "ff"}


class EstimatorInputs(NamedTuple):
    """B rows of T new frames, after S slots of history."""

    x: Tensor  # [B, T, mel_bins]
    context: Tensor  # [B, T, 3 * mel_bins]: prompt mel, token features, speaker
    modulation: Tensor  # [6 * depth + 2, dim], from `Timing`
    cos: Tensor  # [B, T, head_dim / 2]
    sin: Tensor
    mask: Tensor  # [B, T, S + T], true where a frame may look
    tails: Tensor  # [B, position_kernel - 1, 2 * dim]: what both position convolutions last read


class History(Protocol):
    """Keys and values of earlier frames, at one Euler step. All are [B, heads, frames, head_dim]."""

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """The S earlier slots."""

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Take the T new frames."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """`write`, then attention of queries [B, T, heads * head_dim] over all S + T, in the queries' layout."""


#: -> (velocity [B, T, mel_bins], what both position convolutions read [B, T, 2 * dim])
EstimatorNetwork = Callable[[EstimatorInputs, History], tuple[Tensor, Tensor]]


class Timing(nn.Module):
    """All that depends on the time step or the position alone. It runs once, and stays out of the engines."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.first = nn.Linear(config.time_dim, config.dim)
        self.second = nn.Linear(config.dim, config.dim)
        self.blocks = nn.ModuleList(nn.Linear(config.dim, 6 * config.dim) for _ in range(config.depth))
        self.final = nn.Linear(config.dim, 2 * config.dim)
        self.frequencies = nn.Parameter(torch.empty(config.head_dim // 2))

    def forward(self, times: Tensor) -> Tensor:
        """[steps] -> [steps, 6 * depth + 2, dim].

        Each block has shift, scale and gate for attention, then for its feed-forward. Scale, then shift, come last.
        """
        half = self.first.in_features // 2
        angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))
        time = silu(self.second(silu(self.first(torch.cat([angles.sin(), angles.cos()], 1)))))
        return torch.cat([linear(time) for linear in (*self.blocks, self.final)], 1).unflatten(1, (-1, time.shape[1]))


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(x.float(), (int(x.shape[-1]),), eps=NORM_EPS) * (1 + scale) + shift


def _apply(layer: nn.Module, x: Tensor) -> Tensor:
    """In the type of the layer's weights."""
    x = x.to(layer.get_parameter("weight").dtype)
    if x.is_cpu and x.dtype == torch.float16:
        # Most CPUs have no FP16 units. This rounds as a GPU's do: operands and result, but not the sum.
        return functional_call(layer, {name: p.float() for name, p in layer.named_parameters()}, x.float()).half()
    return layer(x)


class _Block(nn.Module):
    def __init__(self, config: FlowConfig, index: int) -> None:
        super().__init__()
        self.index, self.heads, self.head_dim = index, config.heads, config.head_dim
        self.q, self.k, self.v = (nn.Linear(config.dim, config.inner_dim) for _ in range(3))
        self.out = nn.Linear(config.inner_dim, config.dim)
        self.up = nn.Linear(config.dim, config.ff_dim)
        self.down = nn.Linear(config.ff_dim, config.dim)

    def forward(self, x: Tensor, inputs: EstimatorInputs, history: History) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = inputs.modulation[
            6 * self.index : 6 * self.index + 6
        ].unbind()
        h = _modulate(x, shift, scale)
        queries, keys = (self._rotate_first_head(_apply(linear, h), inputs) for linear in (self.q, self.k))
        keys, values = (split_heads(new, self.heads) for new in (keys, _apply(self.v, h)))
        x = (x + gate * _apply(self.out, history.attend(self.index, queries, keys, values, inputs.mask))).to(x.dtype)
        h = gelu(_apply(self.up, _modulate(x, ff_shift, ff_scale)), approximate="tanh")
        return (x + ff_gate * _apply(self.down, h)).to(x.dtype)

    def _rotate_first_head(self, x: Tensor, inputs: EstimatorInputs) -> Tensor:
        """The model was trained with only this head rotated. The converter has reordered its pairs to half-split."""
        first = rotate(x[..., : self.head_dim], inputs.cos, inputs.sin).to(x.dtype)
        return torch.cat([first, x[..., self.head_dim :]], -1)


class Estimator(nn.Module):
    """An `EstimatorNetwork`."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(4 * config.mel_bins, config.dim)
        self.position = nn.ModuleList(
            nn.Conv1d(config.dim, config.dim, config.position_kernel, groups=config.position_groups) for _ in range(2)
        )
        self.blocks = nn.ModuleList(_Block(config, index) for index in range(config.depth))
        self.project = nn.Linear(config.dim, config.mel_bins)
        self._residual = torch.float32

    def in_precision(self, precision: Precision) -> Estimator:
        """Rounds the weights in place."""
        self._residual = precision.dtype("residual")
        self.position.to(precision.dtype("position"))
        for layer, block in enumerate(self.blocks):
            for name, part in PROJECTION_PARTS.items():
                block.get_submodule(name).to(precision.dtype(part, layer))
        return self

    def forward(self, inputs: EstimatorInputs, history: History) -> tuple[Tensor, Tensor]:
        x, signals = self.enter(inputs)
        for block in self.blocks:
            x = block(x, inputs, history)
        return self.leave(x, inputs), signals

    def enter(self, inputs: EstimatorInputs) -> tuple[Tensor, Tensor]:
        """The first block's input, and what both position convolutions read."""
        signals = [self.embed(torch.cat([inputs.x, inputs.context], -1))]
        for conv, tail in zip(self.position, inputs.tails.chunk(2, -1), strict=True):
            signals.append(
                mish(_apply(conv, torch.cat([tail, signals[-1]], 1).transpose(1, 2)).float()).transpose(1, 2)
            )
        return (signals[0] + signals[2]).to(self._residual), torch.cat(signals[:2], -1)

    def leave(self, x: Tensor, inputs: EstimatorInputs) -> Tensor:
        """The velocity, from the last block's output."""
        return self.project(_modulate(x, inputs.modulation[-1], inputs.modulation[-2]))
