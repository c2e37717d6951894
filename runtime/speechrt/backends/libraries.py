"""Imports optional libraries and reads their versions."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from types import ModuleType

from speechrt.errors import ModelError, first_line

TENSORRT_LLM = "tensorrt_llm"
_TENSORRT_VERSIONS = {"tensorrt": ">=10.14,<12", "tensorrt-rtx": ">=1.7,<2"}


def import_library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # A library that meets the wrong NumPy or driver can raise anything.
        raise ModelError(f"{module} does not import ({first_line(error)}); reinstall or remove it") from None


def tensorrt_requirement(package: str = "tensorrt") -> str:
    """Returns what to give pip for `tensorrt` or `tensorrt-rtx`. Their plain names stand for CUDA 13 builds."""
    import torch

    suffix = "-cu12" if (torch.version.cuda or "").startswith("12.") else ""
    return f"'{package}{suffix}{_TENSORRT_VERSIONS[package]}'"


def library_version(module: str) -> str | None:
    """Returns the library's version, or None if it is not installed."""
    if not importlib.util.find_spec(module):
        return None
    if module != TENSORRT_LLM:
        # A stray folder of that name imports too, and has no version.
        version = getattr(import_library(module), "__version__", None)
        return version and str(version)
    try:
        return importlib.metadata.version(module)  # Importing TensorRT-LLM takes many seconds and starts MPI.
    except importlib.metadata.PackageNotFoundError:  # The spec was only a folder of that name, such as a clone.
        return None
