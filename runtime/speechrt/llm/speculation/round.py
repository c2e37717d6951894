"""One speculative round for a batch: the draft proposes tokens, and the target LLM scores and accepts them.

A round has fixed shapes and never waits for the device, so that a CUDA graph can hold it.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from speechrt.llm.model_runner import states_at
from speechrt.llm.sampler import BANNED, NOT_FINITE, RasSampler, distribution, draw
from speechrt.llm.speculation.draft import Draft


class TappedNetwork(Protocol):
    """An `InPlaceNetwork` split into its layers and its head, so that a draft can read the states of its layers."""

    def states(self, embeds: Tensor, positions: Tensor, cache: Tensor, taps: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Returns the last layer's result, and the inputs of the layers in `taps`."""

    def logits(self, states: Tensor) -> Tensor: ...


class RoundState(NamedTuple):
    """The state of each row before a round."""

    temperature: Tensor
    #: The sampler's window [B, window]. Its last token is the first that the round reads.
    recent: Tensor
    #: For each row [B, 2], that token's position and how many tokens must still come before a stop id.
    counters: Tensor
    #: The ids [B, vocab] that a repetition penalty applies to.
    seen: Tensor


class SpeculativeModel:
    """A target LLM together with its draft. Called directly, it is an `InPlaceNetwork` that fills the cache of both.

    The draft's keys and values are the last planes of the target's cache, so the two are rolled back together.
    """

    def __init__(self, target: TappedNetwork, draft: Draft, table: Tensor, sampler: RasSampler) -> None:
        """`table` has the target's embedding of every id that can be sampled."""
        self.target, self.draft, self.table, self.sampler = target, draft, table, sampler
        self._planes = 2 * len(draft.layers)

    def __call__(self, embeds: Tensor, positions: Tensor, last: Tensor | None, cache: Tensor) -> Tensor:
        return self.target.logits(states_at(self._forward(embeds, positions, cache), last))

    def round(self, state: RoundState, noise: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens [B, count + 1], and the number of accepted proposals in each row.

        A row's output is its accepted proposals and the one token after them, which is sampled from the target.
        `noise` [B, count + 1, vocab + 1] is exponential. Its last column decides whether a step's proposal is accepted,
        and the other columns draw the step's token.
        """
        temperature, recent, counters, seen = state
        positions, remaining_min_tokens = counters[:, :1], counters[:, 1:]
        rows, window = recent.shape
        count = noise.shape[1] - 1
        ids, steps = (torch.arange(size, device=recent.device) for size in (len(self.table), count + 1))
        too_short = (remaining_min_tokens > steps)[:, :, None] & (ids >= self.sampler.first_stop)
        # Each proposal extends the token history, and adds the ids seen after it and the distribution it came from.
        history, marks, proposed = recent, [seen], []
        if count:
            anchor = recent[:, -1:].clamp(min=0)
            bases = self.draft.proposal_logits(anchor, positions, cache[-self._planes :], count)[:, 0]
            for step in range(count):
                scores = (bases[:, step] + self.draft.markov(history[:, -1].clamp(min=0))).nan_to_num(0, 0, BANNED)
                scores = scores.masked_fill(too_short[:, step], 2 * BANNED)
                proposed.append(distribution(scores, temperature, history[:, -window:], marks[-1], self.sampler.config))
                token = draw(proposed[-1], noise[:, step, :-1])[:, None]
                history = torch.cat([history, token], 1)
                marks.append(marks[-1] | ((ids == token) & (token < self.sampler.first_stop)))

        block = history[:, window - 1 :].clamp(min=0)
        states = self._forward(embedding(block, self.table), positions + steps, cache)
        logits = self.target.logits(states.flatten(0, 1))
        target = distribution(
            logits.masked_fill(too_short.flatten(0, 1), -torch.inf),
            temperature[:, None].expand(-1, count + 1).flatten(),
            history.unfold(1, window, 1).flatten(0, 1),
            torch.stack(marks, 1).flatten(0, 1),
            self.sampler.config,
        ).view(rows, count + 1, -1)
        drafted = torch.stack([*proposed, torch.zeros_like(target[:, 0])], 1)
        accepted, last = accept(block[:, 1:], target, drafted, noise)
        tokens = pad(block[:, 1:], (0, 1)).scatter(1, accepted[:, None], last[:, None])
        return torch.where(logits.isfinite().all(1).view(rows, -1), tokens, NOT_FINITE), accepted

    def _forward(self, embeds: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        states, tapped = self.target.states(embeds, positions, cache[: -self._planes], self.draft.config.taps)
        # A draft that overflows must not leave NaN in the slot, because attention multiplies what is masked by zero.
        context = self.draft.context(torch.cat(tapped, 2), positions).to(cache.dtype).nan_to_num(0, 0, 0)
        # Only padding can lie past the end of a slot.
        places = positions.clamp(max=cache.shape[3] - 1)[None, :, None, :, None]
        cache[-self._planes :].scatter_(3, places.expand_as(context), context)
        return states


def accept(proposals: Tensor, target: Tensor, drafted: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the number of accepted proposals and the token after them, which together follow the target exactly.

    With p from `target` and q from `drafted`, a proposal is accepted with probability min(1, p / q). At the first
    rejection, the token is drawn from max(p - q, 0). `drafted` ends with a step of zeros, so that the token after the
    last proposal is drawn from p.
    """
    p, q = (table[:, :-1].gather(2, proposals[:, :, None])[:, :, 0] for table in (target, drafted))
    accepted = (((-noise[:, :-1, -1]).exp() * q <= p) & (p > 0)).long().cumprod(1).sum(1)
    p, q = (table.gather(1, accepted[:, None, None].expand(-1, 1, table.shape[2]))[:, 0] for table in (target, drafted))
    residual = (p - q).clamp(min=0)
    # Where p and q differ only by rounding, the residual may be all zeros.
    return accepted, draw(torch.where(residual.sum(1, keepdim=True) > 0, residual, p), noise[:, -1, :-1])
