"""Writes a checkpoint folder in TensorRT-LLM's format, for one GPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from speechrt_convert.folder_files import write_json, write_tensors

WEIGHTS_FILE = "rank0.safetensors"


def write_checkpoint(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS_FILE, tensors)
    write_json(folder / "config.json", config)
