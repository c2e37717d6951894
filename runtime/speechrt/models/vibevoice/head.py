"""The diffusion head, and second-order DPM-Solver++ around it."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from speechrt.layers.kernels.twins import rms_norm
from speechrt.models.latent.model import Network
from speechrt.models.latent.weights import Weights
from speechrt.models.vibevoice.config import TIME_DIM, Config

#: These defaults are those of upstream's demos.
STEPS, GUIDANCE = 5, 1.5


class Head:
    """Feed-forward layers, modulated by the condition, that predict the velocity of a noisy latent."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._noisy, self._modulation, self._out = map(weights.linear, ("noisy", "modulation", "out"))
        self._hidden, self._eps = config.speech.hidden, config.head_eps
        self._kernels = weights.kernels
        layers = (weights / index for index in range(config.head_layers))
        self._layers = [(layer["norm"], layer.linear("up"), layer.linear("down")) for layer in layers]

    def __call__(self, noisy: Tensor, condition: Tensor) -> Tensor:
        """Returns the velocity [B, latent_dim]. `condition` is the LLM's projected state plus the time embedding."""
        x = self._noisy(noisy)
        # The terms come in the order of their use: a shift, a scale and a gate per layer, then a shift and a scale.
        terms = iter(self._modulation(silu(condition)).split(self._hidden, 1))

        def modulated(norm: Tensor | None) -> Tensor:
            return torch.addcmul(next(terms), rms_norm(x, norm, self._eps), 1 + next(terms))

        for norm, up, down in self._layers:
            gated = self._kernels.swiglu(up.unwidened(modulated(norm)), down.input_dtype)
            x = torch.addcmul(x, next(terms), down.unwidened(gated))
        return self._out(modulated(None))


class Solver:
    """Denoises one latent per request, with classifier-free guidance and a cosine noise schedule."""

    def __init__(self, head: Network, weights: Weights, config: Config, steps: int, guidance: float) -> None:
        times = np.linspace(0, config.train_steps - 1, steps + 1).round()[:0:-1].astype(np.int64)
        progress = torch.arange(config.train_steps + 1).double() / config.train_steps
        cosine = torch.cos((progress + 0.008) / 1.008 * torch.pi / 2)
        signal_power = (1 - (1 - (cosine[1:] / cosine[:-1]) ** 2).clamp(max=0.999).float()).cumprod(0)[times].double()
        #: Each pair is the level of the signal and that of the noise, at each step and after the last.
        self._levels = [*zip(signal_power.sqrt().tolist(), (1 - signal_power).sqrt().tolist(), strict=True), (1.0, 0.0)]
        frequencies = torch.exp(-math.log(10_000) * torch.arange(TIME_DIM // 2) / (TIME_DIM // 2))
        angles = torch.tensor(times)[:, None] * frequencies
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(weights.device)
        self._times = weights.exact("time.1")(silu(weights.exact("time.0")(waves)))
        self._project = weights.exact("condition")
        self._head, self._guidance = head, guidance

    def __call__(self, x: Tensor, states: Tensor) -> Tensor:
        """Denoises x. `states` [2 * B, hidden] has each request's guided row, and then its unguided one."""
        condition = self._project(states)
        last_clean, last_size = x, 0.0
        for time, ((signal, noise), (next_signal, next_noise)) in zip(self._times, pairwise(self._levels), strict=True):
            velocity = self._head(x[:, None].expand(-1, 2, -1).flatten(0, 1), condition + time)
            clean = signal * x - noise * torch.lerp(velocity[1::2], velocity[0::2], self._guidance)
            if not next_noise:
                break
            size = math.log(next_signal / next_noise * noise / signal)
            target = clean + size / last_size / 2 * (clean - last_clean) if last_size else clean
            x = next_noise / noise * x - next_signal * math.expm1(-size) * target
            last_clean, last_size = clean, size
        return clean
