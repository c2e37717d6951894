"""Changes the speed in the mel. The vocoder reads the pitch from each frame, so that stays."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def stretch_whole(mel: Tensor, speed: float) -> Tensor:
    """[frames, bins], as upstream does it."""
    if speed == 1 or not len(mel):
        return mel
    return torch.nn.functional.interpolate(mel.T[None], size=max(1, int(len(mel) / speed)), mode="linear")[0].T


class MelStretcher:
    """For one streamed segment. It differs from `stretch_whole` only in not rounding the speed to a whole length."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._held = torch.zeros(0)
        self._received = self._made = 0

    def feed(self, mel: Tensor, ends: bool) -> Tensor:
        speed, self._received = self._speed, self._received + len(mel)
        if speed == 1 or not self._received:
            return mel
        held, last = torch.cat([self._held, mel]), self._received - 1
        count = int(self._received / speed)
        count = max(1, count) if ends else min(count, math.floor((last + 0.5) / speed + 0.5))
        places = ((torch.arange(self._made, count, dtype=torch.float64) + 0.5) * speed - 0.5).clamp(0, last)
        places -= self._received - len(held)
        self._held, self._made = held[-math.ceil(speed) - 1 :], count
        return torch.lerp(held[places.floor().long()], held[places.ceil().long()], places.frac().float()[:, None])
