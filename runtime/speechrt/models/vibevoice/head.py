"""The diffusion head, and second-order DPM-Solver++ around it."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from speechrt.layers.kernels.twins import rms_norm
from speechrt.models.latent.model import Network
from speechrt.models.latent.weights import Weights
from speechrt.models.vibevoice.config import TIME_DIM, Config

#: Those of the makers' demos.
STEPS, GUIDANCE = 5, 1.5


class Head:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._noisy, self._modulation, self._out = map(weights.linear, ("noisy", "modulation", "out"))
        self._hidden, self._eps = config.speech.hidden, config.head_eps
        self._kernels = weights.kernels
        layers = (weights / index for index in range(config.head_layers))
        self._layers = [(own["norm"], own.linear("up"), own.linear("down")) for own in layers]

    def __call__(self, noisy: Tensor, condition: Tensor) -> Tensor:
        """The velocity [B, latent_dim]. The `condition` is the LLM's projected state plus the time's embedding."""
        x, terms = self._noisy(noisy), iter(self._modulation(silu(condition)).split(self._hidden, 1))

        def modulated(norm: Tensor | None) -> Tensor:
            return torch.addcmul(next(terms), rms_norm(x, norm, self._eps), 1 + next(terms))

        for norm, up, down in self._layers:
            gated = self._kernels.swiglu(up.unwidened(modulated(norm)), down.input_dtype)
            x = torch.addcmul(x, next(terms), down.unwidened(gated))
        return self._out(modulated(None))


class Solver:
    def __init__(self, head: Network, weights: Weights, config: Config, steps: int, guidance: float) -> None:
        times = np.linspace(0, config.train_steps - 1, steps + 1).round()[:0:-1].astype(np.int64)
        cosine = torch.cos(
            (torch.arange(config.train_steps + 1).double() / config.train_steps + 0.008) / 1.008 * torch.pi / 2
        )
        kept = (1 - (1 - (cosine[1:] / cosine[:-1]) ** 2).clamp(max=0.999).float()).cumprod(0)[times].double()
        #: Of the signal and of the noise, at each step and after the last.
        self._levels = [*zip(kept.sqrt().tolist(), (1 - kept).sqrt().tolist(), strict=True), (1.0, 0.0)]
        angles = torch.tensor(times)[:, None] * torch.exp(
            -math.log(10_000) * torch.arange(TIME_DIM // 2) / (TIME_DIM // 2)
        )
        waves = torch.cat([angles.cos(), angles.sin()], 1).to(weights.device)
        self._times = weights.exact("time.1")(silu(weights.exact("time.0")(waves)))
        self._head, self._project, self._guidance = head, weights.exact("condition"), guidance

    def __call__(self, x: Tensor, states: Tensor) -> Tensor:
        """`states` [2 * B, hidden] has each request's guided row, and then its unguided one."""
        condition, before, last_size = self._project(states), x, 0.0
        for time, (signal, noise), (next_signal, next_noise) in zip(
            self._times, self._levels, self._levels[1:], strict=False
        ):
            velocity = self._head(x[:, None].expand(-1, 2, -1).flatten(0, 1), condition + time)
            clean = signal * x - noise * torch.lerp(velocity[1::2], velocity[0::2], self._guidance)
            if not next_noise:
                break
            size = math.log(next_signal / next_noise * noise / signal)
            aim = clean + size / last_size / 2 * (clean - before) if last_size else clean
            x, before, last_size = next_noise / noise * x - next_signal * math.expm1(-size) * aim, clean, size
        return clean
