"""Executes a TensorRT or TensorRT-RTX plan on torch's device memory."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import is_making_graph
from speechrt.backends.tensorrt_log import shared_logger, take_reason
from speechrt.backends.tensorrt_plugin import register_plugin, supports_plugins
from speechrt.errors import ModelError, SynthesisError

#: The modules that can run a plan, in order of preference. Both have the same API.
LIBRARIES = ("tensorrt", "tensorrt_rtx")


@dataclass
class _Context:
    """An execution context, with the input shapes that it was last given and the scratch memory that they need."""

    execution: Any
    shapes: tuple[torch.Size, ...] = ()
    scratch_bytes: int = 0
    #: Only a graph's context keeps its scratch memory between calls.
    scratch: Tensor | None = None


class TensorRTRunner:
    """A `Runner` on a TensorRT plan, which splits or pads a batch to fit the plan's optimization profiles.

    Inputs whose first axis is dynamic, and all outputs, have one entry per row. The rows share the other inputs.

    A CUDA graph holds the state of the context that it recorded, so each graph's shapes have a context that never
    changes. Those contexts share their scratch memory. All other calls share one context for each profile.
    """

    can_be_captured = True

    def __init__(self, plan: Path, library: str, device: torch.device) -> None:
        self._trt = trt = importlib.import_module(library)
        self._device = device
        if supports_plugins(trt):
            register_plugin(trt)
        self._runtime = trt.Runtime(shared_logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self._engine is None:
            raise ModelError(
                f"{library} cannot load {plan} on this GPU ({take_reason(trt)}); "
                "delete its folder and run `speechrt build`"
            )
        # With user-managed memory, the scratch size follows the real shapes and not the profiles' largest.
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._graph_config = self._specialising_config() if hasattr(trt, "IRuntimeCache") else None
        self._contexts: dict[tuple[Any, ...], _Context] = {}
        self._graph_scratch = self._new_scratch(0)
        # On the default stream TensorRT adds extra synchronisations.
        self._stream = torch.cuda.Stream(device)

        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        types = {trt.float32: torch.float32, trt.float16: torch.float16, trt.int64: torch.int64, trt.bool: torch.bool}
        self._dtypes = {name: types[self._engine.get_tensor_dtype(name)] for name in names}
        inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._per_row = [name for name in inputs if self._engine.get_tensor_shape(name)[0] == -1]
        # Each profile has the smallest, the optimal and the largest shape of every per-row input.
        self._profiles = [
            {name: list(map(tuple, self._engine.get_tensor_profile_shape(name, index))) for name in self._per_row}
            for index in range(self._engine.num_optimization_profiles)
        ]

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
        if {name: tensor.dtype for name, tensor in {**inputs, **outputs}.items()} != self._dtypes:
            raise ModelError("the plan's inputs and outputs are not this release's; run `speechrt build` again")
        profile, min_rows, max_rows = self._choose_profile(inputs)
        for start in range(0, len(inputs[self._per_row[0]]), max_rows):
            rows = slice(start, start + max_rows)
            # A slice may start off the 256-byte alignment that TensorRT needs, and is then copied.
            part_in = {n: _aligned(t[rows]) if n in self._per_row else _aligned(t) for n, t in inputs.items()}
            part_out = {name: _aligned(tensor[rows]) for name, tensor in outputs.items()}
            count = len(part_in[self._per_row[0]])
            if count < min_rows:  # For example, a plan for pairs of guidance rows may get one row.
                part_in = {n: torch.cat([t] * min_rows) if n in self._per_row else t for n, t in part_in.items()}
                part_out = {name: torch.cat([tensor] * min_rows) for name, tensor in part_out.items()}
            self._execute(profile, part_in, part_out)
            for name, tensor in part_out.items():
                if tensor.data_ptr() != outputs[name][rows].data_ptr():
                    outputs[name][rows] = tensor[:count]

    def _choose_profile(self, inputs: Mapping[str, Tensor]) -> tuple[int, int, int]:
        """Returns a profile that fits every axis but the batch, and the fewest and most rows that it takes.

        It is the first that takes the whole batch, or else the first of all.
        """
        first = self._per_row[0]
        fitting = [
            (index, profile[first][0][0], profile[first][2][0])
            for index, profile in enumerate(self._profiles)
            if all(
                least <= size <= most
                for name, (low, _, high) in profile.items()
                for least, size, most in zip(low[1:], inputs[name].shape[1:], high[1:], strict=True)
            )
        ]
        if fitting:
            return min(fitting, key=lambda choice: choice[2] < len(inputs[first]))
        name = max(self._per_row, key=lambda name: math.prod(inputs[name].shape))
        raise SynthesisError(f"{name} of shape {list(inputs[name].shape)} is outside the plan's limits; split the text")

    def _execute(self, profile: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        context = self._context_for(profile, inputs)
        execution = context.execution
        for name, tensor in outputs.items():
            self._check(tuple(execution.get_tensor_shape(name)) == tensor.shape, f"produce {name} {list(tensor.shape)}")
        for name, tensor in {**inputs, **outputs}.items():
            self._check(execution.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        if context.scratch is None:
            scratch = self._new_scratch(context.scratch_bytes)
            execution.set_device_memory(scratch.data_ptr(), len(scratch))

        # The caller's stream waits for ours, so torch cannot reuse these buffers too early.
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        started = execution.execute_async_v3(self._stream.cuda_stream)
        caller.wait_stream(self._stream)
        self._check(started, "run the plan")

    def _context_for(self, profile: int, inputs: Mapping[str, Tensor]) -> _Context:
        """Returns a context that has these shapes. During a capture it has them already, from the eager run before."""
        shapes = tuple(tensor.shape for tensor in inputs.values())
        is_for_graph = is_making_graph()
        key = profile, shapes if is_for_graph else None
        if key not in self._contexts:
            config = self._graph_config if is_for_graph and self._graph_config is not None else self._strategy
            execution = self._engine.create_execution_context(config)
            self._check(execution is not None, "create a context")
            self._check(execution.set_optimization_profile_async(profile, self._stream.cuda_stream), "select a profile")
            self._contexts[key] = _Context(execution)
        context = self._contexts[key]
        if context.shapes != shapes:
            context.shapes = ()  # A refused shape leaves the context with only some of the new ones.
            for name, shape in zip(inputs, shapes, strict=True):
                self._check(context.execution.set_input_shape(name, tuple(shape)), f"accept {name} {list(shape)}")
            size = context.execution.update_device_memory_size_for_shapes()  # This is 0 when TensorRT cannot tell.
            context.scratch_bytes = size or self._engine.get_device_memory_size_for_profile_v2(profile)
            context.shapes = shapes
        if is_for_graph and context.scratch is None:
            if len(self._graph_scratch) < context.scratch_bytes:
                self._graph_scratch = self._new_scratch(context.scratch_bytes)
            context.scratch = self._graph_scratch
            context.execution.set_device_memory(context.scratch.data_ptr(), len(context.scratch))
        return context

    def _specialising_config(self) -> Any:
        """Returns the settings of a graph's context on TensorRT-RTX, which compiles its kernels as it runs.

        By default it starts with generic kernels, and a graph would keep those for good. The contexts share a cache of
        what has been compiled.
        """
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._strategy)
        config.dynamic_shapes_kernel_specialization_strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._kernel_cache = config.create_runtime_cache()
        self._check(config.set_runtime_cache(self._kernel_cache), "keep a cache of its kernels")
        return config

    def _new_scratch(self, size: int) -> Tensor:
        return torch.empty(max(size, 256), dtype=torch.uint8, device=self._device)

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise SynthesisError(f"TensorRT could not {action} ({take_reason(self._trt)})")


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 256 else tensor
