"""VoxCPM2's front end, which encodes clips as patches and lays out the prompt of each mode."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import torch

from speechrt.backends.devices import device_for
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.voxcpm import config as ids
from speechrt.models.voxcpm.model import VoxCpmModel
from speechrt.models.voxcpm.vae import VaeEncoder
from speechrt.pipeline.capabilities import Capabilities, Mode
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.pipeline.segmenter import PromptFormatter, Turn, too_long
from speechrt.request import Conditioning, Request, Voice
from speechrt.voices.cache import CachingEncoder

CAPABILITIES = Capabilities(
    "VoxCPM2",
    {
        "reference_continuation": Mode(("voice", "transcript")),
        "continuation": Mode(("voice", "transcript")),
        "reference": Mode(("voice",), takes_instruction=True),
        "text": Mode(takes_instruction=True),
    },
    has_brace_hints=True,
)
_MIN_PATCHES, _PATCHES_PER_TOKEN, _EXTRA_PATCHES = 4, 6, 10
_CHINESE_WORD = re.compile("▁*([\u4e00-\u9fff]{2,})")


class _ClipEncoder(CachingEncoder):
    def __init__(self, latent_model: VoxCpmModel) -> None:
        super().__init__()
        self._latent_model = latent_model

    @cached_property
    def _network(self) -> VaeEncoder:
        return VaeEncoder(self._latent_model.weights / "vae_encoder", self._latent_model.config)

    @torch.inference_mode()
    def _encode(self, voice: Voice, key: str) -> Conditioning:
        """Encodes the clip twice, padded to whole patches: at its end as a reference, and at its start as a prompt."""
        import soxr

        samples = soxr.resample(voice.samples, voice.sample_rate, self._latent_model.config.clip_rate)
        padding = -len(samples) % self._network.patch_samples
        clips = {"reference": np.pad(samples, (0, padding)), "prompt": np.pad(samples, (padding, 0))}
        device = self._latent_model.device
        patches = {name: self._network(torch.from_numpy(clip).to(device)) for name, clip in clips.items()}
        return Conditioning(key, {name: tensor.cpu().numpy() for name, tensor in patches.items()})


class _VoxCpmFormatter(PromptFormatter):
    def __init__(
        self, stage: VoxCpmFrontend, request: Request, mode: str, patches: int, transcript: str | None
    ) -> None:
        reference = [ids.REFERENCE_START, *[ids.REFERENCE] * patches, ids.REFERENCE_END]
        # Without a reference, every segment would get a different voice, so later ones refer to the first.
        self._before = [ids.SELF_REFERENCE] if mode == "text" else reference if "reference" in mode else []
        self._after = [ids.AUDIO_START] + ([ids.PROMPT] * patches if "continuation" in mode else [])
        self._style = "({})".format(re.sub("[()（）]", "", request.instruct)) if request.instruct else ""
        self._stage, self._transcript, self._exact = stage, transcript or "", request.exact_tokens

    def whole(self, text: str) -> list[Turn]:
        config = self._stage.config
        text = " ".join((self._style + text.strip()).split())
        prefill = self._before + self._stage.encode(self._transcript + text) + self._after
        free_positions = config.context - len(prefill) - ids.SELF_PATCHES - 1
        count = len(self._stage.encode(text))
        if (self._exact or count) > free_positions:
            raise too_long(max(0, free_positions) / config.step_shape.per_second)
        limit = min(_PATCHES_PER_TOKEN * count + _EXTRA_PATCHES, free_positions)
        return [Turn(prefill, self._exact or _MIN_PATCHES, self._exact or limit)]


class VoxCpmFrontend(FrontendStage):
    """The front end of VoxCPM2. It loads the VAE's encoder, and none of the other networks."""

    def __init__(self, model: ModelFolder) -> None:
        latent_model = VoxCpmModel(model, device_for("torch"))
        encoder = _ClipEncoder(latent_model)
        super().__init__(model, CAPABILITIES, encoder, model.family, latent_model.step_shape.per_second)
        self.config = latent_model.config
        self._letters: Callable[[int], list[int]] = cache(self._by_letter)

    def formatter(self, request: Request, mode: str, voice: Conditioning, transcript: str | None) -> PromptFormatter:
        return _VoxCpmFormatter(self, request, mode, len(voice.tensors.get("reference", ())), transcript)

    def encode(self, text: str) -> list[int]:
        return [letter for token in self._tokenizer.encode(text) for letter in self._letters(token)]

    def _by_letter(self, token: int) -> list[int]:
        """Splits a token of several Chinese characters into one for each, which is how the model reads Chinese."""
        word = _CHINESE_WORD.fullmatch(self._tokenizer.piece(token))
        letters = [self._tokenizer.id_of(letter) for letter in word[1]] if word else [None]
        return [token] if None in letters else [letter for letter in letters if letter is not None]
