"""Chooses which engines to build, by resolving the user's flags against this machine."""

from __future__ import annotations

import importlib.util
import logging
import re
from dataclasses import dataclass

import torch

from speechrt.backends.devices import device_for, gpu_name
from speechrt.backends.libraries import TENSORRT_LLM, import_library, library_version, tensorrt_requirement
from speechrt.backends.tensorrt_runner import LIBRARIES
from speechrt.errors import ModelError
from speechrt.layers.linear import has_x86_kernels

log = logging.getLogger(__name__)

#: Each backend's precisions. On `tensorrt`, `int8` and `fp8` mean `mixed` with the LLM's weights in that type. On
#: `torch`, `int8` is for a CPU.
PRECISIONS = {"torch": ("mixed", "fp32", "int8"), "onnx": ("fp32",), "tensorrt": ("mixed", "fp32", "int8", "fp8")}
QUANTISED = ("int8", "fp8")
RTX = "tensorrt_rtx"


class NotOffered(ModelError):
    """The machine has the recipe, but the model's family does not."""


@dataclass(frozen=True)
class Recipe:
    """One way to build a model's engines. Its `name` is their folder inside the converted model."""

    backend: str
    precision: str
    #: The module that compiles the networks.
    library: str
    #: The GPU that will run and verify the engines. It is None on the CPU, and for a plan for another machine.
    gpu: str | None = None
    #: The GPU architecture that a TensorRT plan is for, such as "sm89".
    target: str | None = None

    @property
    def name(self) -> str:
        prefix = "trtllm" if self.library == TENSORRT_LLM else self.backend
        return "-".join(filter(None, (prefix, self.precision, self.target)))

    @property
    def can_run_here(self) -> bool:
        return self.backend != "tensorrt" or self.gpu is not None

    @property
    def is_cpu_int8(self) -> bool:
        return (self.backend, self.precision) == ("torch", "int8")

    @property
    def runtime(self) -> str:
        """The module that runs the compiled networks."""
        return "tensorrt" if self.library == TENSORRT_LLM else self.library

    @property
    def libraries(self) -> list[str]:
        return list(dict.fromkeys(("torch", self.library, self.runtime)))

    @property
    def rtx_target(self) -> str | None:
        """The target to pass to the builder, or None, since only TensorRT-RTX is told which GPU to build for."""
        return self.target if self.library == RTX else None

    @property
    def llm_weights(self) -> str:
        """The type of the LLM's weights in a TensorRT-LLM engine."""
        return self.precision if self.precision in QUANTISED else "bf16"


def choose_recipes(backend: str = "auto", precision: str = "auto", target: str | None = None) -> list[Recipe]:
    """Returns at least one recipe, the preferred first. It raises if a named backend or precision is unavailable."""
    if backend != "auto" and backend not in PRECISIONS:
        raise ModelError(f"there is no backend {backend!r}; use auto, {', '.join(PRECISIONS)}")
    if target is not None and backend not in ("auto", "tensorrt"):
        raise ModelError(f"--target is for TensorRT plans, not for the {backend} backend; leave one of them out")
    is_quantised_on_gpu = precision == "fp8" or (precision == "int8" and torch.cuda.is_available())
    if backend == "auto" and (target is not None or is_quantised_on_gpu):
        backend = "tensorrt"
    named = "torch" if backend == "auto" else backend
    if precision not in ("auto", *PRECISIONS[named]):
        offered = "; ".join(f"{name} has {', '.join(choices)}" for name, choices in PRECISIONS.items())
        raise ModelError(f"the {named} backend has no precision {precision!r} ({offered}); pick one of those")
    if backend == "tensorrt":
        return _tensorrt_recipes(precision, target)
    if backend == "onnx":
        return [Recipe("onnx", "fp32", "onnxruntime", gpu_name(device_for("onnx")))]

    if precision == "int8":
        if not has_x86_kernels():
            raise ModelError("int8 on a CPU needs an x86 processor with AVX2; use --precision fp32")
        return [Recipe("torch", "int8", "torch")]

    recipes = []
    if backend == "auto" and torch.cuda.is_available() and _tensorrt_libraries():
        try:
            recipes = _tensorrt_recipes(precision, None)
        except Exception as error:
            log.warning("not using tensorrt: %s", error)
    gpu = gpu_name(device_for("torch"))
    # A CPU only imitates FP16, which is slower than FP32.
    precisions = [precision] if precision != "auto" else ["mixed", "fp32"] if gpu else ["fp32"]
    return recipes + [Recipe("torch", name, "torch", gpu) for name in precisions]


def why_no_tensorrt_llm(precision: str = "mixed") -> str | None:
    """Returns why TensorRT-LLM's engine backend cannot run on this machine's GPU, or None if it can."""
    version = library_version(TENSORRT_LLM)
    if version is None:
        return "TensorRT-LLM is not installed"
    if not version.startswith("1.2."):
        return f"TensorRT-LLM {version} is installed, and the engines need 1.2.1, the last release that builds any"
    if not torch.cuda.is_available():
        return "no CUDA GPU is visible"
    capability = torch.cuda.get_device_capability(0)
    if capability < (8, 0):
        return "BF16 needs a GPU of sm80 or later"
    if precision == "fp8" and capability < (8, 9):
        return "FP8 needs a GPU of sm89 or later"
    if precision == "int8" and (10, 0) <= capability < (12, 0):
        return "TensorRT-LLM has no INT8 weights on sm100 to sm119"
    return None


def _tensorrt_recipes(precision: str, target: str | None) -> list[Recipe]:
    precision = "mixed" if precision == "auto" else precision
    gpu = gpu_name(device_for("tensorrt"))
    local_target = "sm{}{}".format(*torch.cuda.get_device_capability(0)) if gpu else None
    is_for_here = target in (None, local_target)
    obstacle = why_no_tensorrt_llm(precision) if is_for_here else "TensorRT-LLM builds only for the GPU that it is on"
    with_llm = [] if obstacle else [Recipe("tensorrt", precision, TENSORRT_LLM, gpu, local_target)]
    if precision in QUANTISED:
        if obstacle:
            raise ModelError(f"{precision} weights need TensorRT-LLM on a GPU, but {obstacle}; use --precision mixed")
        return with_llm
    if target is None and gpu is None:
        raise ModelError(
            "the tensorrt backend needs a CUDA GPU, and none is visible; use --backend torch, "
            "or build a plan for another machine with `speechrt build --target sm89`"
        )
    library = _plain_library(target or local_target, is_for_here)
    return [*with_llm, Recipe("tensorrt", precision, library, gpu if is_for_here else None, target or local_target)]


def _plain_library(target: str | None, is_for_here: bool) -> str:
    """Returns the module that builds plans without TensorRT-LLM. Only TensorRT-RTX can build for another GPU."""
    libraries = [name for name in _tensorrt_libraries() if is_for_here or name == RTX]
    if not libraries:
        requirement = tensorrt_requirement("tensorrt" if is_for_here else "tensorrt-rtx")
        raise ModelError(f"this build needs a TensorRT that is not installed; run `pip install {requirement}`")
    library_version(libraries[0])  # This raises if the library does not import.
    if libraries[0] == RTX:
        capabilities = dir(import_library(RTX).ComputeCapability)
        known = [name.lower() for name in capabilities if re.fullmatch(r"SM\d+", name)]
        if target not in known:
            raise ModelError(
                f"TensorRT-RTX cannot build for {target!r}, only for {', '.join(known)}; "
                f"on any other GPU, run `pip install {tensorrt_requirement()}` and build there"
            )
    return libraries[0]


def _tensorrt_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name)]
