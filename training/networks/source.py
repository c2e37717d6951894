"""The vocoder's source branch, which is set, not trained.

A causal HiFT holds its harmonics still for a whole frame, so its source is one level per frame. The published model
learnt to make a voice from that, adversarially and on GPUs. Here the harmonics add up to a sawtooth, which makes the
level the fundamental's phase. The branch turns that into sines of its multiples, and passes on some of the noise.
What is left to learn is a regression.
"""

from __future__ import annotations

import math

import torch

from speechrt.models.cosyvoice.vocoder.hift import Hift
from speechrt.models.cosyvoice.vocoder.source import Excitation

_LEVEL_PER_RADIAN = 0.05  # small enough that tanh is all but linear
_MULTIPLES = 16
_NOISE_CHANNELS = 80
_FIRST_NOISE_BIN = 150
_SCALE = 0.1  # the scale of the phase in the residual stream


@torch.no_grad()
def set_source(excitation: Excitation, hift: Hift) -> None:
    config = excitation.config
    orders = torch.arange(1, config.harmonics + 1)
    sawtooth = -2 * (-1) ** orders / orders * torch.sinc(orders / (config.harmonics + 1)).sqrt()
    mix = sawtooth * _LEVEL_PER_RADIAN / config.sine_amplitude
    excitation.mix.weight.copy_(mix)
    excitation.mix.bias.fill_(-mix.sum().item() * config.voiced_noise / 2)

    branch = {
        name: p.requires_grad_(False).zero_() for name, p in hift.levels[0].named_parameters() if "source" in name
    }
    read, alpha = branch["source.weight"][:, :, 0], branch["source_block.dilated.0.alpha"]
    combine, offset = branch["source_block.dilated.0.conv.weight"][:, :, 0], branch["source.bias"]
    # A snake is x + sin(alpha x)^2 / alpha: a tiny alpha makes it the identity.
    alpha.fill_(1e-4)
    branch["source_block.plain.0.alpha"].fill_(1e-4)
    branch["source_block.plain.0.conv.weight"][:, :, 0] = torch.eye(len(alpha))

    # A column's window covers two frames. The level of the earlier one is the phase at its centre.
    halves = torch.eye(2).repeat_interleave(config.fft_size // 2, 0)
    read[: 2 * _MULTIPLES + 1] = torch.linalg.pinv(hift.analysis[:, 0] @ halves)[0] * _SCALE / _LEVEL_PER_RADIAN
    for channel in range(1, 2 * _MULTIPLES + 1):
        multiple, turn = (channel + 1) // 2, channel % 2 * math.pi / 2
        offset[channel], alpha[channel] = _SCALE * turn / multiple, multiple / (2 * _SCALE)
        # Subtracting channel 0, the plain phase, leaves -cos(multiple * phase + turn).
        combine[channel, channel], combine[channel, 0] = multiple / _SCALE, -multiple / _SCALE
        branch["source_block.dilated.0.conv.bias"][channel] = -1 - turn

    # The step between two levels leaks alike into bins that are two apart, so their difference is noise alone.
    spread = mix.norm() * config.voiced_noise / 12**0.5 * hift.analysis[_FIRST_NOISE_BIN].norm() * 2**0.5
    for index in range(_NOISE_CHANNELS):
        first = _FIRST_NOISE_BIN + 4 * index
        read[-1 - index, first], read[-1 - index, first + 2] = 0.7 / spread, -0.7 / spread

    for parameter in (*branch.values(), *excitation.mix.parameters()):
        parameter.copy_(parameter.half())  # rounded as it will be stored
