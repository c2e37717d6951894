"""Who goes first: streams that await their first chunk, then whichever would run dry soonest. No tensors, no clock."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

#: A request that is not streamed ranks as a stream with this much audio in hand, so it yields but does not starve.
PATIENCE_SECONDS = 2.0
#: How far generation may run ahead of the listener.
LEAD_SECONDS = 30


@dataclass
class Playback:
    """A listener who plays whatever one stage passes on, at once. Each stage keeps its own, so none has to ask."""

    #: When the request next needs the stage.
    deadline: float
    is_stream: bool

    @classmethod
    def start(cls, now: float, is_stream: bool) -> Playback:
        return cls(-math.inf if is_stream else now + PATIENCE_SECONDS, is_stream)

    @property
    def has_started(self) -> bool:
        return self.deadline > -math.inf

    def served(self, now: float, audio_seconds: float) -> None:
        if not self.is_stream:
            self.deadline = now + PATIENCE_SECONDS
        elif audio_seconds:
            # A listener who ran dry has waited: that time is not owed twice.
            self.deadline = max(self.deadline, now) + audio_seconds


def most_urgent(ready: Mapping[str, Playback], count: int) -> list[str]:
    """Ties keep the mapping's order."""
    return sorted(ready, key=lambda name: ready[name].deadline)[:count]
