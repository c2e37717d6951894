"""What the LLM's exports share: its tensors, and its sizes under Qwen's names."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.llm.speculation.draft import DraftConfig
from speechrt.llm.trtllm_decoder import HEAD_BIAS_FILE
from speechrt.models.cosyvoice.config import LLM_FILE, LlmConfig
from speechrt_convert.folder_files import write_tensors


class LlmTensors:
    """The converted LLM's tensors. An export takes each one once, and `finish` fails if it left one behind."""

    def __init__(self, model: ModelFolder) -> None:
        self._path = model.path / LLM_FILE
        self._remaining = {name.removeprefix("decoder."): t for name, t in model.tensors(LLM_FILE, "").items()}

    def take(self, name: str) -> Tensor:
        if name not in self._remaining:
            raise ModelError(f"{self._path} lacks the tensor {name}; convert the model again")
        return self._remaining.pop(name)

    def finish(self, folder: Path) -> Tensor | None:
        """Checks that no tensor is left, and returns the head's bias if there is one.

        Neither library's Qwen2 has a head bias, and both would skip one. So the bias is saved in a separate file.
        """
        bias = self._remaining.pop("head.bias", None)
        if self._remaining:
            raise ModelError(f"{self._path} has {min(self._remaining)}, which Qwen2 has no place for; convert it again")
        if bias is not None:
            write_tensors(folder / HEAD_BIAS_FILE, {"bias": bias})
        return bias


def qwen_sizes(config: LlmConfig | DraftConfig, layers: int) -> dict[str, int]:
    return {
        "hidden_size": config.hidden,
        "intermediate_size": config.intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
    }
