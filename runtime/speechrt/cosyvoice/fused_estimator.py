"""`Estimator` in fewer kernels, with products that may be packed or INT8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from speechrt.backends.products import Product, ProductMaker, pack_convolutions
from speechrt.cosyvoice.attention import split_heads
from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.estimator import Estimator, EstimatorInputs, History
from speechrt.cosyvoice.precision import product_site


class _Block:
    def __init__(self, plain: nn.Module, index: int, config: FlowConfig, make: ProductMaker) -> None:
        def joined(*layers: str) -> Product:
            linears: list[Any] = list(map(plain.get_submodule, layers))
            weight = torch.cat([linear.weight for linear in linears])
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            return make(product_site("estimator", index, "".join(layers)), weight, bias)

        self._index, self._config = index, config
        is_one_type = plain.get_parameter("q.weight").dtype == plain.get_parameter("v.weight").dtype
        self._projections = [joined("q", "k", "v")] if is_one_type else [joined("q", "k"), joined("v")]
        self._out, self._up, self._down = joined("out"), joined("up"), joined("down")

    def __call__(self, x: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, history: History) -> None:
        """Adds to x [B * T, dim]. The modulation's scales have had their 1 added."""
        config, inner = self._config, self._config.inner_dim
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.unbind()
        h = layer_norm(x.float(), x.shape[1:], scale, shift, config.norm_eps)
        projected = [product(h).unflatten(0, mask.shape[:2]).unflatten(2, (-1, inner)) for product in self._projections]
        if not config.unet_levels:
            first_heads = projected[0][:, :, :2, : config.head_dim]
            torch.addcmul(first_heads * cos, first_heads.roll(config.head_dim // 2, 3), sin, out=first_heads)
        keys, values = (split_heads(new, config.heads) for new in (projected[0][:, :, 1], projected[-1][:, :, -1]))
        mixed = history.attend(self._index, projected[0][:, :, 0], keys, values, mask)
        x.addcmul_(gate, self._out(mixed.flatten(0, 1)))
        h = layer_norm(x.float(), x.shape[1:], ff_scale, ff_shift, config.norm_eps)
        x.addcmul_(ff_gate, self._down(self._up.with_gelu(h, config.gelu)))


class FusedEstimator:
    """An `EstimatorNetwork`. It takes the blocks out of `plain` one by one, so that memory never holds both forms."""

    def __init__(self, plain: Estimator, config: FlowConfig, make: ProductMaker) -> None:
        self._blocks = [_Block(plain.blocks.pop(0), index, config, make) for index in range(config.depth)]
        self._ends = plain
        pack_convolutions(plain)

    def __call__(self, inputs: EstimatorInputs, history: History) -> tuple[Tensor, Tensor]:
        modulation = inputs.modulation[: 6 * len(self._blocks)].unflatten(0, (-1, 6)).clone()
        modulation[:, 1::3] += 1
        # With the first half's sines negated, a roll by half a head is all that the rotation needs.
        cos, sin = (torch.cat(pair, 2)[:, :, None] for pair in ([inputs.cos] * 2, [-inputs.sin, inputs.sin]))

        def block(layer: int, x: Tensor) -> Tensor:
            x = x.contiguous()
            self._blocks[layer](x.flatten(0, 1), modulation[layer], cos, sin, inputs.mask, history)
            return x

        return self._ends.around(inputs, block)
