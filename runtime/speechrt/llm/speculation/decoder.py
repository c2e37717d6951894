"""Decoding in rounds, each of which gives every sequence one token or more."""

from __future__ import annotations

import time
from collections.abc import Sequence

from torch import Tensor

from speechrt.backends.cuda_graph import CudaGraphRunner, Outputs
from speechrt.kv_cache.slot_graphs import SlotGraphs
from speechrt.llm.graph_decoder import GraphDecoder
from speechrt.llm.model_runner import SlotModelRunner
from speechrt.llm.sequence import TokenSequence
from speechrt.llm.speculation.policy import ProposalPolicy
from speechrt.llm.speculation.round import SpeculativeModel

#: A draft gains nothing in larger batches, and each batch size takes a graph for every length and count of proposals.
_MAX_BATCH = 32


class SpeculativeDecoder(GraphDecoder):
    """What a round writes for failed proposals lies past the sequence's length, and the next one writes over it."""

    def __init__(self, backend: SlotModelRunner, network: SpeculativeModel, graphs: CudaGraphRunner) -> None:
        super().__init__(backend, network.sampler, network.table, graphs)
        self.max_batch = min(self.max_batch, _MAX_BATCH)
        self._network, self.policy = network, ProposalPolicy(network.draft.config.proposals)
        # In a round, the draft's attention runs in PyTorch, and reads all that it is given.
        self._slot_graphs = SlotGraphs(backend.slots, graphs, has_free_length=False)

    def _burst(self, batch: Sequence[TokenSequence]) -> None:
        size = self.graphs.padded_size(len(batch))
        count = self.policy.choose(size)
        started = time.perf_counter()
        rows, placed = self._place(batch, count + 1)
        tokens, accepted = (result.tolist()[: len(rows)] for result in self._round(rows, size, placed.length, count))
        self.policy.note(size, count, time.perf_counter() - started, accepted)
        for row, own, stood in zip(rows, tokens, accepted, strict=True):
            self._take(row, own[: stood + 1])

    def _warm(self, rows: Sequence[TokenSequence], length: int) -> None:
        for count in reversed(self.policy.counts):
            self._round(rows, len(rows), length, count)

    def _round(self, rows: Sequence[TokenSequence], size: int, length: int, count: int) -> Outputs:
        noise = self._table.new_ones(size, count + 1, len(self._table) + 1)
        self._draw(rows, noise)
        return self.graphs.run(self._round_step, length, noise, *self._state(rows, size, with_seen=True))

    def _round_step(self, length: int, noise: Tensor, *state: Tensor) -> Outputs:
        temperature, recent, counters, seen = state
        cache = self._slots.view(len(recent), length)
        return self._network.round(recent, seen, counters[:, 0], counters[:, 1], temperature, noise, cache)
