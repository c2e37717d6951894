"""The resampler for reference clips. Speech tokens change with the filter, so it is the one used in training."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_ZERO_CROSSINGS = 6
_ROLL_OFF = 0.99
_PIECE_SAMPLES = 16_384


def resample(samples: Tensor, rate: int, new_rate: int) -> Tensor:
    """Resamples [samples] with a Hann-windowed sinc. Its memory does not depend on the rates' common divisor."""
    if rate == new_rate:
        return samples
    cutoff = _ROLL_OFF * min(rate, new_rate) / rate
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    taps = torch.arange(-reach, reach + 1)
    padded = torch.nn.functional.pad(samples, (reach, reach + 1))

    # Outputs fall between inputs in a pattern that repeats, so each phase's filter is made once.
    period = new_rate // math.gcd(rate, new_rate)
    fraction = (torch.arange(period) * rate % new_rate).double() / new_rate
    distance = ((taps - fraction[:, None]) * cutoff).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    filters = (cutoff * distance.sinc() * torch.cos(distance * math.pi / _ZERO_CROSSINGS / 2) ** 2).float()

    outputs = torch.arange(-(-len(samples) * new_rate // rate))
    return torch.cat(
        [
            (padded[(piece * rate // new_rate + reach)[:, None] + taps] * filters[piece % period]).sum(1)
            for piece in outputs.split(_PIECE_SAMPLES)
        ]
    )
