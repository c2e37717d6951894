"""`Qwen2` in fewer kernels, on a cache that it reads and writes in place."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from speechrt.layers.kernels.selection import TWINS, Kernels
from speechrt.layers.kernels.twins import rms_norm
from speechrt.layers.linear import Linear, LinearFactory
from speechrt.layers.transformer import LayerWeights, Transformer
from speechrt.llm.model_runner import states_at
from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.models.cosyvoice.llm.qwen2 import Qwen2
from speechrt.models.cosyvoice.precision import linear_site


def _layer_weights(plain: nn.Module, index: int, device: torch.device, make_linear: LinearFactory) -> LayerWeights:
    def joined(*names: str) -> Tensor:
        return torch.cat([plain.get_parameter(name).to(device) for name in names])

    def linear(name: str, *layers: str, has_bias: bool = False) -> Linear:
        bias = joined(*(f"{layer}.bias" for layer in layers)) if has_bias else None
        return make_linear(linear_site("llm", index, name), joined(*(f"{layer}.weight" for layer in layers)), bias)

    qkv, out = linear("qkv", "q", "k", "v", has_bias=True), linear("out", "out")
    attention_norm, mlp_norm = joined("attention_norm.weight"), joined("mlp_norm.weight")
    gate_up, down = linear("up", "gate", "up"), linear("down", "down")
    return LayerWeights(attention_norm, mlp_norm, qkv, out, gate_up, down)


class FusedQwen2:
    """The LLM as an `InPlaceNetwork` and a `TappedNetwork`.

    It copies the weights, so `plain` may be mapped from a file.
    """

    def __init__(
        self,
        plain: Qwen2,
        config: LlmConfig,
        device: torch.device,
        make_linear: LinearFactory,
        cache_dtype: torch.dtype = torch.float32,
        kernels: Kernels = TWINS,
    ) -> None:
        self._config = config
        layers = [_layer_weights(layer, index, device, make_linear) for index, layer in enumerate(plain.layers)]
        self.transformer = Transformer(config, layers, plain.frequencies.to(device), cache_dtype, kernels)
        self._norm, head = (layer.weight.to(device, copy=True) for layer in (plain.norm, plain.head))
        bias = plain.head.bias.to(device, copy=True) if config.has_head_bias else None
        self._head = make_linear(linear_site("llm", config.layers, "head"), head, bias)

    def __call__(self, embeds: Tensor, positions: Tensor, last: Tensor | None, cache: Tensor) -> Tensor:
        return self.logits(states_at(self.states(embeds, positions, cache, [])[0], last))

    def states(self, embeds: Tensor, positions: Tensor, cache: Tensor, taps: list[int]) -> tuple[Tensor, list[Tensor]]:
        return self.transformer(embeds, positions, cache, taps)

    def logits(self, states: Tensor) -> Tensor:
        return self._head(rms_norm(states, self._norm, self._config.norm_eps))
