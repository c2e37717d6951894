"""Synthesised audio, whole or one chunk of a stream."""

from __future__ import annotations

import os
import wave
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from speechrt.audio.decode import MAX_SAMPLES, MAX_SOURCE_SECONDS, decode_audio
from speechrt.audio.encode import to_int16
from speechrt.errors import InputError
from speechrt.formats.files import replacing


@dataclass(frozen=True, eq=False)
class Speech:
    samples: NDArray[np.float32]
    sample_rate: int
    #: With `trace=True`: the speech tokens as the flow got them, and the mel as [bins, frames].
    speech_tokens: NDArray[np.int64] | None = None
    mel: NDArray[np.float32] | None = None
    #: The model reached its token limit before it ended a segment, so words may be missing.
    truncated: bool = False

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Speech:
        """A recording whose voice is to be converted, in any format that a `Voice` may have."""
        speech = cls(*decode_audio(path, MAX_SOURCE_SECONDS))
        check_source_length(speech, str(path))
        return speech

    @classmethod
    def join(cls, chunks: Iterable[Speech]) -> Speech:
        """One or more chunks as a single piece."""
        parts = list(chunks)
        if not parts:
            raise InputError("there are no chunks to join; the stream was empty, cancelled or already read")
        tokens = [part.speech_tokens for part in parts if part.speech_tokens is not None]
        mels = [part.mel for part in parts if part.mel is not None]
        return cls(
            np.concatenate([part.samples for part in parts]),
            parts[0].sample_rate,
            np.concatenate(tokens) if tokens else None,
            np.concatenate(mels, axis=1) if mels else None,
            any(part.truncated for part in parts),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write 16-bit WAV. The file appears whole or not at all."""
        with replacing(path) as scratch, wave.open(str(scratch), "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(self.sample_rate)
            file.writeframes(to_int16(self.samples).tobytes())


def check_source_length(source: Speech, label: str) -> None:
    if source.seconds > (limit := min(MAX_SOURCE_SECONDS, MAX_SAMPLES / source.sample_rate)):
        raise InputError(f"{label} is longer than {limit:.0f} s; convert it in parts")
