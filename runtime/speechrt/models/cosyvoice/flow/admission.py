"""Decides when a stream's segment may start, so that the flow cache has room for those that are playing."""

from __future__ import annotations

from dataclasses import dataclass

from speechrt.models.cosyvoice.flow.cache import BlockTable, FlowCache
from speechrt.pipeline.scheduler import Playback

#: A playing stream's next segment waits for room only while its listener has more audio buffered than this.
_DUE_SECONDS = 2.0
#: When nothing has been solved for this long, the cache is held by paused streams, and waiting for them is no use.
STALL_SECONDS = 10.0


@dataclass(eq=False)
class BlockClaim:
    """The blocks that one segment holds and may still need."""

    voice_key: str
    #: The table can grow to at most this many blocks, the prompt's included.
    most_blocks: int = 0
    #: This is None until the segment has its voice's blocks.
    table: BlockTable | None = None
    may_run: bool = False

    @property
    def missing_blocks(self) -> int:
        return max(0, self.most_blocks - (len(self.table.blocks) if self.table else 0))


def _priority(entry: tuple[BlockClaim, tuple[Playback, float]]) -> tuple[bool, float]:
    """Ranks playing streams first. A deadline alone would not, since a new stream has the earliest of all."""
    _, (playback, _) = entry
    return not playback.has_started, playback.deadline


class CacheAdmission:
    """Reserves all the blocks that a segment can need before it starts.

    Playing streams go first, and then new ones in their order of arrival. A segment that could never fit does not wait.
    It takes the blocks that nobody has reserved, and solves again what it cannot keep. So does a segment that waits
    while the cache's holders have all paused.
    """

    def __init__(self, cache: FlowCache) -> None:
        self._cache = cache
        self._reserved: set[BlockClaim] = set()
        #: The claims without a reservation, each with its stream's playback and the time at which it was made.
        self._unreserved: dict[BlockClaim, tuple[Playback, float]] = {}
        self.last_solve_at = 0.0

    @property
    def num_waiting(self) -> int:
        return sum(not claim.may_run for claim in list(self._unreserved))  # the metrics' thread reads this

    def add(self, claim: BlockClaim, playback: Playback, now: float) -> None:
        self._unreserved[claim] = playback, now

    def release(self, claim: BlockClaim) -> None:
        self._reserved.discard(claim)
        self._unreserved.pop(claim, None)
        if claim.table is not None:
            self._cache.pool.release(claim.table.blocks)

    def is_reserved(self, claim: BlockClaim) -> bool:
        return claim in self._reserved

    def unreserved_blocks(self) -> int:
        return max(0, self._cache.available_blocks() - sum(claim.missing_blocks for claim in self._reserved))

    def update(self, now: float) -> None:
        """Sets `may_run` on the claims whose turn has come."""
        if not self._unreserved:
            return
        room = self.unreserved_blocks()
        is_blocked = False
        for claim, (playback, since) in sorted(self._unreserved.items(), key=_priority):
            can_fit = claim.most_blocks <= self._cache.pool.capacity
            needed = claim.missing_blocks - (0 if claim.table else self._cache.blocks_in_use(claim.voice_key))
            is_due = playback.has_started and not claim.may_run and playback.deadline - now < _DUE_SECONDS
            if can_fit and (is_due or needed <= (0 if is_blocked else room)):
                self._reserve(claim)
                room = self.unreserved_blocks()
            elif not can_fit or now - max(since, self.last_solve_at) > STALL_SECONDS:
                claim.may_run = True
            elif not claim.may_run:
                is_blocked = True

    def _reserve(self, claim: BlockClaim) -> None:
        del self._unreserved[claim]
        self._reserved.add(claim)
        # Holding the voice's blocks keeps them from being evicted.
        claim.table = claim.table or self._cache.find_prompt(claim.voice_key)
        claim.may_run = True
