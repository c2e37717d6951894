"""Making and reading audio in tests."""

import io
import struct

import av
import numpy as np

from speechrt.audio.encode import FORMATS


def tone(hz, seconds, rate=24_000, level=0.3):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def float_wav(samples, rate=24_000):
    """A WAV file of 32-bit floats, which can hold any level. The samples are [frames] or [frames, channels]."""
    data, channels = samples.astype("<f4").tobytes(), samples[0].size
    layout = struct.pack("<IHHIIHH", 16, 3, channels, rate, 4 * channels * rate, 4 * channels, 32)
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def decoded(content, name, rate=24_000):
    """The samples and their rate. Only a format with no header is told what it is."""
    raw = (FORMATS[name].container, {"sample_rate": str(rate)}) if name in ("pcm", "mulaw", "alaw") else ()
    with av.open(io.BytesIO(content), "r", *raw) as container:
        to_float = av.AudioResampler("flt")
        frames = [frame for decoded in container.decode(audio=0) for frame in to_float.resample(decoded)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def pitch(samples, rate=24_000):
    """The median over the loud frames, by autocorrelation."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, rate // 25)[:: rate // 100]
    loud = frames[frames.std(1) > frames.std(1).max() / 2]
    correlation = np.fft.irfft(np.abs(np.fft.rfft(loud, 4096)) ** 2)
    return rate / np.median(rate // 400 + correlation[:, rate // 400 : rate // 70].argmax(1))
