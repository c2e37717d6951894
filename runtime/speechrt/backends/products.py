"""Products with a layer's weights, in the form that suits the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

#: Below this many weights, of a matrix and of a convolution, oneDNN's cost per call outweighs what packing saves.
_MIN_PACKED = {2: 1 << 17, 3: 1 << 13}
#: A smaller matrix gains too, in a call of this many multiplications.
_MIN_PACKED_WORK = 1 << 23
#: The rows that weights are packed for. Any number works.
USUAL_ROWS = 100


class Product:
    """[rows, inputs] -> [rows, outputs], in the type of the weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x.to(self._weight.dtype), self._weight, self._bias)

    def added_to(self, base: Tensor, x: Tensor) -> Tensor:
        if x.is_cpu or self._bias is not None:
            return self(x).add_(base)
        return torch.addmm(base, x, self._weight.T)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return gelu(self(x), approximate=approximate)


#: (the product's name, weight, bias)
ProductMaker = Callable[[str, Tensor, Tensor | None], Product]


class _Packed(Product):
    """A BLAS call rearranges the weights every time, which at a chunk's few rows is a third of its time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._then(x, "none", "")

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return self._then(x, "gelu", approximate)

    def _then(self, x: Tensor, activation: str, variant: str) -> Tensor:
        x = x.to(self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, activation, [], variant)


class _Small(Product):
    """Keeps its weights plain for few rows, and packed for many."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._plain, self._packed = Product(weight, bias), _Packed(weight, bias)
        self._many_rows = _MIN_PACKED_WORK // weight.numel()

    def __call__(self, x: Tensor) -> Tensor:
        return self._for(x)(x)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return self._for(x).with_gelu(x, approximate)

    def _for(self, x: Tensor) -> Product:
        return self._plain if len(x) < self._many_rows else self._packed


class _ImitatedFp16(Product):
    """Most CPUs have no FP16 units. This rounds as a GPU's do: operands and result, but not the sum."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._wide = float_product(weight.float(), None if bias is None else bias.float())

    def __call__(self, x: Tensor) -> Tensor:
        return self._wide(x.half().float()).half()


class Narrowed(Product):
    """FP32 in and out, with operands and result of a 16-bit type in between. The bias is added in FP32."""

    def __init__(self, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, is_traced: bool = False) -> None:
        self._inner, self._bias = (Product if is_traced else float_product)(weight.to(dtype), None), bias

    def __call__(self, x: Tensor) -> Tensor:
        result = self._inner(x).float()
        return result if self._bias is None else result + self._bias

    def added_to(self, base: Tensor, x: Tensor) -> Tensor:
        return self(x).add_(base)


def float_product(weight: Tensor, bias: Tensor | None) -> Product:
    if weight.is_cpu and weight.dtype == torch.float16:
        return _ImitatedFp16(weight, bias)
    if _is_worth_packing(weight):
        return _Packed(weight, bias)
    return (_Small if weight.is_cpu and weight.dtype == torch.float32 and has_x86_kernels() else Product)(weight, bias)


def has_x86_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_bf16_kernels() -> bool:
    return has_x86_kernels() and torch.cpu._is_avx512_bf16_supported()


def pack_convolutions(network: nn.Module) -> None:
    """In place, where it is faster. Their results then lie frame by frame in memory, and inputs are best so too."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d) and layer.weight.dtype == torch.float32 and _is_worth_packing(layer.weight):
            geometry = [0, *map(int, layer.padding)], [1, *layer.stride], [1, *layer.dilation], layer.groups
            weight = torch.ops.mkldnn._reorder_convolution_weight(layer.weight[:, :, None].contiguous(), *geometry)
            layer.forward = partial(_convolve, weight, layer.bias, geometry)  # type: ignore[method-assign]


def _convolve(weight: Tensor, bias: Tensor | None, geometry: tuple[object, ...], x: Tensor) -> Tensor:
    x = x.mT.contiguous()[:, None].permute(0, 3, 1, 2)
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "none", [], "")[:, :, 0]


def _is_worth_packing(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= _MIN_PACKED[weight.ndim] and has_x86_kernels()
