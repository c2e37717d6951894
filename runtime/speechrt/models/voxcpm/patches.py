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
    """Embeds a patch as the transformer's output at a learned summary token, which precedes the patch's frames."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._shape = config.patch_frames, config.latent_dim
        self._summary, self._stack = weights["summary"], LocalStack(weights, config.encoder)
        self._in, self._out = weights.linear("in"), weights.linear("out")

    def __call__(self, patches: Tensor) -> Tensor:
        """Maps patches [B, width] to embeddings [B, hidden] in the LLM's width."""
        frames = by_rows(self._in, patches.view(-1, *self._shape))
        return self._out(self._stack(torch.cat([self._summary.expand(len(frames), 1, -1), frames], 1))[:, 0])


class Head:
    """The diffusion transformer, which predicts the velocity of a noisy patch."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self._config, self._stack = config, LocalStack(weights, config.dit)
        self._noisy, self._previous, self._out = map(weights.linear, ("noisy", "previous", "out"))

    def __call__(self, noisy: Tensor, condition: Tensor) -> Tensor:
        """Returns the velocity [B, width].

        A row of `condition` has one token from each LLM, one for the time, and the previous patch.
        """
        hidden, frames, dim = self._config.dit.hidden, self._config.patch_frames, self._config.latent_dim
        previous = by_rows(self._previous, condition[:, 3 * hidden :].reshape(-1, frames, dim))
        tokens = condition[:, : 3 * hidden].reshape(-1, 3, hidden)
        embeds = torch.cat([tokens, previous, by_rows(self._noisy, noisy.view(-1, frames, dim))], 1)
        return by_rows(self._out, self._stack(embeds)[:, 3 + frames :]).flatten(1)


class Solver:
    """Takes Euler steps from 1 to 0 with CFG-Zero*, which skips the first steps and rescales the unguided velocity."""

    def __init__(self, head: Network, weights: Weights, config: Config, steps: int, guidance: float) -> None:
        times = torch.linspace(1, 0, steps + 1)
        times = (times + (torch.cos(torch.pi / 2 * times) - 1 + times))[max(1, int(0.04 * (steps + 1))) :]
        half = config.dit.hidden // 2
        angles = 1000 * times[:-1, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))

        def embed(name: str, angles: Tensor) -> Tensor:
            waves = torch.cat([angles.sin(), angles.cos()], 1).to(weights.device)
            return weights.exact(f"{name}.1")(silu(weights.exact(f"{name}.0")(waves)))

        self._times = embed("time", angles) + embed("interval", 0 * angles)
        self._sizes = (-times.diff()).tolist()
        self._head, self._guidance = head, guidance

    def __call__(self, x: Tensor, tokens: Tensor, previous: Tensor) -> Tensor:
        tokens, previous = torch.cat([tokens, torch.zeros_like(tokens)]), previous.repeat(2, 1)
        for time, size in zip(self._times, self._sizes, strict=True):
            condition = torch.cat([tokens, time.expand(len(tokens), -1), previous], 1)
            guided, unguided = self._head(x.repeat(2, 1), condition).chunk(2)
            scale = (guided * unguided).sum(1, keepdim=True) / (unguided.square().sum(1, keepdim=True) + 1e-8)
            x = x - size * torch.lerp(unguided * scale, guided, self._guidance)
        return x
