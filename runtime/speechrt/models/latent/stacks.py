"""Whole transformers from their weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speechrt.layers.kernels.twins import rms_norm
from speechrt.layers.transformer import LayerWeights, Transformer
from speechrt.models.latent.weights import Weights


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
    _has_cache: bool

    def __init__(self, weights: Weights, sizes: StackSizes, has_norm: bool = True) -> None:
        layers = [
            LayerWeights(own["attention_norm"], own["mlp_norm"], *map(own.linear, ("qkv", "out", "up", "down")))
            for own in (weights / index for index in range(sizes.layers))
        ]
        cache_dtype = weights.cache_dtype if self._has_cache else None
        self.transformer = Transformer(sizes, layers, weights["frequencies"], cache_dtype, weights.kernels)
        self._norm, self._eps = weights["norm"] if has_norm else None, sizes.norm_eps

    def _run(self, embeds: Tensor, positions: Tensor, cache: Tensor | None) -> Tensor:
        x, _ = self.transformer(embeds, positions, cache)
        return x if self._norm is None else rms_norm(x, self._norm, self._eps)


class CausalStack(_Stack):
    _has_cache = True

    def __call__(self, embeds: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        """[B, T, hidden] at positions [B, T]. It adds to the cache, [layers * 2, B, kv_heads, S, head_dim]."""
        return self._run(embeds, positions, cache)


class LocalStack(_Stack):
    _has_cache = False

    def __call__(self, embeds: Tensor) -> Tensor:
        """[B, T, hidden], of a few positions that all see each other."""
        return self._run(embeds, torch.arange(int(embeds.shape[1]), device=embeds.device)[None], None)
