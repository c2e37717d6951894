"""Draws an utterance's spectrogram."""

from __future__ import annotations

from pathlib import Path

import torch

from speechrt.speech import Speech

_WINDOW_SECONDS, _STEP_SECONDS = 0.025, 0.005
_HIGHEST_HZ = 8000
_MAX_COLUMNS = 1000
#: Every picture has the same range, so that two can be compared.
_RANGE_DB = (-95, -25)


def save_spectrogram(speech: Speech, path: Path) -> None:
    from matplotlib.image import imsave

    size = max(2, round(_WINDOW_SECONDS * speech.sample_rate))
    step = max(1, round(_STEP_SECONDS * speech.sample_rate), len(speech.samples) // _MAX_COLUMNS)
    samples, window = torch.from_numpy(speech.samples), torch.hann_window(size)
    spectrum = torch.stft(samples, size, step, window=window / window.sum(), pad_mode="constant", return_complex=True)
    decibels = 20 * spectrum[: round(_HIGHEST_HZ * _WINDOW_SECONDS)].abs().clamp(min=1e-9).log10()
    imsave(path, decibels.numpy(), *_RANGE_DB, cmap="magma", origin="lower")
