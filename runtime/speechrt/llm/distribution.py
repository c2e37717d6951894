"""The distribution that a token is drawn from, in closed form."""

from __future__ import annotations

import torch
from torch import Tensor

from speechrt.llm.sampler import RasConfig, likeliest

#: Finite, so that a softmax of nothing else is no NaN.
BANNED = -1e30


def distribution(logits: Tensor, temperature: Tensor, recent: Tensor, seen: Tensor, config: RasConfig) -> Tensor:
    """[rows, vocab], from the arguments of `sample`. With a `penalty`, `seen` [rows, vocab] marks who gets it."""
    best = logits.argmax(-1, keepdim=True)
    if config.penalty is not None:
        logits = torch.where(seen, torch.where(logits > 0, logits / config.penalty, logits * config.penalty), logits)
    scaled = ((logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=1e-6)[:, None]).clamp(min=BANNED)
    whole = scaled.softmax(-1)
    ranked, ids = likeliest(whole, config.top_k)
    # RAS measures its nucleus in the whole distribution; the usual samplers do so in the top k.
    shares = ranked if config.penalty is None else ranked / ranked.sum(-1, keepdim=True)
    nucleus = ranked * (shares.cumsum(-1) - shares < config.top_p)
    nucleus = nucleus / nucleus.sum(-1, keepdim=True)
    zeros = torch.zeros_like(whole)
    if config.penalty is None:
        redrawn = nucleus * ((recent[:, None] == ids[:, :, None]).sum(-1) >= config.window * config.repeat_share)
        # A redraw is from the whole distribution without the first draw. Without the best id, what is left may be too
        # small to divide by, so that one gets a softmax of its own.
        weights = redrawn[:, 1:] / (1 - ranked[:, 1:])
        others = whole * (weights.sum(-1, keepdim=True) - zeros.scatter(1, ids[:, 1:], weights)).clamp(min=0)
        after_best = redrawn[:, :1] * scaled.scatter(1, ids[:, :1], 2 * BANNED).softmax(-1)
        result = (others + after_best).scatter_add(1, ids, nucleus - redrawn)
    else:
        result = zeros.scatter(1, ids, nucleus)
    return torch.where(temperature[:, None] == 0, zeros.scatter(1, best, 1.0), result)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """One id for each row, by a race of exponential `noise`. The rows need not sum to 1."""
    return (probabilities / noise.clamp(min=1e-30)).argmax(-1)
