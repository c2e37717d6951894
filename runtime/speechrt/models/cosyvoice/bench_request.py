"""The benchmark's request. Its voice is made up, so no audio library or encoder is needed."""

from __future__ import annotations

import numpy as np

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.cosyvoice.config import Config
from speechrt.request import BENCH_TEXT, Conditioning, Request


def bench_request(model: ModelFolder, seconds: float, prompt_seconds: float, seed: int) -> Request:
    config, random = Config.from_dict(model.config), np.random.default_rng(0)
    flow, count = config.flow, round(prompt_seconds * config.tokens_per_second)
    voice = Conditioning(
        f"bench {count}",
        random.integers(flow.vocab, size=count),
        random.normal(-5, 1, (count * flow.frames_per_token, flow.mel_bins)).astype(np.float32),
        random.normal(size=flow.speaker_dim).astype(np.float32),
    )
    tokens = round(seconds * config.tokens_per_second)
    return Request(BENCH_TEXT, voice, seed=seed, normalize=False, stream=True, exact_tokens=tokens)
