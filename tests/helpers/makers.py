"""The inputs behind tests/data/makers.safetensors, which voxcpm 2.0.3 and VibeVoice e73d1e17 made on the tiny seeded
checkpoints with our noise for seed 0. It has each step's latents, and every `STRIDE`th sample."""

import sys
from collections import OrderedDict
from types import ModuleType
from unittest import mock

import numpy as np
import torch

STRIDE, TEXT, TRANSCRIPT, STYLE = 211, "Hello you.", "A hum.", "warm voice"
LONG_TEXT = "Good morning to you, and to all."


def clip():
    """The clip is not a whole number of patches long, so that it matters which end is filled."""
    time = np.arange(16_800) / 24_000
    return (0.3 * np.sin(900 * time + 3 * np.sin(40 * time)) * np.cos(5 * time)).astype(np.float32)


def preset_tensors(hidden=48, layers=(2, 3), head_dim=12):
    """Returns, for each part of a preset, its last hidden states, and each layer's keys and values."""
    random, lengths = torch.Generator().manual_seed(0), {"lm": 4, "tts_lm": 9, "neg_lm": 1, "neg_tts_lm": 1}

    def draw(*shape):
        return torch.randn(shape, generator=random).bfloat16()

    return {
        part: (draw(1, length, hidden), *(list(draw(layers["tts" in part], 1, 2, length, head_dim)) for _ in "kv"))
        for part, length in lengths.items()
    }


def write_preset(path, tensors=None):
    """Pickles a preset as transformers 4.51 does, which is how the published ones are stored."""

    class BaseModelOutputWithPast(OrderedDict):
        def __reduce__(self):
            return type(self), (*self.values(), None, None), dict(self), None, iter(self.items())

    class DynamicCache:
        def __init__(self, keys, values):
            self._seen_tokens, self.key_cache, self.value_cache = keys[0].shape[2], keys, values

    modules = {"transformers": ModuleType("transformers")}
    for kind, name in ((BaseModelOutputWithPast, "modeling_outputs"), (DynamicCache, "cache_utils")):
        kind.__module__, kind.__qualname__ = f"transformers.{name}", kind.__name__
        setattr(modules.setdefault(kind.__module__, ModuleType(kind.__module__)), kind.__name__, kind)
    parts = {
        part: BaseModelOutputWithPast(last_hidden_state=states, past_key_values=DynamicCache(*cache))
        for part, (states, *cache) in (tensors or preset_tensors()).items()
    }
    with mock.patch.dict(sys.modules, modules):
        torch.save(parts, path)
    return path
