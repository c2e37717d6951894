"""Decoding in rounds, each of which gives every sequence one token or more."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.functional import pad

from speechrt.backends.graphs import Outputs, Recorder
from speechrt.decoding import Decoding
from speechrt.graphed_decoder import GraphedDecoder
from speechrt.slotted_llm import SlottedLlm
from speechrt.speculation.policy import Policy
from speechrt.speculation.round import Drafted


class SpeculativeDecoder(GraphedDecoder):
    """What a round writes for failed proposals lies past the sequence's length, and the next one writes over it."""

    def __init__(self, backend: SlottedLlm, network: Drafted, recorder: Callable[[], Recorder | None]) -> None:
        super().__init__(backend, network.pick, network.table, recorder)
        self._network, self.policy = network, Policy(network.draft.config.proposals)

    def _burst(self, batch: Sequence[Decoding]) -> None:
        count, started = self.policy.choose(size := self._bucket(len(batch))), time.perf_counter()
        rows, length = self._place(batch, size, count + 1)
        tokens, accepted = (result.tolist()[: len(rows)] for result in self._round(rows, size, length, count))
        self.policy.note(size, count, time.perf_counter() - started, accepted)
        for row, own, stood in zip(rows, tokens, accepted, strict=True):
            self._take(row, own[: stood + 1])

    def _warm(self, size: int, length: int) -> None:
        for count in reversed(self.policy.counts):
            self._round([], size, length, count)

    def _round(self, rows: Sequence[Decoding], size: int, length: int, count: int) -> Outputs:
        recent, positions, owed, temperature = self._state(rows, size)
        vocab, spare = len(self._table), size - len(rows)
        seen = self._pick.seen(rows, [self._sequences[row.name].generated for row in rows], vocab).to(self.device)
        noise = self._table.new_ones(size, count + 1, vocab + 1)
        for row, own in zip(rows, noise, strict=False):
            own.exponential_(generator=row.generator)
        inputs = recent, pad(seen, (0, 0, 0, spare)), positions, owed, temperature, noise
        return self._graphs.run(self._on_cache, length, *inputs)

    def _on_cache(self, length: int, recent: Tensor, *rest: Tensor) -> Outputs:
        seen, positions, owed, temperature, noise = rest
        cache = self._slots.storage[:, : len(recent), :, :length]
        return self._network.round(recent, seen, positions, owed, temperature, noise, cache)
