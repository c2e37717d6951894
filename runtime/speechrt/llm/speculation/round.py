"""One round for a batch: propose, score, accept. Its shapes are fixed, and it never waits for the device."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from speechrt.llm.model_runner import states_at
from speechrt.llm.sampler import BANNED, NOT_FINITE, RasSampler, distribution, draw
from speechrt.llm.speculation.draft import Draft


class TappedNetwork(Protocol):
    """An `InPlaceNetwork` in two halves."""

    def states(self, embeds: Tensor, positions: Tensor, cache: Tensor, taps: list[int]) -> tuple[Tensor, list[Tensor]]:
        """The last layer's result, and the inputs of the layers in `taps`."""

    def logits(self, states: Tensor) -> Tensor: ...


class SpeculativeModel:
    """An `InPlaceNetwork`. The draft's keys and values are the cache's last planes, and roll back with it."""

    def __init__(self, target: TappedNetwork, draft: Draft, table: Tensor, sampler: RasSampler) -> None:
        """`table` has the target's embedding of every id that can be picked."""
        self.target, self.draft, self.table, self.sampler = target, draft, table, sampler
        self._planes = 2 * len(draft.layers)

    def __call__(self, embeds: Tensor, positions: Tensor, last: Tensor | None, cache: Tensor) -> Tensor:
        return self.target.logits(states_at(self._read(embeds, positions, cache), last))

    def round(
        self,
        recent: Tensor,
        seen: Tensor,
        positions: Tensor,
        owed: Tensor,
        temperature: Tensor,
        noise: Tensor,
        cache: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Tokens [B, count + 1], and how many of each row's are proposals that stand. The one after those stands too.

        `recent` ends with the token to read at `positions`, and `owed` counts those still due before a stop id.
        `noise` [B, count + 1, vocab + 1] is exponential: a race for each draw, and a last column for each test.
        """
        rows, count, ids = len(recent), noise.shape[1] - 1, torch.arange(len(self.table), device=recent.device)
        steps, window = torch.arange(count + 1, device=recent.device), recent.shape[1]
        too_short = (owed[:, None] > steps)[:, :, None] & (ids >= self.sampler.first_stop)
        history, marks, proposed = recent, [seen], []
        if count:
            anchor = recent[:, -1:].clamp(min=0)
            bases = self.draft.proposal_logits(anchor, positions[:, None], cache[-self._planes :], count)[:, 0]
            for step in range(count):
                scores = (bases[:, step] + self.draft.markov(history[:, -1].clamp(min=0))).nan_to_num(0, 0, BANNED)
                scores = scores.masked_fill(too_short[:, step], 2 * BANNED)
                proposed.append(distribution(scores, temperature, history[:, -window:], marks[-1], self.sampler.config))
                token = draw(proposed[-1], noise[:, step, :-1])[:, None]
                history = torch.cat([history, token], 1)
                marks.append(marks[-1] | ((ids == token) & (token < self.sampler.first_stop)))

        block = history[:, window - 1 :].clamp(min=0)
        states = self._read(embedding(block, self.table), positions[:, None] + steps, cache)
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

    def _read(self, embeds: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        states, tapped = self.target.states(embeds, positions, cache[: -self._planes], self.draft.config.taps)
        # A draft that overflows must not spoil the slot for good: attention multiplies what is masked by zero.
        context = self.draft.context(torch.cat(tapped, 2), positions).to(cache.dtype).nan_to_num(0, 0, 0)
        # Only padding can lie past the end of a slot.
        places = positions.clamp(max=cache.shape[3] - 1)[None, :, None, :, None]
        cache[-self._planes :].scatter_(3, places.expand_as(context), context)
        return states


def accept(proposals: Tensor, target: Tensor, drafted: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """How many proposals stand, and the token after them. Together they have exactly the target's distribution.

    A proposal stands with probability min(1, p / q). After the first that does not, the draw is from max(p - q, 0).
    `drafted` has a last row of zeros, so that after the last proposal the draw is from p.
    """
    p, q = (table[:, :-1].gather(2, proposals[:, :, None])[:, :, 0] for table in (target, drafted))
    accepted = (((-noise[:, :-1, -1]).exp() * q <= p) & (p > 0)).long().cumprod(1).sum(1)
    p, q = (table.gather(1, accepted[:, None, None].expand(-1, 1, table.shape[2]))[:, 0] for table in (target, drafted))
    left = (p - q).clamp(min=0)
    # Where the two differ only by rounding, nothing may be left.
    return accepted, draw(torch.where(left.sum(1, keepdim=True) > 0, left, p), noise[:, -1, :-1])
