"""The phase of a voice's fundamental, which the vocoder learns to follow."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from training.data.corpus import RATE

_WINDOW = 1024
_PHASE_WINDOW = 720
_HIGHEST_HARMONIC_HZ = 1200
_PERIODIC_ABOVE, _AUDIBLE_ABOVE = 0.6, 0.01


def track(samples: Tensor, hop: int, low_hz: float, high_hz: float) -> tuple[Tensor, Tensor]:
    """Returns the cycles completed at each of the frames + 1 edges, and whether each frame is voiced.

    The count runs on through unvoiced stretches, at a pitch between their neighbours'.
    """
    hz, voiced = _autocorrelation_pitch(samples, hop, low_hz, high_hz)
    edges = np.flatnonzero(voiced) * hop
    rough = torch.from_numpy(np.interp(np.arange(len(samples) + 1), edges, hz[voiced]).cumsum() / RATE)

    # The error of the rough count is the angle of the signal, once the signal is shifted down by that count.
    shifted = pad(samples * torch.exp(-2j * math.pi * rough[:-1]), (_PHASE_WINDOW // 2, _PHASE_WINDOW // 2))
    angles = (shifted.unfold(0, _PHASE_WINDOW, hop) * torch.hann_window(_PHASE_WINDOW)).sum(1).angle()
    return rough[::hop] + torch.from_numpy(np.unwrap(angles)) / (2 * math.pi), voiced[:-1] & voiced[1:]


def _autocorrelation_pitch(samples: Tensor, hop: int, low_hz: float, high_hz: float) -> tuple[Tensor, Tensor]:
    window = torch.hann_window(_WINDOW)
    frames = pad(samples, (_WINDOW // 2, _WINDOW // 2)).unfold(0, _WINDOW, hop) * window
    passed = torch.fft.rfftfreq(2 * _WINDOW, 1 / RATE) < _HIGHEST_HARMONIC_HZ
    of_signal, of_window = (
        torch.fft.irfft(torch.fft.rfft(x, 2 * _WINDOW).abs() ** 2 * passed) for x in (frames, window)
    )
    lags = torch.arange(int(RATE / high_hz), int(RATE / low_hz))
    correlation = of_signal[:, lags] / of_signal[:, :1] * of_window[0] / of_window[lags]
    # Twice the period fits as well as the period does, so shorter lags get a small advantage.
    best = (correlation - 0.08 * (lags / lags[0]).log2()).argmax(1)
    is_periodic = correlation.gather(1, best[:, None])[:, 0] > _PERIODIC_ABOVE
    hz = pad((RATE / lags[best])[None], (1, 1), mode="replicate")[0].unfold(0, 3, 1).median(1).values
    return hz, is_periodic & ((of_signal[:, 0] / of_window[0]).sqrt() > _AUDIBLE_ABOVE)
