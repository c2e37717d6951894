"""The converted LLM's tensors, for an export that must not leave one behind."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.llm.trtllm_decoder import HEAD_BIAS_FILE
from speechrt.models.cosyvoice.config import LLM_FILE
from speechrt_convert.folder_files import write_tensors


class LlmTensors:
    def __init__(self, model: ModelFolder) -> None:
        self._path = model.path / LLM_FILE
        self._left = {name.removeprefix("decoder."): t for name, t in model.tensors(LLM_FILE, "").items()}

    def take(self, name: str) -> Tensor:
        if name not in self._left:
            raise ModelError(f"{self._path} lacks the tensor {name}; convert the model again")
        return self._left.pop(name)

    def finish(self, folder: Path) -> Tensor | None:
        """Neither library's Qwen2 has a head bias, and both would skip one. So it is saved apart, and returned."""
        bias = self._left.pop("head.bias", None)
        if self._left:
            raise ModelError(f"{self._path} has {min(self._left)}, which Qwen2 has no place for; convert it again")
        if bias is not None:
            write_tensors(folder / HEAD_BIAS_FILE, {"bias": bias})
        return bias
