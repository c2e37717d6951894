"""Keeps segments that were synthesised independently at one loudness."""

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
    """Of each 20 ms, without any constant offset."""
    size = round(rate * _FRAME_SECONDS)
    return samples[: len(samples) // size * size].reshape(-1, size).var(1)


class Leveler:
    """The first segment is left as it is. Each later one is brought to the level of all before it, by up to 6 dB."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        # Each is the sum of the powers of its frames of speech, and their number.
        self._earlier, self._heard, self._played = np.zeros(2), np.zeros(2), np.zeros(2)
        self._gain: float | None = None

    def apply(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """For a segment's next chunk. The gain glides from that of the chunk before."""
        self._heard += self._speech_in(samples)
        if self._earlier[1] >= _TRUSTED_FRAMES and len(samples):
            target = self._earlier[0] / self._earlier[1]
            power = (self._heard[0] + _TRUSTED_FRAMES * target) / (self._heard[1] + _TRUSTED_FRAMES)
            gain = float(np.clip(np.sqrt(target / power), 1 / _MAX_GAIN, _MAX_GAIN))
            gains = np.linspace(self._gain or gain, gain, len(samples), dtype=np.float32)
            samples = samples * gains.clip(max=max(1, _MAX_PEAK / (float(np.abs(samples).max()) or 1)))
            self._gain = gain
        self._played += self._speech_in(samples)
        return samples

    def end_segment(self) -> None:
        self._earlier, self._heard, self._gain = self._played.copy(), np.zeros(2), None

    def _speech_in(self, samples: NDArray[np.float32]) -> tuple[float, int]:
        powers = frame_powers(samples, self._rate)
        speech = powers[powers > _QUIETEST_SPEECH**2]
        return float(speech.sum()), len(speech)


def cut_at_pauses(samples: NDArray[np.float32], rate: int, longest_seconds: float) -> list[NDArray[np.float32]]:
    """Each piece ends at the quietest tenth of a second in the second half of its room."""
    pieces, room = [], int(longest_seconds * rate)
    while len(samples) > room:
        powers = np.convolve(frame_powers(samples[room // 2 : room - rate], rate), np.ones(5), "valid")
        cut = room // 2 + round((powers.argmin() + 2.5) * round(rate * _FRAME_SECONDS))
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
