"""Whole transformers, built from their weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from speechrt.layers.kernels.twins import rms_norm
from speechrt.layers.transformer import LayerWeights, Transformer
from speechrt.models.latent.weights import Weights


@dataclass(frozen=True)
class StackSizes:
    """The sizes of one transformer, as a model's config stores them."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    norm_eps: float


class _Stack:
    _has_cache: bool

    def __init__(self, weights: Weights, sizes: StackSizes, has_norm: bool = True) -> None:
        layers = [
            LayerWeights(layer["attention_norm"], layer["mlp_norm"], *map(layer.linear, ("qkv", "out", "up", "down")))
            for layer in (weights / index for index in range(sizes.layers))
        ]
        cache_dtype = weights.cache_dtype if self._has_cache else None
        self.transformer = Transformer(sizes, layers, weights["frequencies"], cache_dtype, weights.kernels)
        self._norm = weights["norm"] if has_norm else None
        self._eps = sizes.norm_eps

    def _run(self, embeds: Tensor, positions: Tensor, cache: Tensor | None) -> Tensor:
        x, _ = self.transformer(embeds, positions, cache)
        return x if self._norm is None else rms_norm(x, self._norm, self._eps)


class CausalStack(_Stack):
    """A transformer with causal attention and a KV cache."""

    _has_cache = True

    def __call__(self, embeds: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        """Runs embeds [B, T, hidden] at positions [B, T], and writes their keys and values to the cache.

        The cache is [layers * 2, B, kv_heads, S, head_dim].
        """
        return self._run(embeds, positions, cache)


class LocalStack(_Stack):
    """A transformer with no cache, over a few positions that all attend to each other."""

    _has_cache = False

    def __call__(self, embeds: Tensor) -> Tensor:
        """Runs embeds [B, T, hidden] at positions 0 to T - 1."""
        return self._run(embeds, torch.arange(int(embeds.shape[1]), device=embeds.device)[None], None)
