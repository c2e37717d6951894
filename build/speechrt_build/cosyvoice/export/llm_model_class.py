"""The model class that `trtllm-build` loads from this file, in its own process. speechrt never imports it."""

from typing import Any

from tensorrt_llm.layers import Embedding  # type: ignore[import-not-found]
from tensorrt_llm.models import QWenForCausalLM  # type: ignore[import-not-found]


class SpeechQwen(QWenForCausalLM):  # type: ignore[misc]
    """A Qwen2 that reads speech ids and text ids, and whose head covers the speech ids alone."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.transformer.vocab_embedding = Embedding(config.input_vocab_size, config.hidden_size, dtype=config.dtype)
