"""Which optional libraries are installed."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
from types import ModuleType

from speechrt.errors import ModelError, first_line

TENSORRT_LLM = "tensorrt_llm"


def import_library(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise ModelError(f"{module} does not import ({first_line(error)}); reinstall or remove it") from None


def library_version(module: str) -> str | None:
    """None if it is not installed."""
    if not importlib.util.find_spec(module):
        return None
    if module != TENSORRT_LLM:
        return str(import_library(module).__version__)
    try:
        return importlib.metadata.version(module)  # importing it takes many seconds, and starts MPI
    except importlib.metadata.PackageNotFoundError:  # a folder of that name, such as a clone
        return None
