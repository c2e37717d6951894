"""VoxCPM2 as the runtime sees it."""

from __future__ import annotations

import numpy as np

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.latent.family import latent_family
from speechrt.models.voxcpm.config import Config
from speechrt.models.voxcpm.frontend_stage import CAPABILITIES, VoxCpmFrontend
from speechrt.models.voxcpm.model import VoxCpmModel
from speechrt.request import BENCH_TEXT, Conditioning, Request


def _bench_request(model: ModelFolder, seconds: float, prompt_seconds: float, seed: int) -> Request:
    """Returns a request with a made-up voice, so that the benchmark needs no audio library or encoder."""
    step_shape = Config.from_dict(model.config).step_shape
    count, prompt = (round(length * step_shape.per_second) for length in (seconds, prompt_seconds))
    patches = np.random.default_rng(0).standard_normal((prompt, step_shape.width), np.float32)
    voice = Conditioning("bench", {"reference": patches, "prompt": patches})
    return Request(BENCH_TEXT, voice, seed=seed, normalize=False, stream=True, exact_tokens=count, mode="continuation")


_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 1}
FAMILY = latent_family(VoxCpmModel, CAPABILITIES, VoxCpmFrontend, _bench_request, network_revisions=_REVISIONS)
