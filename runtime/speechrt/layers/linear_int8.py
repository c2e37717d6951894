"""Linear layers with INT8 weights for x86 CPUs. Each output has a scale, and no row's result depends on its batch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from speechrt.layers.linear import USUAL_ROWS, Linear

#: From this many rows on, it pays to widen the weights for a BLAS call, this many outputs at a time.
_WIDEN_FROM_ROWS, _WIDENED_OUTPUTS = 12, 512


class Int8Linear(Linear):
    """An INT8 layer for many rows, where arithmetic dominates. Its inputs are 8-bit too, with a scale per row.

    A processor without VNNI adds two byte products in 16 bits, so the weights are limited to 7 bits.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        scales = _row_scales(weight, 63)
        quantised = (weight / scales).round_()
        packed = torch.ops.onednn.qlinear_prepack(quantised.to(torch.int8), [USUAL_ROWS, weight.shape[1]])
        super().__init__(packed, bias)
        # The kernel takes unsigned inputs, so they are shifted by 128. The kernel's bias cancels that shift.
        correction = -128 * quantised.sum(1) * scales[:, 0]
        self._terms = scales[:, 0], torch.zeros(len(weight), dtype=torch.int64), correction

    def __call__(self, x: Tensor) -> Tensor:
        scales = _row_scales(x, 127)
        shifted = (x * scales.reciprocal()).add_(128.5).int().byte()
        sums = torch.ops.onednn.qlinear_pointwise(
            shifted, 1.0, 0, self._weight, *self._terms, 1.0, 0, torch.float32, "none", [], ""
        ).mul_(scales)
        return sums if self._bias is None else sums.add_(self._bias)


class Int8WeightOnlyLinear(Linear):
    """An INT8 layer for few rows, where reading the weights dominates. Only the weights are quantised.

    Inputs and sums are rounded to BF16, because a language model's activations have outliers that 8 bits cannot span.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._scales = _row_scales(weight, 127)[:, 0].bfloat16()
        self._padding = -weight.shape[1] % 16  # The kernel reads whole vectors.
        super().__init__(pad((weight / self._scales[:, None]).round_().to(torch.int8), (0, self._padding)), bias)

    def __call__(self, x: Tensor) -> Tensor:
        x = (pad(x, (0, self._padding)) if self._padding else x).bfloat16().contiguous()
        if len(x) < _WIDEN_FROM_ROWS:
            sums = torch._weight_int8pack_mm(x, self._weight, self._scales).float()
        else:
            wide = x.float()
            pieces = [linear(wide, piece.float()) for piece in self._weight.split(_WIDENED_OUTPUTS)]
            sums = torch.cat(pieces, 1).mul_(self._scales).bfloat16().float()
        return sums if self._bias is None else sums.add_(self._bias)


def int8_linear(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
    return (Int8WeightOnlyLinear if site.startswith("llm") else Int8Linear)(weight, bias)


def _row_scales(x: Tensor, limit: int) -> Tensor:
    """Returns the scale that fits each row within `limit`. NaN and infinity stay in it, and so reach the result."""
    return x.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(limit)
