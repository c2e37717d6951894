"""Binds `Ops` to a strongly typed TensorRT network of TensorRT 10.14, 11 or RTX. RTX has no `paged_attention`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.tensorrt_plugin import attention_plugin
from speechrt_build.tensorrt.ops import Activation, Profile
from speechrt_build.tensorrt.plan_builder import PlanBuilder, added, added_attention

#: A slice takes a start and a size that are not constant as these inputs.
_SLICE_START, _SLICE_SIZE = 1, 2


class TensorRTNetwork:
    """A TensorRT network under construction. Each of its `Ops` methods adds layers, and `build` writes the plan."""

    def __init__(self, library: str, weights: Mapping[str, Tensor]) -> None:
        self._builder = PlanBuilder(library)
        self._tensors = weights
        self.trt, self.network = self._builder.trt, self._builder.network
        self.dtypes = {torch.float32: self.trt.float32, torch.float16: self.trt.float16, torch.bool: self.trt.bool}
        self._shapes: dict[str, Sequence[int | str]] = {}
        # The network points into these arrays until the build ends.
        self._buffers: list[Any] = []

    def build(self, path: Path, profiles: Sequence[Profile], target: str | None) -> None:
        def bounds(shape: Sequence[int | str], sizes: Profile) -> list[tuple[int, ...]]:
            return list(zip(*(sizes[size] if isinstance(size, str) else (size,) * 3 for size in shape), strict=True))

        shapes = [{name: bounds(shape, sizes) for name, shape in self._shapes.items()} for sizes in profiles]
        self._builder.build(path, shapes, target)

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> Any:
        tensor = self._add("input", name, self.dtypes[dtype], [-1 if isinstance(s, str) else s for s in shape])
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                tensor.set_dimension_name(axis, size)
                self._shapes[name] = shape
        return tensor

    def output(self, name: str, x: Any) -> None:
        x.name = name
        self.network.mark_output(x)

    def constant(self, value: Tensor) -> Any:
        return self._add("constant", tuple(value.shape), self._weights(value)).get_output(0)

    def weight(self, name: str, rank: int) -> Any:
        value = self._tensors[name]
        return self.constant(value[(None,) * (rank - value.ndim)])

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return x if x.dtype == self.dtypes[dtype] else self._add("cast", x, self.dtypes[dtype]).get_output(0)

    def add(self, a: Any, b: Any) -> Any:
        return self._add("elementwise", a, b, self.trt.ElementWiseOperation.SUM).get_output(0)

    def sub(self, a: Any, b: Any) -> Any:
        return self._add("elementwise", a, b, self.trt.ElementWiseOperation.SUB).get_output(0)

    def mul(self, a: Any, b: Any) -> Any:
        return self._add("elementwise", a, b, self.trt.ElementWiseOperation.PROD).get_output(0)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        plain, transposed = self.trt.MatrixOperation.NONE, self.trt.MatrixOperation.TRANSPOSE
        return self._add("matrix_multiply", a, plain, b, transposed if transpose_b else plain).get_output(0)

    def conv1d(self, x: Any, name: str, groups: int) -> Any:
        weight, bias = self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]
        # TensorRT has no 1-D convolution, so time becomes the height of an image one pixel wide.
        image = self.reshape(x, (0, 0, 0, 1))
        kernel = (weight.shape[2], 1)
        layer = self._add("convolution_nd", image, len(weight), kernel, self._weights(weight), self._weights(bias))
        layer.num_groups = groups
        return self.reshape(layer.get_output(0), (0, 0, 0))

    def activation(self, x: Any, function: Activation) -> Any:
        layer = self._add("activation", x, getattr(self.trt.ActivationType, function.upper()))
        if function == "softplus":
            layer.alpha = layer.beta = 1.0
        return layer.get_output(0)

    def softmax(self, x: Any) -> Any:
        layer = self._add("softmax", x)
        layer.axes = 1 << (len(x.shape) - 1)
        return layer.get_output(0)

    def attention(self, queries: Any, keys: Any, values: Any, mask: Any) -> Any:
        return added_attention(self.trt, self.network, queries, keys, values, mask).get_output(0)

    def paged_attention(self, layer: int, qk: Any, values: Any) -> Any:
        return self._add("plugin_v3", [qk, values], [], attention_plugin(self.trt, layer)).get_output(0)

    def layer_norm(self, x: Any, eps: float) -> Any:
        shape = (*[1] * (len(x.shape) - 1), x.shape[-1])
        scale, bias = self.constant(torch.ones(shape)), self.constant(torch.zeros(shape))
        # TensorRT 10.14 has only the call that later versions deprecate. The two differ only for group norms.
        kind = "normalization_v2" if hasattr(self.network, "add_normalization_v2") else "normalization"
        layer = self._add(kind, x, scale, bias, 1 << (len(shape) - 1))
        layer.epsilon = eps
        return layer.get_output(0)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._add("select", condition, a, b).get_output(0)

    def concat(self, parts: Sequence[Any], axis: int) -> Any:
        layer = self._add("concatenation", list(parts))
        layer.axis = axis
        return layer.get_output(0)

    def narrow(self, x: Any, axis: int, start: int, size: int) -> Any:
        layer = self._add("slice", x, (start,), (size,), (1,))
        layer.axes = (axis,)
        return layer.get_output(0)

    def split(self, x: Any, first: Any, second: Any) -> tuple[Any, Any]:
        whole, first_size, second_size = (self._add("shape", tensor).get_output(0) for tensor in (x, first, second))
        second_start, rank = self.sub(whole, second_size), len(x.shape)
        head, rest = (self._add("slice", x, (0,) * rank, (1,) * rank, (1,) * rank) for _ in range(2))
        head.set_input(_SLICE_SIZE, first_size)
        rest.set_input(_SLICE_START, second_start)
        rest.set_input(_SLICE_SIZE, second_size)
        return head.get_output(0), rest.get_output(0)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        layer = self._add("shuffle", x)
        layer.reshape_dims = tuple(shape)
        return layer.get_output(0)

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        layer = self._add("shuffle", x)
        layer.first_transpose = tuple(order)
        return layer.get_output(0)

    def _add(self, kind: str, *arguments: Any) -> Any:
        return added(self.trt, self.network, kind, *arguments)

    def _weights(self, value: Tensor) -> Any:
        self._buffers.append(value.contiguous().numpy())
        return self.trt.Weights(self._buffers[-1])
