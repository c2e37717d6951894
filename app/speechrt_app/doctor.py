"""Reports what this machine has installed, which path it would run, and what would make it faster."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from speechrt.backends.devices import why_no_gpu
from speechrt.backends.libraries import TENSORRT_LLM, library_version, tensorrt_requirement
from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt_app.home import models_at_home
from speechrt_build.choice import stored_choice
from speechrt_build.recipe import RTX, Recipe, choose_recipes, why_no_tensorrt_llm

_LIBRARIES = {
    "PyTorch": "torch",
    "TensorRT-LLM": TENSORRT_LLM,
    "TensorRT": "tensorrt",
    "TensorRT-RTX": RTX,
    "ONNX Runtime": "onnxruntime",
}


def diagnose(model: ModelFolder | None = None) -> str:
    """Returns the report. It has the stored timing of `model`, or by default of every model at home."""
    installed = {"Python": platform.python_version(), "GPU": _gpu()}
    installed |= {name: _version(module) for name, module in _LIBRARIES.items()}
    installed["Triton"] = shutil.which("tritonserver") or f"nvidia-pytriton: {_version('pytriton')}"
    first, *others = recipes = choose_recipes()
    lines = [f"{name:<13} {state}" for name, state in installed.items()]
    lines += ["", f"auto takes {first.name}: {_describe(first)}."]
    if rival := next((recipe for recipe in others if recipe.backend != first.backend), None):
        others.remove(rival)
        lines.append(f"It also builds {rival.name}, times both on this GPU, and gives each stage the faster one.")
    if others:
        lines.append(f"If a build or its verification fails: {', then '.join(recipe.name for recipe in others)}.")
    advice = [f"  {step}" for step in _advice(first)]
    lines += ["", "To go faster:", *advice] if advice else ["That is the fastest path."]
    if first.gpu is not None:
        lines += ["", _mps_state(), _voice_encoder_state()]
    if rival:
        lines += ["", _timings([model] if model else models_at_home(), recipes)]
    return "\n".join(lines)


def _timings(models: list[ModelFolder], recipes: list[Recipe]) -> str:
    tables = [f"{model.path}\n{choice.text()}" for model in models if (choice := stored_choice(model, recipes))]
    return "\n\n".join(tables) or "No model has been timed on this GPU yet. `speechrt build` does that."


def _mps_state() -> str:
    # The MPS daemon keeps its control socket in this folder, where CUDA programs look for it.
    if (Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")) / "control").exists():
        return "MPS has been started, so the ensemble's processes overlap on the GPU."
    return (
        "MPS is not running, so the ensemble's processes take turns on the GPU. To overlap them, run "
        "`nvidia-cuda-mps-control -d` before `speechrt serve`, as the same user; or serve with --one-process."
    )


def _voice_encoder_state() -> str:
    try:
        from speechrt.backends.onnx_runner import has_cuda_provider
    except ImportError:
        return "New voices cannot be encoded, since ONNX Runtime does not import. `make -B setup` installs it."
    if has_cuda_provider():
        return "New voices are encoded by onnxruntime-gpu."
    return "New voices are encoded on the CPU. `make -B setup` installs onnxruntime-gpu, or says why it cannot."


def _gpu() -> str:
    if not torch.cuda.is_available():
        return "none that PyTorch can use"
    gpu = torch.cuda.get_device_properties(0)
    return f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def _version(module: str) -> str:
    try:
        version = library_version(module)
    except ModelError as error:
        return str(error)
    if version and module == TENSORRT_LLM:
        # The import is tried in a child process, since a broken MPI ends the process that imports it.
        command = [sys.executable, "-c", f"import {module}"]
        result = subprocess.run(command, env=dict(os.environ), capture_output=True, errors="replace")
        if result.returncode:
            return f"{version}, but it does not import ({''.join(result.stderr.strip().splitlines()[-1:])})"
    return version or "not installed"


def _describe(recipe: Recipe) -> str:
    if recipe.library == TENSORRT_LLM:
        return "the LLM and the estimator on TensorRT-LLM, and the vocoder on TensorRT"
    if recipe.backend == "tensorrt":
        library = "TensorRT-RTX" if recipe.library == RTX else "TensorRT"
        return f"the estimator and the vocoder on {library}, and the LLM on PyTorch"
    return f"everything on PyTorch, on {recipe.gpu or 'the CPU'}"


def _advice(recipe: Recipe) -> list[str]:
    if recipe.gpu is None:
        if not shutil.which("nvidia-smi"):
            return ["Use a machine with an NVIDIA GPU and its driver, and run `make setup` there."]
        return [why_no_gpu() or "No GPU is visible.", "`make -B setup` installs the CUDA that fits the driver."]
    steps = []
    if recipe.backend != "tensorrt":
        steps.append(f"For the estimator and the vocoder, run `pip install {tensorrt_requirement()}`.")
    if recipe.library != TENSORRT_LLM and torch.cuda.get_device_capability(0) >= (8, 0):
        steps.append(
            f"{why_no_tensorrt_llm() or 'TensorRT does not work'}. With Python 3.12 or 3.10, Open MPI and a driver "
            "from 580 on, `make -B setup` installs TensorRT-LLM 1.2.1. The image in docker/ has it too."
        )
    return steps
