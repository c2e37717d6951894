"""Measures loudness, to keep independently synthesised segments at one level and to find pauses."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_FRAME_SECONDS = 0.02
_QUIETEST_SPEECH = 0.005
#: A level counts from this many frames of speech on. Until then a segment is taken to be as loud as the others.
_TRUSTED_FRAMES = 25
_MAX_GAIN = 2.0
_MAX_PEAK = 0.99


def frame_powers(samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    """Returns the power of each 20 ms frame, without any constant offset."""
    size = round(rate * _FRAME_SECONDS)
    return samples[: len(samples) // size * size].reshape(-1, size).var(1)


class Leveler:
    """Brings each segment of a request to the level of all before it, by up to 6 dB. The first is left as it is."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        # Each level is a pair: the summed power of some frames of speech, and their number. The reference is the output
        # up to the last segment's end.
        self._reference, self._segment_input, self._total_output = np.zeros(2), np.zeros(2), np.zeros(2)
        self._gain: float | None = None

    def apply(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Levels the next chunk of a segment. The gain glides from that of the chunk before."""
        self._segment_input += self._speech_in(samples)
        if self._reference[1] >= _TRUSTED_FRAMES and len(samples):
            target = self._reference[0] / self._reference[1]
            power = (self._segment_input[0] + _TRUSTED_FRAMES * target) / (self._segment_input[1] + _TRUSTED_FRAMES)
            gain = float(np.clip(np.sqrt(target / power), 1 / _MAX_GAIN, _MAX_GAIN))
            gains = np.linspace(self._gain or gain, gain, len(samples), dtype=np.float32)
            samples = samples * gains.clip(max=max(1, _MAX_PEAK / (float(np.abs(samples).max()) or 1)))
            self._gain = gain
        self._total_output += self._speech_in(samples)
        return samples

    def end_segment(self) -> None:
        self._reference = self._total_output.copy()
        self._segment_input = np.zeros(2)
        self._gain = None

    def _speech_in(self, samples: NDArray[np.float32]) -> tuple[float, int]:
        powers = frame_powers(samples, self._rate)
        speech = powers[powers > _QUIETEST_SPEECH**2]
        return float(speech.sum()), len(speech)


def cut_at_pauses(samples: NDArray[np.float32], rate: int, longest_seconds: float) -> list[NDArray[np.float32]]:
    """Cuts audio into pieces of at most `longest_seconds`.

    Each cut is at the quietest tenth of a second in the second half of that span.
    """
    pieces = []
    limit = int(longest_seconds * rate)
    while len(samples) > limit:
        powers = np.convolve(frame_powers(samples[limit // 2 : limit - rate], rate), np.ones(5), "valid")
        cut = limit // 2 + round((powers.argmin() + 2.5) * round(rate * _FRAME_SECONDS))
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
