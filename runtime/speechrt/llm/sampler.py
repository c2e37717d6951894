"""Repetition-aware sampling (RAS), for a batch, without leaving the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RasConfig:
    top_p: float
    top_k: int
    window: int
    # A first draw that fills this share of the window is thrown away.
    repeat_share: float
    #: A repetition penalty in place of RAS, which leaves plain top-k and top-p sampling. `sample` does not take it.
    penalty: float | None = None


def noise_size(vocab: int, config: RasConfig) -> int:
    return config.top_k + vocab


def draw_noise(generator: torch.Generator, vocab: int, config: RasConfig) -> Tensor:
    """One step's randomness for one request. It never depends on the logits or on the rest of the batch."""
    return torch.empty(noise_size(vocab, config), device=generator.device).exponential_(generator=generator)


def likeliest(probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's largest values and their ids, as a stable sort would give them, at a tenth of its cost on a CPU."""
    vocab = probabilities.shape[1]
    # `topk` leaves the order of ties open. Floats that are not negative rank as their bits do, so add the id to those.
    keys = probabilities.float().view(torch.int32).long() * vocab - torch.arange(vocab, device=probabilities.device)
    ids = keys.topk(min(count, vocab)).indices
    return probabilities.gather(1, ids), ids


def sample(logits: Tensor, temperature: Tensor, recent: Tensor, noise: Tensor, config: RasConfig) -> Tensor:
    """Pick one id per row.

    logits [rows, vocab] has banned ids at -inf. temperature [rows] is 0 for plain argmax. recent [rows, window]
    holds the last generated ids, padded with -1. noise [rows, top_k + vocab] is from `draw_noise`.

    Each draw is an exponential race, argmax(p / noise), which picks an id with probability p. Unlike an inverse
    CDF it changes only on a near tie, so rounding that differs with the batch size leaves the tokens alone.
    """
    best = logits.max(dim=-1, keepdim=True)
    scaled = (logits - best.values) / temperature.clamp(min=1e-6)[:, None]
    ranked, ids = likeliest(scaled.softmax(-1), config.top_k)
    nucleus = ranked * (ranked.cumsum(-1) - ranked < config.top_p)
    noise = noise.clamp(min=1e-30)
    first = ids.gather(1, (nucleus / noise[:, : nucleus.shape[1]]).argmax(-1, keepdim=True))

    # The second draw is from the whole distribution, in logs: after a confident step the rest can underflow.
    second = (scaled.scatter(1, first, -torch.inf) - noise[:, config.top_k :].log()).argmax(-1, keepdim=True)
    repeats = (recent == first).sum(-1, keepdim=True) >= config.window * config.repeat_share
    return torch.where(temperature[:, None] == 0, best.indices, torch.where(repeats, second, first))[:, 0]
