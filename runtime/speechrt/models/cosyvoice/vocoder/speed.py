"""Changes the speed of speech by stretching its mel. The pitch stays, since the vocoder reads it from each frame."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def stretch_whole(mel: Tensor, speed: float) -> Tensor:
    """Stretches a whole segment's mel [frames, bins], as upstream does."""
    if speed == 1 or not len(mel):
        return mel
    return torch.nn.functional.interpolate(mel.T[None], size=max(1, int(len(mel) / speed)), mode="linear")[0].T


class MelStretcher:
    """Stretches one streamed segment, piece by piece.

    It differs from `stretch_whole` only in that it does not round the speed to give a whole number of frames.
    """

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._held = torch.zeros(0)
        self._received = self._returned = 0

    def feed(self, mel: Tensor, ends: bool) -> Tensor:
        speed = self._speed
        self._received += len(mel)
        if speed == 1 or not self._received:
            return mel
        held = torch.cat([self._held, mel])
        last = self._received - 1
        count = int(self._received / speed)
        count = max(1, count) if ends else min(count, math.floor((last + 0.5) / speed + 0.5))
        places = ((torch.arange(self._returned, count, dtype=torch.float64) + 0.5) * speed - 0.5).clamp(0, last)
        places -= self._received - len(held)
        self._held = held[-math.ceil(speed) - 1 :]
        self._returned = count
        return torch.lerp(held[places.floor().long()], held[places.ceil().long()], places.frac().float()[:, None])
