"""How many tokens to propose: as many as give the most tokens per second, by measurement. No tensors, no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

#: Of the rounds of each batch size, this one tries another count, since costs and acceptance change.
_EXPLORE_EVERY = 32
#: The weight that each tested proposal leaves to those before it.
_MEMORY = 0.99
#: A cost follows a faster round at once and a slower one by this factor, so that one hiccup decides nothing.
_RISE = 1.05


class ProposalPolicy:
    def __init__(self, most: int) -> None:
        self.counts = sorted({count for count in (0, 1, 2, 4, most) if count <= most})
        self._seconds: dict[tuple[int, int], float] = {}
        self._rounds: Counter[int] = Counter()
        #: By position: proposals that were tested, and that stood. Each starts as a success, so that it is tried.
        self._tested, self._stood = [1.0] * most, [1.0] * most
        #: Of single sequences: rounds with proposals, the tokens that they gave, and rounds without.
        self.speculated = self.tokens = self.plain = 0

    def choose(self, rows: int) -> int:
        self._rounds[rows] += 1
        if untried := [count for count in self.counts if (rows, count) not in self._seconds]:
            return untried[-1]
        turn, rest = divmod(self._rounds[rows], _EXPLORE_EVERY)
        if not rest:
            return self.counts[turn % len(self.counts)]
        chances = (stood / tested for stood, tested in zip(self._stood, self._tested, strict=True))
        expected = list(accumulate(accumulate(chances, mul, initial=1.0)))
        return max(self.counts, key=lambda count: expected[count] / self._seconds[rows, count])

    def note(self, rows: int, count: int, seconds: float, accepted: Sequence[int]) -> None:
        self._seconds[rows, count] = min(seconds, _RISE * self._seconds.get((rows, count), math.inf))
        for own in accepted:
            for position in range(min(own + 1, count)):
                self._tested[position] = _MEMORY * self._tested[position] + 1
                self._stood[position] = _MEMORY * self._stood[position] + (position < own)
        if count:
            self.speculated, self.tokens = self.speculated + len(accepted), self.tokens + len(accepted) + sum(accepted)
        else:
            self.plain += len(accepted)

    def gauges(self) -> dict[str, float]:
        return {
            "draft_rounds": self.speculated,
            "draft_tokens": self.tokens,
            "plain_rounds": self.plain,
            "acceptance_length": self.tokens / max(1, self.speculated),
        }
