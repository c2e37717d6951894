"""Builds a plan from a strongly typed network, with only the calls that TensorRT 10.14, 11 and RTX share."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from speechrt.backends.tensorrt_log import shared_logger, take_reason
from speechrt.errors import ModelError

#: This gives the minimum, optimum and maximum shape of each input that has a dynamic size.
Shapes = Mapping[str, Sequence[Sequence[int]]]


def added(trt: Any, network: Any, kind: str, *arguments: Any) -> Any:
    """Calls the network's `add_` method of this kind, and raises where TensorRT would return None."""
    layer = getattr(network, f"add_{kind}")(*arguments)
    if layer is None:
        raise ModelError(f"TensorRT refused add_{kind} ({take_reason(trt)})")
    return layer


def added_attention(trt: Any, network: Any, queries: Any, keys: Any, values: Any, mask: Any) -> Any:
    """Adds TensorRT's fused attention. Version 10.14 has only the call that later ones deprecate."""
    operands = queries, keys, values, trt.AttentionNormalizationOp.SOFTMAX
    if hasattr(network, "add_attention_v2"):
        layer = added(trt, network, "attention_v2", *operands, trt.CausalMaskKind.NONE)
    else:
        layer = added(trt, network, "attention", *operands, False)
    layer.mask = mask
    return layer


def configure(trt: Any, config: Any) -> None:
    """Sets what every plan of ours needs in an `IBuilderConfig`."""
    # TF32 would round the operands of the matrix products that the network keeps in FP32.
    config.clear_flag(trt.BuilderFlag.TF32)
    # Without this, scratch memory is that of a profile's largest shapes, whatever the real ones are.
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    if hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):
        # TensorRT-RTX would otherwise allocate memory as it runs, which a CUDA graph cannot record.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)


def shape_ranges(bounds: Sequence[Mapping[str, Sequence[int]]]) -> Shapes:
    """Returns one profile, from the shapes of all inputs at the minimum, the optimum and the maximum."""
    return {name: [shapes[name] for shapes in bounds] for name in bounds[0]}


class PlanBuilder:
    """A TensorRT builder with one network, which the caller defines layer by layer or fills with `parse`."""

    def __init__(self, library: str) -> None:
        self.trt = trt = importlib.import_module(library)
        self._log = shared_logger(trt)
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
        plan = self._builder.build_serialized_network(self.network, config)
        reason = take_reason(self.trt)  # A build that succeeds may log errors too, which no later message should quote.
        if plan is None:
            raise ModelError(f"TensorRT could not build {path.name} ({reason})")
        path.write_bytes(plan)
