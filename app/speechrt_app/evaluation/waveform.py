"""Finds the faults that show in the waveform alone: silence, an abrupt ending, and clicks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from speechrt.speech import Speech

_SHORTEST_SECONDS, _QUIETEST_PEAK = 0.1, 1e-3
_ENDING_SECONDS, _LOUD_ENDING_SHARE = 0.01, 0.25

_PREDICTOR_ORDER = 16
#: A click lies this close to its seam. The span is long enough to hold a WAV header that got into the samples.
_CLICK_SECONDS = 0.001
#: The context on each side holds a whole period of the lowest voice, so a pitch pulse is compared with its neighbours.
_CONTEXT_SECONDS = 0.025
_CLICK_RATIO, _QUIETEST_CLICK = 2.5, 0.003


def is_empty(speech: Speech) -> bool:
    return speech.seconds < _SHORTEST_SECONDS or bool(np.abs(speech.samples).max() < _QUIETEST_PEAK)


def ends_abruptly(speech: Speech) -> bool:
    """Returns whether the speech stops in the middle of a sound."""
    ending = speech.samples[-round(_ENDING_SECONDS * speech.sample_rate) :]
    return bool(ending.std() > _LOUD_ENDING_SHARE * speech.samples.std())


def clicks(speech: Speech, seams: Sequence[int]) -> list[int]:
    """Returns the seams at which the samples are far less predictable than anywhere around them."""
    near, far = (round(seconds * speech.sample_rate) for seconds in (_CLICK_SECONDS, _CONTEXT_SECONDS))
    reach = far + _PREDICTOR_ORDER
    padded = np.pad(speech.samples.astype(np.float64), reach, "edge")
    return [seam for seam in seams if _has_click(padded[seam : seam + reach + far], near)]


def _has_click(samples: NDArray[np.float64], near: int) -> bool:
    """Fits a linear predictor away from the seam, and returns whether it fails at the seam.

    The first `_PREDICTOR_ORDER` samples only feed the predictor, and the seam is in the middle of the rest.
    """
    rows = sliding_window_view(samples, _PREDICTOR_ORDER + 1)
    offsets = np.arange(len(rows)) - len(rows) // 2
    # A click also spoils the predictions that read it.
    is_near = (-near <= offsets) & (offsets <= near + _PREDICTOR_ORDER)
    weights = np.linalg.lstsq(rows[~is_near, :-1], rows[~is_near, -1], rcond=1e-4)[0]
    surprise = np.abs(rows[:, -1] - rows[:, :-1] @ weights)
    return bool(surprise[is_near].max() > max(_CLICK_RATIO * surprise[~is_near].max(), _QUIETEST_CLICK))
