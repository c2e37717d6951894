"""Fits batches of sequences in a slot cache to the fixed shapes of CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from speechrt.backends.cuda_graph import ROW_BUCKETS, CudaGraphRunner, bucket
from speechrt.kv_cache.slot_cache import LENGTH_STEP, SlotCache


class SlotBatch(NamedTuple):
    """A batch that lies in the first slots of the cache."""

    #: The names of the sequences, in the order of their slots.
    names: list[str]
    #: The batch size with padding. A padding row writes past the length of whichever idle sequence has its slot.
    size: int
    #: The graph reads this many positions of each slot.
    length: int


class SlotGraphs:
    """Moves each batch into adjacent slots, and chooses the batch size and length of the graph that will read them."""

    def __init__(self, slots: SlotCache, graphs: CudaGraphRunner, has_free_length: bool) -> None:
        """Attention that `has_free_length` stops at each row's end, so one length of graph serves every batch."""
        self._slots, self._graphs = slots, graphs
        self.max_batch = max(size for size in ROW_BUCKETS if size <= (slots.count or ROW_BUCKETS[-1]))
        positions = slots.storage.shape[3]
        shorter = [] if has_free_length else [LENGTH_STEP << power for power in range(positions.bit_length())]
        self.lengths = [length for length in shorter if 1.5 * length < positions] + [positions]

    def place(self, names: Sequence[str], new_tokens: int, size: int | None = None) -> SlotBatch:
        """Places a batch with room for `new_tokens` more in every row. `size` overrides the usual padded size."""
        size = size or self._graphs.padded_size(len(names))
        names = self._slots.place(names, 0)
        self._slots.reserve(size, 0)
        length = max(map(self._slots.length_in, range(size))) + new_tokens
        self._slots.reserve(size, length)
        return SlotBatch(names, size, bucket(length, self.lengths) if self._graphs.is_on else length)
