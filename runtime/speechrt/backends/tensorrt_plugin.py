"""A TensorRT plugin that hands a plan's attention to the caller, whose kernel reads its own cache in place.

TensorRT has no layer that reads a paged cache without copying it. The plugin is Python, but a CUDA graph records only
the kernels that it launches, so a replay never calls it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: The caller's attention takes a layer, its queries and keys, and its values. It fills the last tensor.
Attend = Callable[[int, Tensor, Tensor, Tensor], object]

_NAME, _VERSION, _NAMESPACE = "SpeechrtAttention", "1", ""


@dataclass
class _Caller:
    attend: Attend
    device: torch.device
    error: Exception | None = None


_CALLER: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def supports_plugins(trt: ModuleType) -> bool:
    """True for TensorRT, and false for TensorRT-RTX, whose networks take no plugin."""
    return hasattr(trt.INetworkDefinition, "add_plugin_v3")


@contextmanager
def attending_with(attend: Attend, device: torch.device) -> Iterator[None]:
    """Makes the plans that this thread runs call `attend`. Its first error is raised once the plan has returned."""
    token = _CALLER.set(caller := _Caller(attend, device))
    try:
        yield
    finally:
        _CALLER.reset(token)
    if caller.error is not None:
        raise caller.error


@functools.cache
def attention_plugin(trt: ModuleType, layer: int) -> Any:
    """Returns the plugin for one layer. It is cached because a network does not keep its plugins alive."""
    return register_plugin(trt).plugin_class(layer)


@functools.cache
def register_plugin(trt: Any) -> Any:
    """Registers and returns the plugin's creator, which TensorRT needs both to build a plan and to load one."""

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        plugin_class = _plugin_class(trt)

        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = _NAME, _VERSION, _NAMESPACE
            self._example = self.plugin_class(0)
            self.field_names = self._example.get_fields_to_serialize()

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            return self.plugin_class(int(fields[0].data[0]))

    creator = Creator()
    trt.get_plugin_registry().register_creator(creator, _NAMESPACE)
    return creator


def _plugin_class(trt: Any) -> Any:
    interfaces = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    type_codes = {trt.float32: "<f4", trt.float16: "<f2"}

    class Plugin(*interfaces):  # type: ignore[misc]
        """Its inputs are the queries and keys together, and the values. Its output is shaped like the values."""

        def __init__(self, layer: int) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = _NAME, _VERSION, _NAMESPACE
            self.num_outputs = 1
            self.layer = layer
            # The fields only point into this array.
            self._field_data = np.array([layer], np.int32)
            self._fields = trt.PluginFieldCollection(
                [trt.PluginField("layer", self._field_data, trt.PluginFieldType.INT32)]
            )

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def clone(self) -> Any:
            return Plugin(self.layer)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [input_types[1]]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[1])]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], num_inputs: int) -> bool:
            tensor = tensors[position].desc
            is_typed = tensor.type in type_codes if position < num_inputs else tensor.type == tensors[1].desc.type
            return bool(is_typed and tensor.format == trt.TensorFormat.LINEAR)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """The plugin has nothing to configure, but TensorRT requires this method and the next two."""

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            pass

        def set_tactic(self, tactic: int) -> None:
            pass

        def enqueue(
            self,
            input_layouts: Sequence[Any],
            output_layouts: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            caller = _CALLER.get()
            if caller is None or caller.error is not None:  # There is no caller while the builder times the layer.
                return
            try:
                tensors = [
                    _tensor_at(address, tuple(layout.dims), type_codes[layout.type], caller.device)
                    for address, layout in zip((*inputs, *outputs), (*input_layouts, *output_layouts), strict=True)
                ]
                with torch.cuda.stream(torch.cuda.ExternalStream(stream, caller.device)):
                    caller.attend(self.layer, *tensors)
            except Exception as error:  # TensorRT would print it, and an out-of-memory error would lose its type.
                caller.error = error

    return Plugin


def _tensor_at(address: int, shape: tuple[int, ...], type_code: str, device: torch.device) -> Tensor:
    """Returns a view of TensorRT's memory, which is valid only for the kernels that `enqueue` launches."""
    interface = {"data": (address, False), "shape": shape, "typestr": type_code, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
