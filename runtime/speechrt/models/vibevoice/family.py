"""VibeVoice-Realtime as the runtime sees it."""

from __future__ import annotations

import numpy as np

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.latent.family import latent_family
from speechrt.models.vibevoice.config import WINDOW_SPEECH, WINDOW_TEXT, Config
from speechrt.models.vibevoice.frontend_stage import CAPABILITIES, VibeVoiceFrontend
from speechrt.models.vibevoice.model import VibeVoiceModel
from speechrt.request import BENCH_TEXT, Conditioning, Request


def _bench_request(model: ModelFolder, seconds: float, prompt_seconds: float, seed: int) -> Request:
    """Returns a request with a made-up voice, so that the benchmark needs no audio library or encoder."""
    config = Config.from_dict(model.config)
    count, prompt_steps = (round(length * config.step_shape.per_second) for length in (seconds, prompt_seconds))
    prompt_tokens = prompt_steps * WINDOW_TEXT // WINDOW_SPEECH
    text, speech = config.text, config.speech
    caches = {"text": (text, prompt_tokens), "speech": (speech, prompt_tokens + prompt_steps), "unguided": (speech, 1)}
    shapes = {name: (2 * llm.layers, llm.kv_heads, length, llm.head_dim) for name, (llm, length) in caches.items()}
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    voice = Conditioning("bench", tensors | {"state": random.standard_normal(speech.hidden, np.float32)})
    return Request(BENCH_TEXT, voice, seed=seed, normalize=False, stream=True, exact_tokens=count)


_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 1}
FAMILY = latent_family(VibeVoiceModel, CAPABILITIES, VibeVoiceFrontend, _bench_request, network_revisions=_REVISIONS)
