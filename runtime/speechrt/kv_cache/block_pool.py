"""Who holds which block of a cache. The tensors live elsewhere."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

#: Always zeros and never handed out; block tables are padded with it.
NULL_BLOCK = 0


class BlockPool:
    """Reference-counted blocks 1..capacity. The lowest free ones go first, so untouched memory stays untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(1, capacity + 1))
        self._holders: dict[int, int] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        """Up to `count` blocks: fewer when the pool runs out."""
        blocks = [heapq.heappop(self._free) for _ in range(min(count, self.num_free))]
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                heapq.heappush(self._free, block)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1
