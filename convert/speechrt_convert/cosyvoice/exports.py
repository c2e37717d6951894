"""This family's exports, by name. Each writes a converted model into a new folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from speechrt.formats.model_folder import ModelFolder
from speechrt_convert.cosyvoice.export.huggingface import write_hf_folder
from speechrt_convert.cosyvoice.export.trtllm import write_trtllm_checkpoint

WRITERS: dict[str, Callable[[ModelFolder, Path], None]] = {
    "huggingface": write_hf_folder,
    "tensorrt-llm": write_trtllm_checkpoint,
}
