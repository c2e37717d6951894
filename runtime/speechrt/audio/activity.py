"""Tells the speech in a recording from its silence, steady noise, breaths and clicks, in frames of 20 ms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

FRAME_SECONDS = 0.02
#: A frame's spectrum is taken over two frames and padded to this length, so its bins are the same at every rate.
_SPECTRUM_SECONDS = 0.064
#: Each band has its own noise floor, so that a hum does not hide a faint "s".
_BAND_EDGES_HZ = (80, 500, 1200, 2400, 4000, 8000)
_PITCH_RATE, _LOWEST_PITCH, _HIGHEST_PITCH, _HIGHEST_HARMONIC = 8000, 65, 400, 2000
_BLOCK_FRAMES = 150
#: Whatever lasts this many frames without a dip is the background.
_STEADY_FRAMES = 75
_ABOVE_NOISE_DB = 8
#: Noise seldom stays above this periodicity for three frames, whereas most vowels do.
_VOICED_PERIODICITY = 0.23
#: These levels are relative to the typical voiced frame. Nothing below the first is heard, and a sound above the
#: second may be a whisper. One above the third may be a held note, however steady it is.
_FAINT_DB, _WHISPER_DB, _HELD_DB = -40, -15, -3
#: Sounds with less than this many frames between them are one phrase.
_PHRASE_GAP_FRAMES = 25
_SHORTEST_WHISPER_FRAMES = 12
#: A consonant is within this many frames of a vowel.
_CONSONANT_FRAMES = 8


@dataclass(frozen=True)
class Activity:
    """What each frame of a recording holds."""

    frame_samples: int
    #: These frames may be part of a word, so no cut should remove or split them.
    is_sound: NDArray[np.bool_]
    #: These frames are surely speech, because they are voiced or next to a voiced frame.
    is_speech: NDArray[np.bool_]
    #: This is how far each frame is above the background, in dB.
    clearance_db: NDArray[np.float64]


def find_activity(samples: NDArray[np.float32], rate: int) -> Activity:
    size = round(rate * FRAME_SECONDS)
    bands, periodicity = _measure(samples, rate, size)
    bands = _windows(bands, 3).mean(-1)
    # The greatest of the minima follows a background that steps up or down, as when a fan starts.
    floors = _windows(_windows(bands, _STEADY_FRAMES, "reflect").min(-1), _STEADY_FRAMES).max(-1)
    level_db = _db(bands.sum(1))
    stands_out = _db(bands / floors).max(1) > _ABOVE_NOISE_DB
    is_voiced = _windows(stands_out & (periodicity > _VOICED_PERIODICITY), 3).all(-1)

    # With no voice to go by, the loudest quarter of a second sets the scale.
    loudest_db = _windows(level_db, _SHORTEST_WHISPER_FRAMES + 1).min(-1).max()
    scale_db = np.median(level_db[is_voiced]) if is_voiced.any() else loudest_db
    level_db -= scale_db
    is_held = level_db > _HELD_DB
    is_loud = is_held | (_db((bands - floors).sum(1).clip(1e-16)) - scale_db > _WHISPER_DB)
    is_sound = (stands_out & (level_db > _FAINT_DB)) | is_held
    for start, end in runs(is_sound, _PHRASE_GAP_FRAMES):
        may_be_whisper = (is_sound[start:end] & is_loud[start:end]).sum() >= _SHORTEST_WHISPER_FRAMES
        if not may_be_whisper and not is_voiced[start:end].any():
            is_sound[start:end] = False
    is_speech = is_sound & _windows(is_voiced, 2 * _CONSONANT_FRAMES + 1).any(-1)
    return Activity(size, is_sound, is_speech, _db(bands.sum(1) / floors.sum(1)))


def runs(flags: NDArray[np.bool_], shortest_gap: int) -> list[tuple[int, int]]:
    """Returns the start and end of each run of true flags. A gap shorter than `shortest_gap` does not end a run."""
    indices = np.flatnonzero(flags)
    groups = np.split(indices, np.flatnonzero(np.diff(indices) > shortest_gap) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def _measure(samples: NDArray[np.float32], rate: int, size: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the power in each band [frames, bands], and how periodic each frame is at a voice's pitch [frames]."""
    length = round(rate * _SPECTRUM_SECONDS)
    edges = [round(hz * _SPECTRUM_SECONDS) for hz in _BAND_EDGES_HZ if hz <= max(rate / 2, 4000)]
    highest = round(_HIGHEST_HARMONIC * _SPECTRUM_SECONDS)
    lags = slice(_PITCH_RATE // _HIGHEST_PITCH, _PITCH_RATE // _LOWEST_PITCH)
    window = np.hanning(2 * size).astype(np.float32)
    frames = sliding_window_view(samples, 2 * size)[size // 2 :: size]
    bands, periodicity = [], []
    for block in np.array_split(frames, -(-len(frames) // _BLOCK_FRAMES)):
        spectrum = np.abs(np.fft.rfft((block - block.mean(1, keepdims=True)) * window, length)[:, : edges[-1]])
        spectrum = spectrum.astype(np.float64) / size + 1e-8
        bands.append(np.add.reduceat(spectrum**2, edges[:-1], axis=1))
        # Magnitudes in place of powers keep one resonance, or a rumble, from looking like a pitch.
        voice_band = spectrum[:, :highest]
        # A hum is periodic too, so whatever is there throughout the block is taken out.
        voice_band = (voice_band - np.percentile(voice_band, 10, axis=0)).clip(1e-8)
        voice_band[:, : edges[0]] = 0
        correlation = np.fft.irfft(voice_band, round(_PITCH_RATE * _SPECTRUM_SECONDS))
        periodicity.append(correlation[:, lags].max(1) / correlation[:, 0])
    # The frames at both ends have no whole window, so they take the values of their neighbours.
    ends = (1, -(-len(samples) // size) - len(frames) - 1)
    return np.pad(np.concatenate(bands), (ends, (0, 0)), "edge"), np.pad(np.concatenate(periodicity), ends, "edge")


def _windows(values: NDArray[Any], width: int, mode: Literal["edge", "reflect"] = "edge") -> NDArray[Any]:
    """Returns a view with the `width` frames around each frame on a new last axis. The width is odd."""
    padding = [(width // 2, width // 2)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, mode), width, axis=0)


def _db(power: NDArray[np.float64]) -> NDArray[np.float64]:
    return 10 * np.log10(power)
