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
    """The voice is made up, so the benchmark needs no audio library or encoder."""
    config, random = Config.from_dict(model.config), np.random.default_rng(0)
    count, heard = (round(length * config.step_shape.per_second) for length in (seconds, prompt_seconds))
    text, speech, read = config.text, config.speech, heard * WINDOW_TEXT // WINDOW_SPEECH
    caches = {"text": (text, read), "speech": (speech, read + heard), "unguided": (speech, 1)}
    shapes = {name: (2 * own.layers, own.kv_heads, length, own.head_dim) for name, (own, length) in caches.items()}
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    voice = Conditioning("bench", tensors | {"state": random.standard_normal(speech.hidden, np.float32)})
    return Request(BENCH_TEXT, voice, seed=seed, normalize=False, stream=True, exact_tokens=count)


FAMILY = latent_family(
    VibeVoiceModel,
    CAPABILITIES,
    VibeVoiceFrontend,
    _bench_request,
    network_revisions={"torch": 1, "onnx": 1, "tensorrt": 1},
)
