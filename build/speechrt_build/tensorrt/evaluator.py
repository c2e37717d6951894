"""Executes a real TensorRT network on the CPU, from what TensorRT reads back for each layer.

It proves wiring, weights, types and the rounding at each layer's output, with FP32 accumulation inside a layer.
It cannot prove a GPU's kernels or fusions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from speechrt_build.tensorrt.network import TensorRTNetwork

Operation = Callable[..., Tensor]


@dataclass(frozen=True)
class _Step:
    operation: Operation
    inputs: list[str]
    output: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def result(self, values: Mapping[str, Tensor]) -> Tensor:
        operands = [x.float() if x.is_floating_point() else x for x in map(values.__getitem__, self.inputs)]
        result = self.operation(*operands).to(self.dtype)
        _expect(self.output, result, self.dtype, self.shape)
        return result


class NetworkEvaluator:
    """A `Runner` that computes a TensorRT network layer by layer in PyTorch, and checks each declared shape."""

    can_be_captured = False

    def __init__(self, definition: TensorRTNetwork) -> None:
        self._definition = definition  # The definition keeps the weights alive.
        network = definition.network
        dtypes = {theirs: ours for ours, theirs in definition.dtypes.items()} | {definition.trt.int64: torch.int64}
        inputs = map(network.get_input, range(network.num_inputs))
        self._inputs = {tensor.name: (dtypes[tensor.dtype], tuple(tensor.shape)) for tensor in inputs}
        self._steps = []
        for layer in map(network.get_layer, range(network.num_layers)):
            interface, read = _LAYERS[layer.type.name]
            layer.__class__ = getattr(definition.trt, interface)
            names = [tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
            result = layer.get_output(0)
            self._steps.append(_Step(read(layer), names, result.name, dtypes[result.dtype], tuple(result.shape)))
        self._last_use = {name: index for index, step in enumerate(self._steps) for name in step.inputs}

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        values = {name: inputs[name].cpu() for name in self._inputs}
        for name, (dtype, shape) in self._inputs.items():
            _expect(name, values[name], dtype, shape)
        for index, step in enumerate(self._steps):
            values[step.output] = step.result(values)
            for name in set(step.inputs) - outputs.keys():
                if self._last_use[name] == index:
                    del values[name]
        for name, target in outputs.items():
            _expect(name, values[name], target.dtype, tuple(target.shape))
            target.copy_(values[name])


def _expect(name: str, value: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    fits = value.ndim == len(shape) and all(size in (-1, real) for size, real in zip(shape, value.shape, strict=True))
    if value.dtype != dtype or not fits:
        raise ValueError(f"{name} is {value.dtype} {list(value.shape)}, where {dtype} {list(shape)} was declared")


def _constant(layer: Any) -> Operation:
    value = torch.from_numpy(layer.weights).view(tuple(layer.shape))
    return lambda: value


def _matmul(layer: Any) -> Operation:
    transposed = [{"NONE": False, "TRANSPOSE": True}[operation.name] for operation in (layer.op0, layer.op1)]
    return lambda a, b: (a.mT if transposed[0] else a) @ (b.mT if transposed[1] else b)


def _convolution(layer: Any) -> Operation:
    kernel = torch.from_numpy(layer.kernel).view(layer.num_output_maps, -1, *layer.kernel_size_nd).float()
    stride, padding, dilation = map(tuple, (layer.stride_nd, layer.padding_nd, layer.dilation_nd))
    bias = torch.from_numpy(layer.bias).float()
    groups = layer.num_groups
    return lambda x: functional.conv2d(x, kernel, bias, stride, padding, dilation, groups)


def _activation(layer: Any) -> Operation:
    # On an `IActivationLayer`, `layer.type` is the activation's type, which hides the layer's.
    alpha, beta = layer.alpha, layer.beta
    activations: dict[str, Operation] = {
        "GELU_ERF": functional.gelu,
        "GELU_TANH": partial(functional.gelu, approximate="tanh"),
        "SOFTPLUS": lambda x: alpha * torch.log1p(torch.exp(beta * x)),
        "TANH": torch.tanh,
    }
    return activations[layer.type.name]


def _axis(bits: int) -> int:
    (axis,) = (index for index in range(8) if bits >> index & 1)
    return axis


def _normalization(layer: Any) -> Operation:
    axis = _axis(layer.axes)
    eps = layer.epsilon

    def normalize(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) / (variance + eps).sqrt() * scale + bias

    return normalize


def _slice(layer: Any) -> Operation:
    if layer.num_inputs > 1:
        return _dynamic_slice(layer)
    (axis,), (start,), (size,), (stride,) = layer.axes, layer.start, layer.shape, layer.stride
    return lambda x: x.index_select(axis, start + stride * torch.arange(size))


def _dynamic_slice(layer: Any) -> Operation:
    """Reads a slice whose size is its last input. Its start is the input before that, unless it is constant."""
    assert set(layer.stride) == {1}
    fixed_start = torch.tensor(tuple(layer.start)) if layer.get_input(1) is None else None

    def cut(x: Tensor, *bounds: Tensor) -> Tensor:
        start, size = bounds if fixed_start is None else (fixed_start, *bounds)
        for axis, (first, length) in enumerate(zip(start.tolist(), size.tolist(), strict=True)):
            x = x.narrow(axis, first, length)
        return x

    return cut


def _shuffle(layer: Any) -> Operation:
    first, second = ([order[axis] for axis in range(8)] for order in (layer.first_transpose, layer.second_transpose))
    shape = None if layer.reshape_dims is None else tuple(layer.reshape_dims)
    zero_keeps = layer.zero_is_placeholder

    def shuffle(x: Tensor) -> Tensor:
        x = x.permute(first[: x.ndim])
        if shape is not None:
            x = x.reshape([x.shape[axis] if size == 0 and zero_keeps else size for axis, size in enumerate(shape)])
        return x.permute(second[: x.ndim])

    return shuffle


def _concatenation(layer: Any) -> Operation:
    axis = layer.axis
    return lambda *parts: torch.cat(parts, axis)


def _attention(layer: Any) -> Operation:
    """TensorRT shows attention as two layers. The first one computes it here, and the second passes the result on."""
    assert layer.attention.norm_op.name == "SOFTMAX" and layer.attention.causal_kind.name == "NONE"
    return partial(functional.scaled_dot_product_attention, scale=1.0)


_ELEMENTWISE: dict[str, Operation] = {"SUM": torch.add, "SUB": torch.sub, "PROD": torch.mul}
#: For each type of layer, this has its Python interface and the function that reads its operation.
_LAYERS: dict[str, tuple[str, Callable[[Any], Operation]]] = {
    "ACTIVATION": ("IActivationLayer", _activation),
    "ATTENTION_INPUT": ("IAttentionInputLayer", _attention),
    "ATTENTION_OUTPUT": ("IAttentionOutputLayer", lambda layer: lambda x: x),
    "CAST": ("ICastLayer", lambda layer: lambda x: x),
    "CONCATENATION": ("IConcatenationLayer", _concatenation),
    "CONSTANT": ("IConstantLayer", _constant),
    "CONVOLUTION": ("IConvolutionLayer", _convolution),
    "ELEMENTWISE": ("IElementWiseLayer", lambda layer: _ELEMENTWISE[layer.op.name]),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", _matmul),
    "NORMALIZATION": ("INormalizationLayer", _normalization),
    "SELECT": ("ISelectLayer", lambda layer: torch.where),
    "SHAPE": ("IShapeLayer", lambda layer: lambda x: torch.tensor(x.shape)),
    "SHUFFLE": ("IShuffleLayer", _shuffle),
    "SLICE": ("ISliceLayer", _slice),
    "SOFTMAX": ("ISoftMaxLayer", lambda layer: partial(torch.softmax, dim=_axis(layer.axes))),
}
