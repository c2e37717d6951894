"""Encodes a reference clip as speech tokens, a mel spectrogram and a speaker embedding."""

from __future__ import annotations

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speechrt.audio.features import ENCODER_RATE, kaldi_fbank, log_mel, whisper_log_mel
from speechrt.audio.resample import resample
from speechrt.errors import ModelError
from speechrt.models.cosyvoice.config import SPEAKER_ENCODER_FILE, SPEECH_TOKENIZER_FILE, Config
from speechrt.models.cosyvoice.voice import VoicePrompt
from speechrt.request import Conditioning, Voice
from speechrt.voices.cache import CACHE_BYTES, CachingEncoder

log = logging.getLogger(__name__)


class SpeakerEncoder:
    """Computes a clip's speaker embedding with the checkpoint's ONNX model."""

    def __init__(self, folder: Path) -> None:
        self._session = _open(folder / SPEAKER_ENCODER_FILE)

    def encode(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
        fbank = kaldi_fbank(resample(torch.from_numpy(samples), rate, ENCODER_RATE))
        return _run(self._session, (fbank - fbank.mean(0))[None].numpy()).astype(np.float32)


class VoiceEncoder(CachingEncoder):
    """Encodes a voice's clip as a `VoicePrompt`, whose tokens and mel are cut to the same duration."""

    def __init__(self, folder: Path, config: Config, budget_bytes: int = CACHE_BYTES) -> None:
        super().__init__(budget_bytes)
        self._folder = folder
        self._config = config

    def speech_tokens(self, samples_16k: torch.Tensor) -> NDArray[np.int64]:
        features = whisper_log_mel(samples_16k).T[None].contiguous().numpy()
        return _run(self._tokenizer, features, np.array([features.shape[2]], np.int32)).astype(np.int64)

    def tokens_of(self, samples: NDArray[np.float32], rate: int) -> NDArray[np.int64]:
        """Returns the speech tokens of up to 30 s of audio."""
        return self.speech_tokens(resample(torch.from_numpy(samples), rate, ENCODER_RATE))

    def _encode(self, voice: Voice, key: str) -> Conditioning:
        config = self._config
        samples = torch.from_numpy(voice.samples)
        samples_16k = resample(samples, voice.sample_rate, ENCODER_RATE)
        tokens = self.speech_tokens(samples_16k)
        speaker = self._speaker_encoder.encode(samples_16k.numpy(), ENCODER_RATE)
        if len(speaker) != config.flow.speaker_dim or not 0 <= tokens.min() <= tokens.max() < config.flow.vocab:
            raise ModelError("the speech tokenizer or speaker encoder is not this checkpoint's; restore the originals")
        mel = log_mel(resample(samples, voice.sample_rate, config.sample_rate), config.sample_rate, config.mel)
        count = min(len(mel) // config.flow.frames_per_token, len(tokens))
        mel = mel[: count * config.flow.frames_per_token]
        return VoicePrompt(tokens[:count], mel.numpy().copy(), speaker).as_conditioning(key)

    @cached_property
    def _tokenizer(self) -> Any:
        """The speech tokenizer. It is opened only for the first clip, because the published one takes a gigabyte."""
        return _open(self._folder / SPEECH_TOKENIZER_FILE)

    @cached_property
    def _speaker_encoder(self) -> SpeakerEncoder:
        return SpeakerEncoder(self._folder)


def _open(path: Path) -> Any:
    from speechrt.backends.onnx_runner import has_cuda_provider, open_session

    session = open_session(path, has_cuda_provider())
    if has_cuda_provider() and session.get_providers() == ["CPUExecutionProvider"]:
        log.warning("%s runs on the CPU, since onnxruntime-gpu could not start CUDA; run `make -B setup`", path.name)
    return session


def _run(session: Any, *inputs: NDArray[Any]) -> NDArray[Any]:
    """Returns the first output, flattened. The inputs go by position, since their names differ between exports."""
    feed = {declared.name: value for declared, value in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feed)[0].reshape(-1)
