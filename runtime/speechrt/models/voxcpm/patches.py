"""The two small transformers over a patch: one embeds it for the LLM, and the other denoises the next."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from speechrt.models.latent.model import Network
from speechrt.models.latent.stacks import LocalStack
from speechrt.models.latent.weights import Weights, by_rows
from speechrt.models.voxcpm.config import Config

STEPS = 10


class PatchEncoder:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._shape = config.patch_frames, config.latent_dim
        self._summary, self._stack = weights["summary"], LocalStack(weights, config.encoder)
        self._in, self._out = weights.linear("in"), weights.linear("out")

    def __call__(self, patches: Tensor) -> Tensor:
        """[B, width] -> [B, the LLM's hidden]"""
        frames = by_rows(self._in, patches.view(-1, *self._shape))
        return self._out(self._stack(torch.cat([self._summary.expand(len(frames), 1, -1), frames], 1))[:, 0])


class Head:
    def __init__(self, weights: Weights, config: Config) -> None:
        self._config, self._stack = config, LocalStack(weights, config.dit)
        self._noisy, self._previous, self._out = map(weights.linear, ("noisy", "previous", "out"))

    def __call__(self, noisy: Tensor, condition: Tensor) -> Tensor:
        """The velocity [B, width]. A row of `condition` has a token of each LLM, the time's, and the patch before."""
        hidden, frames, dim = self._config.dit.hidden, self._config.patch_frames, self._config.latent_dim
        previous = by_rows(self._previous, condition[:, 3 * hidden :].reshape(-1, frames, dim))
        tokens = (
            condition[:, : 3 * hidden].reshape(-1, 3, hidden),
            previous,
            by_rows(self._noisy, noisy.view(-1, frames, dim)),
        )
        return by_rows(self._out, self._stack(torch.cat(tokens, 1))[:, 3 + frames :]).flatten(1)


class Solver:
    """Euler steps from 1 to 0 with CFG-Zero*: the first are skipped, and the unguided velocity is rescaled."""

    def __init__(self, head: Network, weights: Weights, config: Config, steps: int, guidance: float) -> None:
        times = torch.linspace(1, 0, steps + 1)
        times = (times + (torch.cos(torch.pi / 2 * times) - 1 + times))[max(1, int(0.04 * (steps + 1))) :]
        half = config.dit.hidden // 2
        angles = 1000 * times[:-1, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))

        def embed(name: str, angles: Tensor) -> Tensor:
            waves = torch.cat([angles.sin(), angles.cos()], 1).to(weights.device)
            return weights.exact(f"{name}.1")(silu(weights.exact(f"{name}.0")(waves)))

        self._times = embed("time", angles) + embed("interval", 0 * angles)
        self._head, self._sizes, self._guidance = head, (-times.diff()).tolist(), guidance

    def __call__(self, x: Tensor, tokens: Tensor, previous: Tensor) -> Tensor:
        tokens, previous = torch.cat([tokens, torch.zeros_like(tokens)]), previous.repeat(2, 1)
        for time, size in zip(self._times, self._sizes, strict=True):
            condition = torch.cat([tokens, time.expand(len(tokens), -1), previous], 1)
            guided, free = self._head(x.repeat(2, 1), condition).chunk(2)
            free = free * ((guided * free).sum(1, keepdim=True) / (free.square().sum(1, keepdim=True) + 1e-8))
            x = x - size * torch.lerp(free, guided, self._guidance)
        return x
