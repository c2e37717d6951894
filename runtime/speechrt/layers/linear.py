"""Linear layers, each in the form that suits the device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from speechrt.layers.kernels.twins import as_dtype, split_fp16

#: Below this many weights, oneDNN's cost per call outweighs what packing saves. The key is the weight's number of axes:
#: 2 for a matrix and 3 for a convolution.
_MIN_PACKED = {2: 1 << 17, 3: 1 << 13}
#: A smaller matrix gains from packing too, in a call of at least this many multiplications.
_MIN_PACKED_WORK = 1 << 23
#: The number of input rows that packing optimises for. Packed weights work with any number.
USUAL_ROWS = 100


class Linear:
    """A linear layer, which maps [rows, inputs] to [rows, outputs] in the type of its weights."""

    #: An input of this type needs no cast, so the kernel before the layer writes it.
    input_dtype = torch.float32

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        if weight.is_cuda:
            self.input_dtype = weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return linear(as_dtype(x, self._weight.dtype), self._weight, self._bias)

    def unwidened(self, x: Tensor) -> Tensor:
        """Applies the layer for a caller that takes any type. On a GPU the result stays in `input_dtype`, uncast."""
        return self(x)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        if x.is_cuda and approximate == "tanh" and self._bias is not None:
            # cuBLASLt applies this approximation, and only this one, inside the matrix product.
            return torch._addmm_activation(self._bias, x.to(self._weight.dtype), self._weight.T, use_gelu=True)
        return gelu(self(x), approximate=approximate)


#: A function that builds a linear layer from its site (the layer's name in a manifest), its weight and its bias.
LinearFactory = Callable[[str, Tensor, Tensor | None], Linear]


class _PackedLinear(Linear):
    """A linear layer whose weights are packed once for oneDNN.

    A BLAS call rearranges the weights every time, which takes a third of its time at a chunk's few rows.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._with_activation(x, "none", "")

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return self._with_activation(x, "gelu", approximate)

    def _with_activation(self, x: Tensor, activation: str, variant: str) -> Tensor:
        x = as_dtype(x, self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, activation, [], variant)


class _SmallLinear(Linear):
    """A linear layer with a small matrix, which uses plain weights for few rows and packed ones for many."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._plain, self._packed = Linear(weight, bias), _PackedLinear(weight, bias)
        self._many_rows = _MIN_PACKED_WORK // weight.numel()

    def __call__(self, x: Tensor) -> Tensor:
        return self._layer_for(x)(x)

    def with_gelu(self, x: Tensor, approximate: str) -> Tensor:
        return self._layer_for(x).with_gelu(x, approximate)

    def _layer_for(self, x: Tensor) -> Linear:
        return self._plain if x.shape[0] < self._many_rows else self._packed


class _EmulatedFp16Linear(Linear):
    """An FP16 linear layer for CPUs, most of which have no FP16 units.

    It rounds as a GPU does: the operands and the result are FP16, and the sum is FP32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._wide = float_linear(weight.float(), None if bias is None else bias.float())

    def __call__(self, x: Tensor) -> Tensor:
        return self._wide(x.half().float()).half()


class HalfLinear(Linear):
    """A linear layer with FP32 input and output, whose matrix product is 16-bit. The bias is added in FP32."""

    def __init__(self, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, is_traced: bool = False) -> None:
        weight = weight.to(dtype)
        self._inner = Linear(weight, None) if is_traced else float_linear(weight, None)
        self._bias = bias
        self._with_bias = Linear(weight, None if bias is None else bias.to(dtype)) if weight.is_cuda else None
        self.input_dtype = self._inner.input_dtype

    def __call__(self, x: Tensor) -> Tensor:
        result = self._inner(x).float()
        return result if self._bias is None else result + self._bias

    def unwidened(self, x: Tensor) -> Tensor:
        return (self._with_bias or self)(x)


class SplitFp16Linear(Linear):
    """An FP32 linear layer on the FP16 tensor cores, which are over ten times as fast as a server GPU's FP32 units.

    Each operand is its rounding to FP16 plus a remainder. Three of the four cross terms are summed in FP32, which keeps
    about 21 bits. The input comes split already, as `add_norm` writes it.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # A power of two lifts the remainders out of FP16's subnormal range, and changes no digit.
        self._scale = 2.0 ** (14 - math.frexp(float(weight.abs().max()))[1])
        remainder, rounded, _ = split_fp16(weight * self._scale).chunk(3, 1)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        super().__init__(torch.cat([rounded, remainder, rounded], 1), bias)

    def __call__(self, x: Tensor) -> Tensor:
        assert self._bias is not None
        return torch.add(self._bias, torch.mm(x, self._weight.T, torch.float32), alpha=1 / self._scale)


def fp16_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return float_linear(weight.half(), None if bias is None else bias.half())


def float_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Returns the fastest linear layer for the weight's device, floating-point type and size."""
    if weight.is_cpu and weight.dtype == torch.float16:
        return _EmulatedFp16Linear(weight, bias)
    if is_worth_packing(weight):
        return _PackedLinear(weight, bias)
    if weight.is_cpu and weight.dtype == torch.float32 and has_x86_kernels():
        return _SmallLinear(weight, bias)
    return Linear(weight, bias)


def has_x86_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_bf16_kernels() -> bool:
    return has_x86_kernels() and torch.cpu._is_avx512_bf16_supported()


def is_worth_packing(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= _MIN_PACKED[weight.ndim] and has_x86_kernels()
