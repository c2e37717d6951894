"""`Qwen2` in fewer kernels, on a cache that it reads and writes in place."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from speechrt.backends.products import Product, ProductMaker
from speechrt.cosyvoice.config import LlmConfig
from speechrt.cosyvoice.precision import product_site
from speechrt.cosyvoice.qwen2 import Qwen2
from speechrt.transformer import Layer, extend, rms_norm, signed


def _fused(plain: nn.Module, index: int, config: LlmConfig, device: torch.device, make: ProductMaker) -> Layer:
    def joined(*names: str) -> Tensor:
        return torch.cat([plain.get_parameter(name).to(device) for name in names])

    def product(name: str, *layers: str, has_bias: bool = False) -> Product:
        bias = joined(*(f"{layer}.bias" for layer in layers)) if has_bias else None
        return make(product_site("llm", index, name), joined(*(f"{layer}.weight" for layer in layers)), bias)

    attention = product("qkv", "q", "k", "v", has_bias=True), product("out", "out")
    norms = joined("attention_norm.weight"), joined("mlp_norm.weight")
    return Layer(config, *norms, *attention, product("up", "gate", "up"), product("down", "down"))


class FusedQwen2:
    """An `InPlaceNetwork` and a `TappedNetwork`. It copies the weights, so `plain` may be mapped from a file."""

    def __init__(self, plain: Qwen2, config: LlmConfig, device: torch.device, make: ProductMaker) -> None:
        self._config = config
        self._layers = [_fused(layer, index, config, device, make) for index, layer in enumerate(plain.layers)]
        self._norm, head = (layer.weight.to(device, copy=True) for layer in (plain.norm, plain.head))
        bias = plain.head.bias.to(device, copy=True) if config.has_head_bias else None
        self._head = make(product_site("llm", config.layers, "head"), head, bias)
        self._frequencies = signed(plain.frequencies).to(device)

    def __call__(self, embeds: Tensor, positions: Tensor, last: Tensor, cache: Tensor) -> Tensor:
        states, _ = self.states(embeds, positions, cache, [])
        return self.logits(states.gather(1, last[:, None, None].expand(-1, 1, self._config.hidden))[:, 0])

    def states(self, embeds: Tensor, positions: Tensor, cache: Tensor, taps: list[int]) -> tuple[Tensor, list[Tensor]]:
        return extend(self._layers, self._frequencies, embeds, positions, cache, taps)

    def logits(self, states: Tensor) -> Tensor:
        return self._head(rms_norm(states, self._norm, self._config.norm_eps))
