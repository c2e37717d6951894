"""Binds `Ops` to TensorRT-LLM 1.2's graph API. docs/tensorrt-llm-api.md lists what was checked against its source.

The graph uses none of TensorRT-LLM's attention plugins, which take no mask and so cannot stream. The result is a plain
TensorRT plan.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from speechrt.backends.libraries import TENSORRT_LLM, import_library
from speechrt.backends.tensorrt_plugin import attention_plugin
from speechrt.errors import ModelError
from speechrt_build.tensorrt.ops import Activation, Ops, Profile
from speechrt_build.tensorrt.plan_builder import added, added_attention, configure
from speechrt_convert.trtllm_checkpoint import WEIGHTS_FILE

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bool: "bool"}


def build_plan(checkpoint: Path, define: Callable[[Ops[Any]], None], profiles: Sequence[Profile], plan: Path) -> None:
    """Writes a plan for this machine's GPU. `define` asks for the checkpoint's tensors by name."""
    trtllm, trt = import_library(TENSORRT_LLM), import_library("tensorrt")

    class Network(trtllm.Module):  # type: ignore[name-defined,misc]
        def __init__(self, weights: Mapping[str, Tensor]) -> None:
            super().__init__()
            for name, value in weights.items():
                parameter = trtllm.Parameter(shape=tuple(value.shape), dtype=_DTYPES[value.dtype])
                parameter.value = value
                self.register_parameter(name, parameter)

        def forward(self) -> None:
            define(_TrtLlmOps(trtllm, trt, dict(self.named_parameters()), profiles))

    builder = trtllm.Builder()
    module = Network(load_file(checkpoint / WEIGHTS_FILE))
    network = builder.create_network()
    with trtllm.net_guard(network):
        network.set_named_parameters(module.named_parameters())
        module()
    # In a strongly typed network, `precision` is only a label.
    config = builder.create_builder_config(precision="float16", strongly_typed=True)
    configure(trt, config.trt_builder_config)
    try:
        plan.write_bytes(builder.build_engine(network, config))
    except AssertionError:
        raise ModelError(f"TensorRT-LLM could not build {plan.name}; its log above has the reason") from None


class _TrtLlmOps:
    def __init__(self, trtllm: Any, trt: Any, parameters: Mapping[str, Any], profiles: Sequence[Profile]) -> None:
        self._trtllm, self._trt, self._functional = trtllm, trt, trtllm.functional
        self._parameters = parameters
        self._profiles = profiles

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> Any:
        # TensorRT-LLM ties axes that have one name, so each static axis gets a unique name.
        ranges = OrderedDict(
            (size, [profile[size] for profile in self._profiles])
            if isinstance(size, str)
            else (f"{name}_{axis}", [size] * len(self._profiles))
            for axis, size in enumerate(shape)
        )
        sizes = [-1 if isinstance(size, str) else size for size in shape]
        return self._trtllm.Tensor(name=name, dtype=_DTYPES[dtype], shape=sizes, dim_range=ranges)

    def output(self, name: str, x: Any) -> None:
        x.mark_output(name)

    def constant(self, value: Tensor) -> Any:
        return self._functional.constant(value.contiguous().numpy())

    def weight(self, name: str, rank: int) -> Any:
        """Ignores `rank`, because `functional` adds leading axes where they are needed."""
        return self._parameters[name].value

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return self._functional.cast(x, _DTYPES[dtype])

    def add(self, a: Any, b: Any) -> Any:
        return self._functional.add(a, b)

    def sub(self, a: Any, b: Any) -> Any:
        return self._functional.sub(a, b)

    def mul(self, a: Any, b: Any) -> Any:
        return self._functional.mul(a, b)

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return self._functional.matmul(a, b, transb=transpose_b, use_fp32_acc=True)

    def conv1d(self, x: Any, name: str, groups: int) -> Any:
        weight, bias = (self._parameters[f"{name}.{part}"].value for part in ("weight", "bias"))
        return self._functional.conv1d(x, weight, bias, groups=groups)

    def activation(self, x: Any, function: Activation) -> Any:
        if function == "softplus":
            return self._functional.softplus(x, beta=1.0, threshold=20.0)
        if function == "gelu_erf":  # TensorRT-LLM's `gelu` is the tanh approximation.
            return self._functional.activation(x, self._trt.ActivationType.GELU_ERF)
        return self._functional.gelu(x) if function == "gelu_tanh" else self._functional.tanh(x)

    def softmax(self, x: Any) -> Any:
        return self._functional.softmax(x, dim=-1)

    def attention(self, queries: Any, keys: Any, values: Any, mask: Any) -> Any:
        """Adds TensorRT's attention layer to the underlying network, because `functional` has no such call."""
        tensors = (x.trt_tensor for x in (queries, keys, values, mask))
        return self._result_of(added_attention(self._trt, self._trtllm.default_trtnet(), *tensors))

    def paged_attention(self, layer: int, qk: Any, values: Any) -> Any:
        inputs, plugin = [qk.trt_tensor, values.trt_tensor], attention_plugin(self._trt, layer)
        return self._result_of(added(self._trt, self._trtllm.default_trtnet(), "plugin_v3", inputs, [], plugin))

    def layer_norm(self, x: Any, eps: float) -> Any:
        size = x.shape[-1]
        scale, bias = self.constant(torch.ones(size)), self.constant(torch.zeros(size))
        return self._functional.layer_norm(x, size, scale, bias, eps)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._functional.where(condition, a, b)

    def concat(self, parts: Sequence[Any], axis: int) -> Any:
        return self._functional.concat(list(parts), dim=axis)

    def narrow(self, x: Any, axis: int, start: int, size: int) -> Any:
        axes = range(len(x.shape))
        sizes = self._functional.concat([size if index == axis else self._functional.shape(x, index) for index in axes])
        return self._functional.slice(x, [start if index == axis else 0 for index in axes], sizes)

    def split(self, x: Any, first: Any, second: Any) -> tuple[Any, Any]:
        functional, last = self._functional, len(x.shape) - 1
        first_size, second_size = (
            functional.concat([functional.shape(part, axis) for axis in range(last + 1)]) for part in (first, second)
        )
        start = functional.concat([*[0] * last, functional.shape(first, last)])
        return functional.slice(x, [0] * (last + 1), first_size), functional.slice(x, start, second_size)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return self._functional.view(x, list(shape), zero_is_placeholder=True)

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        return self._functional.permute(x, list(order))

    def _result_of(self, layer: Any) -> Any:
        network = self._trtllm.default_net()
        return self._trtllm.Tensor(trt_tensor=layer.get_output(0), is_network_input=False, network=network)
