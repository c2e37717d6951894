"""`Qwen2` in fewer kernels, on a cache that it reads and writes in place."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from speechrt.backends.products import Product, ProductMaker
from speechrt.cosyvoice.config import LlmConfig
from speechrt.cosyvoice.precision import product_site
from speechrt.cosyvoice.qwen2 import Qwen2


class _Layer:
    def __init__(
        self, plain: nn.Module, index: int, config: LlmConfig, device: torch.device, make: ProductMaker
    ) -> None:
        def joined(*names: str) -> Tensor:
            return torch.cat([plain.get_parameter(name).to(device) for name in names])

        def product(name: str, *layers: str, has_bias: bool = False) -> Product:
            bias = joined(*(f"{layer}.bias" for layer in layers)) if has_bias else None
            return make(product_site("llm", index, name), joined(*(f"{layer}.weight" for layer in layers)), bias)

        self._config = config
        self._attention_norm, self._mlp_norm = joined("attention_norm.weight"), joined("mlp_norm.weight")
        self._qkv, self._out = product("qkv", "q", "k", "v", has_bias=True), product("out", "out")
        self._gate_up, self._down = product("up", "gate", "up"), product("down", "down")

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, places: Tensor, cache: Tensor) -> Tensor:
        """x [B * T, hidden]; cache [2, B, kv_heads, S, head_dim]."""
        config, (rows, _, length, size) = self._config, places.shape
        h = rms_norm(x, x.shape[1:], self._attention_norm, config.norm_eps)
        heads = self._qkv(h).view(rows, length, -1, size).transpose(1, 2)
        turned = heads[:, : config.heads + config.kv_heads]
        turned = torch.addcmul(turned * cos, turned.roll(size // 2, 3), sin)
        keys, values = cache.unbind()
        keys.scatter_(2, places, turned[:, config.heads :])
        values.scatter_(2, places, heads[:, -config.kv_heads :])
        # Query heads that share keys are laid out as more positions.
        queries = turned[:, : config.heads].reshape(rows, config.kv_heads, -1, size)
        mixed = scaled_dot_product_attention(queries, keys, values, mask).reshape(rows, -1, length, size)
        x = self._out.added_to(x, mixed.transpose(1, 2).reshape(len(x), -1))
        gate, up = self._gate_up(rms_norm(x, x.shape[1:], self._mlp_norm, config.norm_eps)).chunk(2, 1)
        return self._down.added_to(x, silu(gate) * up)


class FusedQwen2:
    """An `InPlaceNetwork` and a `TappedNetwork`. It copies the weights, so `plain` may be mapped from a file."""

    def __init__(self, plain: Qwen2, config: LlmConfig, device: torch.device, make: ProductMaker) -> None:
        self._config = config
        self._layers = [_Layer(layer, index, config, device, make) for index, layer in enumerate(plain.layers)]
        self._norm, head = (layer.weight.to(device, copy=True) for layer in (plain.norm, plain.head))
        bias = plain.head.bias.to(device, copy=True) if config.has_head_bias else None
        self._head = make(product_site("llm", config.layers, "head"), head, bias)
        # With the first half's angles negated, a roll by half a head is all that the rotation needs.
        self._frequencies = torch.cat([-plain.frequencies, plain.frequencies]).to(device)

    def __call__(self, embeds: Tensor, positions: Tensor, last: Tensor, cache: Tensor) -> Tensor:
        states, _ = self.states(embeds, positions, cache, [])
        return self.logits(states.gather(1, last[:, None, None].expand(-1, 1, self._config.hidden))[:, 0])

    def states(self, embeds: Tensor, positions: Tensor, cache: Tensor, taps: list[int]) -> tuple[Tensor, list[Tensor]]:
        config, at = self._config, positions[:, None, :, None]
        angles = at * self._frequencies
        cos, sin, places = angles.cos(), angles.sin(), at.expand(-1, config.kv_heads, -1, config.head_dim)
        is_later = torch.arange(cache.shape[3], device=at.device) > at.repeat(1, 1, config.heads // config.kv_heads, 1)
        mask = torch.zeros_like(is_later, dtype=embeds.dtype).masked_fill_(is_later, -torch.inf)
        x, tapped = embeds.flatten(0, 1), dict[int, Tensor]()
        for index, (layer, own) in enumerate(zip(self._layers, cache.split(2), strict=True)):
            tapped |= {index: x} if index in taps else {}
            x = layer(x, cos, sin, mask, places, own)
        return x.view_as(embeds), [tapped.get(index, x).view_as(embeds) for index in taps]

    def logits(self, states: Tensor) -> Tensor:
        return self._head(rms_norm(states, states.shape[1:], self._norm, self._config.norm_eps))
