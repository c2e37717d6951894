"""A Llama-style transformer in few kernels. It is either causal, on a cache written in place, or bidirectional."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Norm
from speechrt.layers.linear import Linear
from speechrt.layers.residual import ResidualStream
from speechrt.layers.slot_attention import AttentionSizes, fastest_attention


@dataclass(frozen=True)
class LayerWeights:
    """The weights of one layer."""

    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear


class Transformer:
    """A stack of layers, without embeddings or a final norm. With fused kernels, a layer is eight launches."""

    def __init__(
        self,
        sizes: AttentionSizes,
        layers: Sequence[LayerWeights],
        frequencies: Tensor,
        cache_dtype: torch.dtype | None,
        kernels: Kernels,
    ) -> None:
        """A stack with no `cache_dtype` is bidirectional, for short inputs, and caches nothing."""
        self._sizes, self._layers, self._kernels = sizes, layers, kernels
        self._frequencies = frequencies
        types = ((layer.qkv.input_dtype, cache_dtype, layer.out.input_dtype) for layer in layers)
        self.attention = fastest_attention(sizes, self._frequencies, types, kernels)

    def __call__(
        self, embeds: Tensor, positions: Tensor, cache: Tensor | None, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the last layer's result for embeds [B, T, hidden], and the inputs of the layers in `taps`.

        `positions` is [B, T], and `cache` is [layers * 2, B, kv_heads, S, head_dim].
        """
        attend = self.attention(self._sizes, self._frequencies, positions, cache)
        eps = self._sizes.norm_eps
        caches = [None] * len(self._layers) if cache is None else cache.split(2)
        stream = ResidualStream(embeds.flatten(0, 1), self._kernels)
        tapped: dict[int, Tensor] = {}
        for index, (layer, layer_cache) in enumerate(zip(self._layers, caches, strict=True)):
            if index in taps:
                tapped[index] = stream.value()
            qkv = layer.qkv.unwidened(stream.normed(Norm(layer.attention_norm, None, eps), layer.qkv.input_dtype))
            stream.add(layer.out.unwidened(attend(qkv, layer_cache, layer.out.input_dtype)))
            wide = layer.gate_up.unwidened(stream.normed(Norm(layer.mlp_norm, None, eps), layer.gate_up.input_dtype))
            stream.add(layer.down.unwidened(self._kernels.swiglu(wide, layer.down.input_dtype)))
        x = stream.value()
        shape = (-1, *map(int, embeds.shape[1:]))
        return x.view(shape), [tapped.get(index, x).view(shape) for index in taps]
