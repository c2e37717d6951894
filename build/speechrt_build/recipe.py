"""Which engines to build: the user's flags, resolved against this machine."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import re
from dataclasses import dataclass

import torch

from speechrt.backends.devices import device_for
from speechrt.backends.tensorrt_runner import LIBRARIES
from speechrt.errors import ModelError, first_line

log = logging.getLogger(__name__)

#: Each backend's precisions, fastest first.
PRECISIONS = {"torch": ("fp32",), "onnx": ("fp32",), "tensorrt": ("mixed", "fp32")}
RTX = "tensorrt_rtx"


@dataclass(frozen=True)
class Recipe:
    backend: str
    precision: str
    #: The module that compiles the networks.
    library: str
    #: The GPU that will run and verify the engines; None on the CPU, and for a plan that is for another machine.
    gpu: str | None = None
    target: str | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.backend, self.precision, self.target)))

    @property
    def can_run_here(self) -> bool:
        return self.backend != "tensorrt" or self.gpu is not None


def choose_recipes(backend: str = "auto", precision: str = "auto", target: str | None = None) -> list[Recipe]:
    """Fastest first; never empty. A backend or precision that was named and is unavailable is an error."""
    if backend != "auto" and backend not in PRECISIONS:
        raise ModelError(f"there is no backend {backend!r}; use auto, {', '.join(PRECISIONS)}")
    if target is not None and backend not in ("auto", "tensorrt"):
        raise ModelError(f"--target is for TensorRT plans, not for the {backend} backend; leave one of them out")
    if backend != "auto" or target is not None:
        return [_recipe("tensorrt" if backend == "auto" else backend, precision, target)]
    recipes = []
    if torch.cuda.is_available() and _tensorrt_libraries():
        try:
            recipes.append(_recipe("tensorrt", precision, None))
        except ModelError as error:
            log.warning("not using tensorrt: %s", error)
    if not recipes or precision in ("auto", *PRECISIONS["torch"]):
        recipes.append(_recipe("torch", precision, None))
    return recipes


def library_version(module: str) -> str | None:
    return str(importlib.import_module(module).__version__) if importlib.util.find_spec(module) else None


def _recipe(backend: str, precision: str, target: str | None) -> Recipe:
    precision = PRECISIONS[backend][0] if precision == "auto" else precision
    if precision not in PRECISIONS[backend]:
        offered = "; ".join(f"{name} has {' and '.join(kinds)}" for name, kinds in PRECISIONS.items())
        raise ModelError(f"the {backend} backend has no precision {precision!r} ({offered}); pick one of those")
    device = device_for(backend)
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    if backend != "tensorrt":
        return Recipe(backend, precision, "onnxruntime" if backend == "onnx" else "torch", gpu)

    own_target = "sm{}{}".format(*torch.cuda.get_device_capability(device)) if gpu else None
    if target is None and gpu is None:
        raise ModelError(
            "the tensorrt backend needs a CUDA GPU, and none is visible; use --backend torch, "
            "or build a plan for another machine with `speechrt build --target sm89`"
        )
    is_for_here = target in (None, own_target)
    libraries = [name for name in _tensorrt_libraries() if is_for_here or name == RTX]
    if not libraries:
        extra = "tensorrt" if is_for_here else "tensorrt-rtx"
        raise ModelError(f"this build needs a TensorRT that is not installed; run `pip install {extra}`")
    try:
        trt = importlib.import_module(libraries[0])
    except ImportError as error:
        raise ModelError(f"{libraries[0]} does not import ({first_line(error)}); reinstall or remove it") from None
    target = target or own_target
    if libraries[0] == RTX:
        known = [name.lower() for name in dir(trt.ComputeCapability) if re.fullmatch(r"SM\d+", name)]
        if target not in known:
            raise ModelError(
                f"TensorRT-RTX cannot build for {target!r}, only for {', '.join(known)}; "
                "on any other GPU, run `pip install tensorrt` and build there"
            )
    return Recipe(backend, precision, libraries[0], gpu if is_for_here else None, target)


def _tensorrt_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name)]
