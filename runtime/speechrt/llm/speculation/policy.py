"""Chooses how many tokens a draft proposes. The caller does the timing, so this module needs no tensors or clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

#: One in this many rounds of each batch size tries another count, since costs and acceptance rates change.
_EXPLORE_EVERY = 32
#: Each tested proposal multiplies the weight of the earlier ones at its position by this.
_DECAY = 0.99
#: A round's estimated time falls at once but rises by at most this factor, so that one slow round decides nothing.
_MAX_RISE = 1.05


class ProposalPolicy:
    """Chooses, for each batch size, the number of proposals that has measured the most tokens per second."""

    def __init__(self, max_proposals: int) -> None:
        self.counts = sorted({count for count in (0, 1, 2, 4, max_proposals) if count <= max_proposals})
        self._seconds: dict[tuple[int, int], float] = {}
        self._rounds: Counter[int] = Counter()
        #: The tested and the accepted proposals at each position. Each starts with a success, so that it is tried.
        self._tested, self._accepted = [1.0] * max_proposals, [1.0] * max_proposals
        #: The gauges count a round once for each of its sequences. A plain round has no proposals.
        self._draft_rounds = self._draft_tokens = self._plain_rounds = 0

    def choose(self, rows: int) -> int:
        """Returns the number of proposals for the next round of a batch of this size."""
        self._rounds[rows] += 1
        if untried := [count for count in self.counts if (rows, count) not in self._seconds]:
            return untried[-1]
        turn, rest = divmod(self._rounds[rows], _EXPLORE_EVERY)
        if not rest:
            return self.counts[turn % len(self.counts)]
        chances = (accepted / tested for accepted, tested in zip(self._accepted, self._tested, strict=True))
        expected = list(accumulate(accumulate(chances, mul, initial=1.0)))
        return max(self.counts, key=lambda count: expected[count] / self._seconds[rows, count])

    def record(self, rows: int, count: int, seconds: float, accepted: Sequence[int]) -> None:
        """Records the time of a round with `count` proposals, and how many of them each sequence accepted."""
        self._seconds[rows, count] = min(seconds, _MAX_RISE * self._seconds.get((rows, count), math.inf))
        for num_accepted in accepted:
            for position in range(min(num_accepted + 1, count)):
                self._tested[position] = _DECAY * self._tested[position] + 1
                self._accepted[position] = _DECAY * self._accepted[position] + (position < num_accepted)
        if count:
            self._draft_rounds += len(accepted)
            self._draft_tokens += len(accepted) + sum(accepted)
        else:
            self._plain_rounds += len(accepted)

    def gauges(self) -> dict[str, float]:
        return {
            "draft_rounds": self._draft_rounds,
            "draft_tokens": self._draft_tokens,
            "plain_rounds": self._plain_rounds,
            "acceptance_length": self._draft_tokens / max(1, self._draft_rounds),
        }
