"""Changes the speed of audio and keeps its pitch, for models that have no mel to stretch."""

from __future__ import annotations

import math
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray


class Tempo:
    """Changes the speed of one segment, chunk by chunk, with FFmpeg's atempo filter."""

    def __init__(self, speed: float, rate: int) -> None:
        self._speed, self._rate = speed, rate
        self._graph = av.filter.Graph()
        self._received = self._sent = 0
        # One filter slows by half at most, and skips samples above double speed. Two in a row cover the rest.
        factors = [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
        source = self._graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
        filters = [self._graph.add("atempo", str(factor)) for factor in factors]
        self._graph.link_nodes(source, *filters, self._graph.add("abuffersink")).configure()

    def feed(self, samples: NDArray[np.float32], ends: bool) -> NDArray[np.float32]:
        """Returns the output that is ready. `ends` marks the last chunk, and flushes the rest."""
        self._received += len(samples)
        # The filter holds back one frame, so frames are short. Silence pushes out the last, and is cut off below.
        padded = np.pad(samples, (0, self._rate if ends else 0))
        size = self._rate // 100
        pieces = [samples[:0]]
        for start in range(0, len(padded), size):
            frame = av.AudioFrame.from_ndarray(padded[None, start : start + size], format="flt", layout="mono")
            frame.sample_rate = self._rate
            self._graph.push(frame)
            with suppress(BlockingIOError):
                while isinstance(piece := self._graph.pull(), av.AudioFrame):
                    pieces.append(piece.to_ndarray()[0].astype(np.float32))
        output = np.concatenate(pieces)[: max(0, round(self._received / self._speed) - self._sent) if ends else None]
        self._sent += len(output)
        return output
