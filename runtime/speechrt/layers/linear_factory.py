"""Gives each linear layer the implementation for the precision that a build chose for it."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from speechrt.layers.linear import HalfLinear, Linear, LinearFactory, float_linear, has_bf16_kernels
from speechrt.layers.linear_int8 import int8_linear


def _half_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return HalfLinear(torch.float16, weight, bias)


def linear_factory(
    fp16: Collection[str] = (),
    int8: Collection[str] = (),
    bf16: Collection[str] = (),
    fp16_factory: Callable[[Tensor, Tensor | None], Linear] = _half_linear,
) -> LinearFactory:
    """Returns a factory that builds the listed sites in FP16, INT8 or BF16, and every other site in FP32."""

    def make_linear(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
        if site in int8:
            return int8_linear(site, weight, bias)
        if site in fp16:
            return fp16_factory(weight, bias)
        if site in bf16 and has_bf16_kernels():
            return HalfLinear(torch.bfloat16, weight, bias)
        return float_linear(weight, bias)

    return make_linear
