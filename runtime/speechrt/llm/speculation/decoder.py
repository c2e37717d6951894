"""Speculative decoding in rounds, each of which gives every sequence one token or more."""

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
from speechrt.llm.speculation.round import RoundState, SpeculativeModel

#: A draft gains nothing in larger batches, and each batch size takes a graph for every length and count of proposals.
_MAX_BATCH = 32


class SpeculativeDecoder(GraphDecoder):
    """A `GraphDecoder` whose burst is one speculative round, with as many proposals as its policy chooses.

    The keys and values of rejected proposals lie past the sequence's length, where the next round overwrites them.
    """

    def __init__(self, model_runner: SlotModelRunner, network: SpeculativeModel, graphs: CudaGraphRunner) -> None:
        super().__init__(model_runner, network.sampler, network.table, graphs)
        self.max_batch = min(self.max_batch, _MAX_BATCH)
        self._network = network
        self.policy = ProposalPolicy(network.draft.config.proposals)
        # In a round, the draft's attention runs in PyTorch, which reads every position of the cache that it is given.
        self._slot_graphs = SlotGraphs(model_runner.slots, graphs, has_free_length=False)

    def _burst(self, batch: Sequence[TokenSequence]) -> None:
        size = self.graphs.padded_size(len(batch))
        count = self.policy.choose(size)
        started = time.perf_counter()
        rows, placed = self._place(batch, count + 1)
        tokens, accepted = (result.tolist()[: len(rows)] for result in self._round(rows, size, placed.length, count))
        self.policy.record(size, count, time.perf_counter() - started, accepted)
        for row, row_tokens, num_accepted in zip(rows, tokens, accepted, strict=True):
            self._advance(row, row_tokens[: num_accepted + 1])

    def _capture_decode(self, rows: Sequence[TokenSequence], length: int) -> None:
        for count in reversed(self.policy.counts):
            self._round(rows, len(rows), length, count)

    def _round(self, rows: Sequence[TokenSequence], size: int, length: int, count: int) -> Outputs:
        noise = self._table.new_ones(size, count + 1, len(self._table) + 1)
        self._fill_noise(rows, noise)
        return self.graphs.run(self._round_step, length, noise, *self._state(rows, size, with_seen=True))

    def _round_step(self, length: int, noise: Tensor, *state: Tensor) -> Outputs:
        return self._network.round(RoundState(*state), noise, self._slots.view(len(noise), length))
