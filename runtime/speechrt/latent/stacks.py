"""Whole transformers from their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speechrt.latent.weights import Weights
from speechrt.transformer import Layer, extend, rms_norm, signed


@dataclass(frozen=True)
class StackSizes:
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    norm_eps: float


def with_stacks(stored: dict[str, Any]) -> dict[str, Any]:
    """A config's fields, of which each nested one is a transformer's sizes."""
    return {name: StackSizes(**own) if isinstance(own, dict) else own for name, own in stored.items()}


class _Stack:
    def __init__(self, weights: Weights, sizes: StackSizes, has_norm: bool = True) -> None:
        self._layers = [
            Layer(sizes, own["attention_norm"], own["mlp_norm"], *map(own.product, ("qkv", "out", "up", "down")))
            for own in (weights / index for index in range(sizes.layers))
        ]
        self._frequencies, self._eps = signed(weights["frequencies"]), sizes.norm_eps
        self._norm = weights["norm"] if has_norm else None

    def _normed(self, x: Tensor) -> Tensor:
        return x if self._norm is None else rms_norm(x, self._norm, self._eps)


class CausalStack(_Stack):
    def __call__(self, embeds: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        """[B, T, hidden] at positions [B, T]. It adds to the cache, [layers * 2, B, kv_heads, S, head_dim]."""
        return self._normed(extend(self._layers, self._frequencies, embeds, positions, cache, [])[0])


class LocalStack(_Stack):
    def __call__(self, embeds: Tensor) -> Tensor:
        """[B, T, hidden], of a few positions that all see each other."""
        length, hidden = map(int, embeds.shape[1:])
        angles = torch.arange(length, device=embeds.device)[:, None] * self._frequencies
        x, cos, sin = embeds.flatten(0, 1), angles.cos(), angles.sin()
        for layer in self._layers:
            x = layer(x, length, cos, sin)
        return self._normed(x).view(-1, length, hidden)
