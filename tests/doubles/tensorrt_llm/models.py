"""Test double of the Qwen2 class. It has only the two parameters whose shapes depend on the vocabulary."""

from types import SimpleNamespace

from safetensors import safe_open

from tensorrt_llm.layers import Embedding


class QWenForCausalLM:
    def __init__(self, config):
        self.config = config
        embedding = Embedding(config.vocab_size, config.hidden_size, dtype=config.dtype)
        self.transformer = SimpleNamespace(vocab_embedding=embedding)

    def load(self, weights_file):
        """Fails, as the real class does, if a tensor's shape is not its parameter's."""
        embedding, head = self.transformer.vocab_embedding, [self.config.vocab_size, self.config.hidden_size]
        with safe_open(weights_file, "pt") as weights:
            assert weights.get_slice("transformer.vocab_embedding.weight").get_shape() == embedding.shape
            assert weights.get_slice("lm_head.weight").get_shape() == head
        assert embedding.dtype == self.config.dtype
