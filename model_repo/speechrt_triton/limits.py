"""The limits of one server."""

from __future__ import annotations

from dataclasses import dataclass

#: `deadline_seconds` is for this much text, and grows in proportion with more.
DEADLINE_CHARACTERS = 4096
_MAY_BE_ZERO = ("min_pace", "max_voices", "drain_seconds")


@dataclass(frozen=True)
class Limits:
    """How much a server admits and how long it waits. Each field is a flag, which docs/production.md explains."""

    max_requests: int = 128
    max_queue: int = 64
    min_pace: float = 1.2
    max_characters: int = 1_000_000
    max_buffered_characters: int = 20_000
    max_voices: int = 1000
    max_connections: int = 512
    deadline_seconds: float = 1800
    idle_seconds: float = 300
    stall_seconds: float = 60
    drain_seconds: float = 120

    @classmethod
    def default(cls, on_gpu: bool) -> Limits:
        """Returns the defaults. A CPU admits less and waits longer, since a full-size segment takes it minutes."""
        slow = cls(max_requests=16, max_queue=16, deadline_seconds=14_400, idle_seconds=1800, stall_seconds=1800)
        return cls() if on_gpu else slow


def least_value(limit: str) -> int:
    return 0 if limit in _MAY_BE_ZERO else 1
