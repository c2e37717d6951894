"""Builds a plan from a strongly typed network, with only the calls that TensorRT 10.14, 11 and RTX share."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError

#: This gives the minimum, optimum and maximum shape of each input that has a dynamic size.
Shapes = Mapping[str, Sequence[Sequence[int]]]


@functools.cache
def _logger(library: str) -> Any:
    """Returns the library's one logger. TensorRT keeps the first that it is given for the life of the process."""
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


def configure(trt: Any, config: Any) -> None:
    """Sets what every plan of ours needs in an `IBuilderConfig`."""
    # TF32 would round the operands of the matrix products that the network keeps in FP32.
    config.clear_flag(trt.BuilderFlag.TF32)
    # Without this, scratch memory is that of a profile's largest shapes, whatever the real ones are.
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)


def shape_ranges(bounds: Sequence[Mapping[str, Sequence[int]]]) -> Shapes:
    """Returns one profile, from the shapes of all inputs at the minimum, the optimum and the maximum."""
    return {name: [shapes[name] for shapes in bounds] for name in bounds[0]}


class PlanBuilder:
    """A TensorRT builder with one network, which the caller defines layer by layer or fills with `parse`."""

    def __init__(self, library: str) -> None:
        self.trt = trt = importlib.import_module(library)
        self._log = _logger(library)
        self._builder = trt.Builder(self._log)
        self.network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def parse(self, onnx: Path) -> None:
        self._parser = self.trt.OnnxParser(self.network, self._log)  # The parser keeps the weights alive.
        if not self._parser.parse(onnx.read_bytes()):
            raise ModelError(f"TensorRT could not read {onnx.name} ({self._parser.get_error(0).desc()})")

    def build(self, path: Path, profiles: Sequence[Shapes], target: str | None) -> None:
        """Writes a plan for this machine's GPU, or with TensorRT-RTX for a `target` such as "sm89"."""
        config = self._builder.create_builder_config()
        configure(self.trt, config)
        if target is not None:
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(self.trt.ComputeCapability, target.upper()), 0)
        for shapes in profiles:
            profile = self._builder.create_optimization_profile()
            for name, bounds in shapes.items():
                profile.set_shape(name, *bounds)
            config.add_optimization_profile(profile)
        self._log.errors.clear()
        plan = self._builder.build_serialized_network(self.network, config)
        if plan is None:
            reason = next(iter(self._log.errors), "it gave no reason")
            raise ModelError(f"TensorRT could not build {path.name} ({reason})")
        path.write_bytes(plan)
