"""From a request's voice, be it a clip, a preset or a saved one, to what the networks take."""

from __future__ import annotations

import logging
from functools import cache, cached_property

import numpy as np

from speechrt.cosyvoice.config import SPEECH_TOKENIZER_FILE, FlowConfig
from speechrt.cosyvoice.voice_encoder import VoiceEncoder
from speechrt.errors import InputError
from speechrt.model_folder import ModelFolder
from speechrt.request import Conditioning, Request, Voice
from speechrt.voices.store import EncodedVoice, VoiceStore, unknown_voice

log = logging.getLogger(__name__)


def encoder_name(model: ModelFolder) -> str:
    """The same for a model and its fine-tunes, which share their speech tokens."""
    return f"{model.family} {model.files[SPEECH_TOKENIZER_FILE]}"


class VoiceLookup:
    def __init__(self, model: ModelFolder, encoder: VoiceEncoder, config: FlowConfig) -> None:
        self._model, self._encoder, self._config = model, encoder, config
        self._preset = cache(model.voice)
        self._default = next(iter(model.voice_names()), None)
        self._store = VoiceStore()

    def find(self, request: Request) -> tuple[Conditioning, str | None]:
        """With its transcript."""
        voice = self._default if request.voice is None else request.voice
        found = self._named(voice) if isinstance(voice, str) else voice
        if isinstance(found, Voice):
            return self._encoder.encode(found), found.transcript
        if isinstance(found, EncodedVoice):
            return found.conditioning, found.transcript
        # A voice that comes ready-made is the benchmark's, which measures zero-shot mode with one paragraph.
        return (found, request.text.partition("\n")[0]) if found else (self._no_voice, None)

    def _named(self, name: str) -> Voice | EncodedVoice:
        if name in self._model.voice_names():
            return self._preset(name)
        voice = self._store.load(name)
        if voice is None:
            raise unknown_voice(name, self._model.voice_names() + self._store.names())
        if isinstance(voice, EncodedVoice) and voice.encoder != encoder_name(self._model):
            raise InputError(f"the voice {name!r} was imported for another model, and has no clip; save it from a clip")
        return voice

    @cached_property
    def _no_voice(self) -> Conditioning:
        log.warning("no voice was given and the model has none, so it speaks unprompted; give a reference clip")
        flow = self._config
        mel, speaker = np.zeros((0, flow.mel_bins), np.float32), np.zeros(flow.speaker_dim, np.float32)
        return Conditioning("no voice", np.zeros(0, np.int64), mel, speaker)
