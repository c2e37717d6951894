"""Llama-style layers in few kernels: causal ones on a cache that they write in place, and short bidirectional ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from speechrt.backends.products import Product


class Sizes(Protocol):
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def norm_eps(self) -> float: ...


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()  # ONNX export lacks the fused one
    return x if weight is None else x * weight


def signed(frequencies: Tensor) -> Tensor:
    """With the first half's angles negated, a roll by half a head is all that the rotation needs."""
    return torch.cat([-frequencies, frequencies])


@dataclass(frozen=True)
class Past:
    """Where a call's keys and values go, [B, kv_heads, T, head_dim], and what it may look at."""

    places: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Layer:
    sizes: Sizes
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Product
    out: Product
    gate_up: Product
    down: Product

    def __call__(
        self, x: Tensor, length: int, cos: Tensor, sin: Tensor, cached: tuple[Past, Tensor] | None = None
    ) -> Tensor:
        """x [B * length, hidden]; the cache is [2, B, kv_heads, S, head_dim]. Without one, all positions see all."""
        count, shared, size, eps = self.sizes.heads, self.sizes.kv_heads, self.sizes.head_dim, self.sizes.norm_eps
        heads = self.qkv(rms_norm(x, self.attention_norm, eps)).view(-1, length, count + 2 * shared, size)
        turned, values = heads.transpose(1, 2).split([count + shared, shared], 1)
        queries, keys = torch.addcmul(turned * cos, turned.roll(size // 2, 3), sin).split([count, shared], 1)
        mask = None
        if cached:
            past, cache = cached
            keys, values = cache[0].scatter_(2, past.places, keys), cache[1].scatter_(2, past.places, values)
            mask = past.mask
        # Query heads that share keys are laid out as more positions.
        mixed = scaled_dot_product_attention(
            queries.reshape(-1, shared, count // shared * length, size), keys, values, mask
        )
        x = self.out.added_to(x, mixed.reshape(-1, count, length, size).transpose(1, 2).reshape(-1, count * size))
        gate, up = self.gate_up(rms_norm(x, self.mlp_norm, eps)).chunk(2, 1)
        return self.down.added_to(x, silu(gate) * up)


def extend(
    layers: Sequence[Layer], frequencies: Tensor, embeds: Tensor, positions: Tensor, cache: Tensor, taps: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Reads embeds [B, T, hidden] at positions [B, T]. Gives the last layer's result, and the inputs of the `taps`."""
    sizes, at = layers[0].sizes, positions[:, None, :, None]
    angles = at * frequencies
    is_later = torch.arange(cache.shape[3], device=at.device) > at.repeat(1, 1, sizes.heads // sizes.kv_heads, 1)
    mask = torch.zeros_like(is_later, dtype=embeds.dtype).masked_fill_(is_later, -torch.inf)
    cos, sin, past = angles.cos(), angles.sin(), Past(at.expand(-1, sizes.kv_heads, -1, sizes.head_dim), mask)
    x, tapped = embeds.flatten(0, 1), dict[int, Tensor]()
    for index, (layer, own) in enumerate(zip(layers, cache.split(2), strict=True)):
        tapped |= {index: x} if index in taps else {}
        x = layer(x, embeds.shape[1], cos, sin, (past, own))
    return x.view_as(embeds), [tapped.get(index, x).view_as(embeds) for index in taps]
