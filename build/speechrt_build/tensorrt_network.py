"""`Ops` on a strongly typed TensorRT network. It uses only calls that TensorRT 10.14, 11 and RTX share."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import ModelError
from speechrt_build.graph_ops import Activation

#: For each dynamic size: least, usual, most.
Profile = Mapping[str, tuple[int, int, int]]


@functools.cache
def _logger(library: str) -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    trt = importlib.import_module(library)

    class ErrorLog(trt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            # Without a driver, TensorRT-RTX reports cudaError 35 and goes on.
            if int(severity) <= int(trt.ILogger.ERROR) and "cudaError 35" not in message:
                self.errors.append(" ".join(message.split()))

    return ErrorLog()


class TensorRTNetwork:
    def __init__(self, library: str) -> None:
        self.trt = trt = importlib.import_module(library)
        self._log = _logger(library)
        self._builder = trt.Builder(self._log)
        self.network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.dtypes = {torch.float32: trt.float32, torch.float16: trt.float16, torch.bool: trt.bool}
        self._shapes: dict[str, Sequence[int | str]] = {}
        # The network points into these until the build ends.
        self._buffers: list[Any] = []

    def build(self, path: Path, profiles: Sequence[Profile], target: str | None) -> None:
        """For this machine's GPU, or with TensorRT-RTX for a `target` such as "sm89"."""
        trt, config = self.trt, self._builder.create_builder_config()
        # TF32 would round the operands of the products that the network keeps in FP32.
        config.clear_flag(trt.BuilderFlag.TF32)
        # Without this, scratch memory is that of a profile's largest shapes, whatever the real ones are.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        if target is not None:
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), 0)
        for sizes in profiles:
            profile = self._builder.create_optimization_profile()
            for name, shape in self._shapes.items():
                bounds = [sizes[size] if isinstance(size, str) else (size,) * 3 for size in shape]
                profile.set_shape(name, *zip(*bounds, strict=True))
            config.add_optimization_profile(profile)
        self._log.errors.clear()
        plan = self._builder.build_serialized_network(self.network, config)
        if plan is None:
            reason = next(iter(self._log.errors), "it gave no reason")
            raise ModelError(f"TensorRT could not build {path.name} ({reason}); build with --backend torch")
        path.write_bytes(plan)

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> Any:
        tensor = self.network.add_input(name, self.dtypes[dtype], [-1 if isinstance(s, str) else s for s in shape])
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                tensor.set_dimension_name(axis, size)
                self._shapes[name] = shape
        return tensor

    def output(self, name: str, x: Any) -> None:
        x.name = name
        self.network.mark_output(x)

    def constant(self, value: Tensor) -> Any:
        return self.network.add_constant(tuple(value.shape), self._weights(value)).get_output(0)

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return x if x.dtype == self.dtypes[dtype] else self.network.add_cast(x, self.dtypes[dtype]).get_output(0)

    def add(self, a: Any, b: Any) -> Any:
        return self.network.add_elementwise(a, b, self.trt.ElementWiseOperation.SUM).get_output(0)

    def sub(self, a: Any, b: Any) -> Any:
        return self.network.add_elementwise(a, b, self.trt.ElementWiseOperation.SUB).get_output(0)

    def mul(self, a: Any, b: Any) -> Any:
        return self.network.add_elementwise(a, b, self.trt.ElementWiseOperation.PROD).get_output(0)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        plain, transposed = self.trt.MatrixOperation.NONE, self.trt.MatrixOperation.TRANSPOSE
        return self.network.add_matrix_multiply(a, plain, b, transposed if transpose_b else plain).get_output(0)

    def conv1d(self, x: Any, weight: Tensor, bias: Tensor, groups: int) -> Any:
        # TensorRT has no 1-D convolution, so time becomes the height of an image one pixel wide.
        image, kernel = self.reshape(x, (0, 0, 0, 1)), (weight.shape[2], 1)
        layer = self.network.add_convolution_nd(image, len(weight), kernel, self._weights(weight), self._weights(bias))
        layer.num_groups = groups
        return self.reshape(layer.get_output(0), (0, 0, 0))

    def activation(self, x: Any, kind: Activation) -> Any:
        layer = self.network.add_activation(x, getattr(self.trt.ActivationType, kind.upper()))
        if kind == "softplus":
            layer.alpha = layer.beta = 1.0
        return layer.get_output(0)

    def softmax(self, x: Any) -> Any:
        layer = self.network.add_softmax(x)
        layer.axes = 1 << (len(x.shape) - 1)
        return layer.get_output(0)

    def layer_norm(self, x: Any, eps: float) -> Any:
        shape = (*[1] * (len(x.shape) - 1), x.shape[-1])
        scale, bias = self.constant(torch.ones(shape)), self.constant(torch.zeros(shape))
        layer = self.network.add_normalization(x, scale, bias, 1 << (len(shape) - 1))
        layer.epsilon = eps
        return layer.get_output(0)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self.network.add_select(condition, a, b).get_output(0)

    def concat(self, parts: Sequence[Any], axis: int) -> Any:
        layer = self.network.add_concatenation(list(parts))
        layer.axis = axis
        return layer.get_output(0)

    def narrow(self, x: Any, axis: int, start: int, size: int) -> Any:
        layer = self.network.add_slice(x, (start,), (size,), (1,))
        layer.axes = (axis,)
        return layer.get_output(0)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        layer = self.network.add_shuffle(x)
        layer.reshape_dims = tuple(shape)
        return layer.get_output(0)

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        layer = self.network.add_shuffle(x)
        layer.first_transpose = tuple(order)
        return layer.get_output(0)

    def _weights(self, value: Tensor) -> Any:
        self._buffers.append(value.contiguous().numpy())
        return self.trt.Weights(self._buffers[-1])
