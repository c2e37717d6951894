"""The benchmark's request. Its voice is made up, so no audio library or encoder is needed."""

from __future__ import annotations

import numpy as np

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.voxcpm.config import Config
from speechrt.request import BENCH_TEXT, Conditioning, Request


def bench_request(model: ModelFolder, seconds: float, prompt_seconds: float, seed: int) -> Request:
    step_shape = Config.from_dict(model.config).step_shape
    count, prompt = (round(length * step_shape.per_second) for length in (seconds, prompt_seconds))
    patches = np.random.default_rng(0).standard_normal((prompt, step_shape.width), np.float32)
    voice = Conditioning.of("bench", {"reference": patches, "prompt": patches})
    return Request(BENCH_TEXT, voice, seed=seed, normalize=False, stream=True, exact_tokens=count, mode="continuation")
