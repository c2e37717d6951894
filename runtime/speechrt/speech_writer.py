"""Writes chunks of speech to an audio file as they arrive."""

from __future__ import annotations

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from speechrt.audio.encode import AudioEncoder
from speechrt.speech import Speech


def encode_whole(speech: Speech, name: str, rate: int | None) -> bytes:
    file = io.BytesIO()
    AudioEncoder(name, speech.sample_rate, rate, file).encode(speech.samples, last=True)
    return file.getvalue()


class Written(NamedTuple):
    seconds: float
    truncated: bool


class _Target(io.FileIO):
    """Keeps a failure for later. PyAV prints a traceback for each one after the first, and FFmpeg goes on writing."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)


def write_chunks(chunks: Iterable[Speech], path: Path, name: str = "wav", rate: int | None = None) -> Written:
    """Holds one chunk at a time."""
    encoder, written = None, Written(0.0, False)
    with _Target(path, "w") as file:
        try:
            for chunk in chunks:
                encoder = encoder or AudioEncoder(name, chunk.sample_rate, rate, file)
                encoder.encode(chunk.samples)
                written = Written(written.seconds + chunk.seconds, written.truncated or chunk.truncated)
                if file.error:
                    break
        finally:
            if encoder:
                encoder.finish()
    if file.error:
        raise file.error
    return written
