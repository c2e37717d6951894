"""Repetition-aware sampling (RAS) and top-k and top-p sampling, for a whole batch on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from speechrt.backends.devices import upload
from speechrt.llm.sequence import TokenSequence

#: The logit of a banned id. It is finite, so that a softmax over banned ids alone is not NaN.
BANNED = -1e30
#: A sampler returns this in place of a token if the logits held NaN or infinity.
NOT_FINITE = -1


@dataclass(frozen=True)
class RasConfig:
    """The settings of RAS, which draws from the top-k and top-p nucleus and draws again if the token repeats."""

    top_p: float
    top_k: int
    #: The number of recent tokens in which repeats are counted.
    window: int
    #: A first draw that fills this share of the window is thrown away.
    repeat_share: float
    #: If set, this repetition penalty replaces RAS, which leaves plain top-k and top-p sampling. `sample` ignores it.
    penalty: float | None = None


def noise_size(vocab: int, config: RasConfig) -> int:
    return config.top_k + vocab


def draw_noise(generator: torch.Generator, vocab: int, config: RasConfig) -> Tensor:
    """Returns one step's randomness for one sequence. It never depends on the logits or on the rest of the batch."""
    return torch.empty(noise_size(vocab, config), device=generator.device).exponential_(generator=generator)


def likeliest(probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's largest values and their ids as a stable sort would, at a tenth of its cost on a CPU."""
    vocab = probabilities.shape[1]
    # `topk` leaves the order of ties open. Floats that are not negative rank as their bits do, so add the id to those.
    keys = probabilities.float().view(torch.int32).long() * vocab - torch.arange(vocab, device=probabilities.device)
    ids = keys.topk(min(count, vocab)).indices
    return probabilities.gather(1, ids), ids


def sample(logits: Tensor, temperature: Tensor, recent: Tensor, noise: Tensor, config: RasConfig) -> Tensor:
    """Samples one id per row with RAS.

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


def distribution(logits: Tensor, temperature: Tensor, recent: Tensor, seen: Tensor, config: RasConfig) -> Tensor:
    """Returns the probability [rows, vocab] with which each id is sampled, given the arguments of `sample`.

    If the config has a repetition penalty, `seen` [rows, vocab] marks the ids that it applies to.
    """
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
        # small to divide by, so that case gets a separate softmax.
        weights = redrawn[:, 1:] / (1 - ranked[:, 1:])
        others = whole * (weights.sum(-1, keepdim=True) - zeros.scatter(1, ids[:, 1:], weights)).clamp(min=0)
        after_best = redrawn[:, :1] * scaled.scatter(1, ids[:, :1], 2 * BANNED).softmax(-1)
        result = (others + after_best).scatter_add(1, ids, nucleus - redrawn)
    else:
        result = zeros.scatter(1, ids, nucleus)
    return torch.where(temperature[:, None] == 0, zeros.scatter(1, best, 1.0), result)


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """Draws one id per row by a race of exponential `noise`. The rows need not sum to 1."""
    return (probabilities / noise.clamp(min=1e-30)).argmax(-1)


#: A sampler takes sequences, the tokens that each has generated, and their logits [sequences, vocab]. It returns one
#: token per sequence, on the device.
Sampler = Callable[[Sequence[TokenSequence], Sequence[Sequence[int]], Tensor], Tensor]


@dataclass(frozen=True)
class RasSampler:
    """The default `Sampler`. Every id from `first_stop` on is a stop id, and is banned until `min_tokens`."""

    config: RasConfig
    first_stop: int

    def __call__(self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        vocab = logits.shape[1]
        state = self.host_state(batch, generated, vocab)
        too_short, temperature, recent, *seen = (upload(tensor, logits.device) for tensor in state)
        noise = torch.stack([draw_noise(row.generator, vocab, self.config) for row in batch])
        return self.on_device(logits, too_short, temperature, recent, noise, *seen)

    def host_state(
        self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], vocab: int
    ) -> list[Tensor]:
        """Returns `too_short`, `temperature` and `recent` for `on_device`, and also `seen` if there is a penalty."""
        rows = list(zip(batch, generated, strict=True))
        state = [
            torch.tensor([len(tokens) < row.min_tokens for row, tokens in rows]),
            torch.tensor([float(row.temperature) for row in batch]),
            torch.tensor([self.window([*row.earlier, *tokens]) for row, tokens in rows]),
        ]
        return state if self.config.penalty is None else [*state, self.seen(batch, generated, vocab)]

    def seen(self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], vocab: int) -> Tensor:
        """Returns a host mask [sequences, vocab] of the speech ids in each prompt and output, for a penalty."""
        marks = torch.zeros(len(batch), vocab, dtype=torch.bool)
        if self.config.penalty is not None:
            for row_marks, row, tokens in zip(marks, batch, generated, strict=True):
                row_marks[[token for token in {*row.prompt_ids, *tokens} if 0 <= token < self.first_stop]] = True
        return marks

    def window(self, generated: Sequence[int]) -> list[int]:
        """Returns the latest `config.window` tokens, padded on the left with -1."""
        size = self.config.window
        return [*[-1] * size, *generated[-size:]][-size:]

    def on_device(
        self,
        logits: Tensor,
        too_short: Tensor,
        temperature: Tensor,
        recent: Tensor,
        noise: Tensor,
        seen: Tensor | None = None,
    ) -> Tensor:
        """Samples from inputs on the device without waiting for it, so that a graph can hold the call."""
        is_stop = torch.arange(logits.shape[1], device=logits.device) >= self.first_stop
        allowed = logits.masked_fill(too_short[:, None] & is_stop, -torch.inf)
        if seen is None:
            tokens = sample(allowed, temperature, recent, noise, self.config)
        else:
            tokens = draw(distribution(allowed, temperature, recent, seen, self.config), noise[:, self.config.top_k :])
        return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE)
