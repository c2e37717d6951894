"""How much speech sounds like the voice that was asked for, by the model's own speaker encoder."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.spec import model_family
from speechrt.request import MAX_CLIP_SECONDS, MIN_CLIP_SECONDS
from speechrt.speech import Speech
from speechrt.voices.lookup import preset_voice
from speechrt_app.lists import Item


class SpeakerSimilarity:
    def __init__(self, model: ModelFolder, voice: str | None) -> None:
        """`voice` is for items that name none."""
        self._model = model
        self._voice = voice or next(iter(model.voice_names()), None)
        load_encoder = model_family(model.family).speaker_encoder
        self._encode = load_encoder(model) if load_encoder else None

    def of(self, speech: Speech, item: Item) -> float | None:
        """A cosine. None if there is too little speech, no clip here to compare it with, or no encoder."""
        name = item.voice or self._voice
        wanted = item.clip() or (
            preset_voice(self._model, name) if name and name in self._model.voice_names() else None
        )
        if not self._encode or wanted is None or speech.seconds < MIN_CLIP_SECONDS:
            return None
        ours, theirs = (self._direction(sound.samples, sound.sample_rate) for sound in (speech, wanted))
        return float(ours @ theirs)

    def _direction(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
        assert self._encode is not None
        vector = self._encode(samples[: int(MAX_CLIP_SECONDS * rate)], rate)
        return vector / max(float(np.linalg.norm(vector)), 1e-12)
