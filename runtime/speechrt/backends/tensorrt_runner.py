"""Executes a TensorRT or TensorRT-RTX plan on torch's device memory."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import ModelError, SynthesisError

#: The modules that can run a plan, in order of preference. Both have the same API.
LIBRARIES = ("tensorrt", "tensorrt_rtx")


class TensorRTRunner:
    """A `Runner` on a TensorRT plan, which splits or pads a batch to fit the plan's optimization profiles.

    Inputs whose first axis is dynamic, and all outputs, have one entry per row. The rows share the other inputs.
    """

    def __init__(self, plan: Path, library: str, device: torch.device, is_graphed: bool = False) -> None:
        """A CUDA graph holds its context's shapes, so with `is_graphed` each set of shapes has a context."""
        self._is_graphed = is_graphed
        trt = importlib.import_module(library)
        self._device = device
        self._logger = trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self._engine is None:
            raise ModelError(f"{library} cannot load {plan} on this GPU; delete its folder and run `speechrt build`")
        # With user-managed memory, the scratch size follows the real shapes and not the profiles' largest.
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts: dict[tuple[Any, ...], Any] = {}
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
        """Returns the first profile that fits every axis but the batch, and the fewest and most rows that it takes."""
        for index, profile in enumerate(self._profiles):
            if all(
                least <= size <= most
                for name, (low, _, high) in profile.items()
                for least, size, most in zip(low[1:], inputs[name].shape[1:], high[1:], strict=True)
            ):
                low, _, high = profile[self._per_row[0]]
                return index, low[0], high[0]
        name = max(self._per_row, key=lambda name: math.prod(inputs[name].shape))
        raise SynthesisError(f"{name} of shape {list(inputs[name].shape)} is outside the plan's limits; split the text")

    def _execute(self, profile: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        shapes = [tensor.shape for tensor in inputs.values()] if self._is_graphed else []
        key = profile, *shapes
        if key not in self._contexts:
            context = self._engine.create_execution_context(self._strategy)
            _check(context is not None, "create a context")
            _check(context.set_optimization_profile_async(profile, self._stream.cuda_stream), "select a profile")
            self._contexts[key] = context
        context = self._contexts[key]
        for name, tensor in inputs.items():
            _check(context.set_input_shape(name, tuple(tensor.shape)), f"accept {name} {list(tensor.shape)}")
        for name, tensor in outputs.items():
            _check(tuple(context.get_tensor_shape(name)) == tuple(tensor.shape), f"produce {name} {list(tensor.shape)}")
        for name, tensor in {**inputs, **outputs}.items():
            _check(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        size = context.update_device_memory_size_for_shapes()  # This is 0 when TensorRT cannot tell.
        size = size or self._engine.get_device_memory_size_for_profile_v2(profile)
        scratch = torch.empty(max(size, 256), dtype=torch.uint8, device=self._device)
        context.set_device_memory(scratch.data_ptr(), len(scratch))

        # The caller's stream waits for ours, so torch cannot reuse these buffers too early.
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        started = context.execute_async_v3(self._stream.cuda_stream)
        caller.wait_stream(self._stream)
        _check(started, "run the plan")


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 256 else tensor


def _check(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise SynthesisError(f"TensorRT could not {action}; its log line above has the reason")
