"""Tracks which blocks of a paged cache are in use. The cache's tensors live elsewhere."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

#: Block tables are padded with this block, which always holds zeros and is never allocated.
NULL_BLOCK = 0


class BlockPool:
    """An allocator of reference-counted blocks, numbered from 1 to `capacity`.

    The lowest free blocks are allocated first, so that memory which has never been needed stays untouched.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(1, capacity + 1))
        self._ref_counts: dict[int, int] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        """Returns `count` blocks, or fewer if the pool runs out."""
        blocks = [heapq.heappop(self._free) for _ in range(min(count, self.num_free))]
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                heapq.heappush(self._free, block)

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1
