"""Makes a library that runs its own decoding loop emit the tokens that our sampler draws."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import ROW_BUCKETS, Concatenated, CudaGraphRunner, Outputs
from speechrt.llm.sampler import NOT_FINITE, RasSampler, Sampler, draw_noise
from speechrt.llm.sequence import TokenSequence


class TokenForcer:
    """Draws a token from each row of logits, and overwrites the row so that no other id is possible.

    Every stop id becomes `end_id`, and logits that are not finite force `not_finite_id`. With a `RasSampler`, the host
    never waits for the device, and the arithmetic is one graph.
    """

    def __init__(self, sampler: Sampler, first_stop: int, bias: Tensor, graphs: CudaGraphRunner) -> None:
        """`bias` [vocab] is added to the logits. Ids from `first_stop` on, of which there are two or more, all stop."""
        self.end_id, self.not_finite_id = first_stop, first_stop + 1
        self._sampler, self._bias, self._graphs = sampler, bias, graphs

    @torch.inference_mode()
    def __call__(
        self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], logits: Sequence[Tensor]
    ) -> None:
        """Each of `logits` is one sequence's [1, vocab], and is changed in place."""
        for first in range(0, len(batch), ROW_BUCKETS[-1]):
            part = slice(first, first + ROW_BUCKETS[-1])
            forced = self._forced_logits(batch[part], generated[part], logits[part])
            torch._foreach_copy_(list(logits[part]), forced[: len(batch[part])].split(1))

    def warm_up(self, max_batch: int) -> None:
        generator = torch.Generator(self._bias.device)
        row = TokenSequence("warm-up", [0], min_tokens=0, max_tokens=1, temperature=1.0, generator=generator)
        for size in self._graphs.batch_sizes(min(max_batch, ROW_BUCKETS[-1])):
            self([row] * size, [[]] * size, self._bias.repeat(size, 1).split(1))

    def close(self) -> None:
        self._graphs.close()

    def _forced_logits(
        self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], logits: Sequence[Tensor]
    ) -> Tensor:
        """Returns the new logits [rows, vocab]. Any rows past the batch are padding."""
        if not isinstance(self._sampler, RasSampler):
            return self._only(self._sampler(batch, generated, torch.cat(list(logits)) + self._bias))
        pad, vocab = self._graphs.pad, len(self._bias)
        noise = [draw_noise(row.generator, vocab, self._sampler.config)[None] for row in batch]
        on_device = (Concatenated(pad(rows, rows[0])) for rows in (logits, noise))
        state = self._sampler.host_state(pad(batch, batch[0]), pad(generated, generated[0]), vocab)
        return self._graphs.run(self._step, *on_device, *state)[0]

    def _step(self, logits: Tensor, noise: Tensor, *state: Tensor) -> Outputs:
        assert isinstance(self._sampler, RasSampler)
        too_short, temperature, recent, *seen = state
        return (self._only(self._sampler.on_device(logits + self._bias, too_short, temperature, recent, noise, *seen)),)

    def _only(self, tokens: Tensor) -> Tensor:
        """Returns logits [rows, vocab] that allow only each row's token."""
        tokens = torch.where(tokens == NOT_FINITE, self.not_finite_id, tokens.clamp(max=self.end_id))
        return self._bias.new_full((len(tokens), len(self._bias)), -torch.inf).scatter_(1, tokens[:, None], 0)
