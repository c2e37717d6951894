"""Finds a dead or stuck part of Triton, whose own health routes stay green."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from speechrt_app.serving.triton.server import TritonServer

#: How long a process, or a stage's thread, may do nothing at all.
_FROZEN_SECONDS = 20.0
_ASK_EVERY_SECONDS = 2.0
#: Of the time between two looks. A pause of the whole machine must not count as a stall.
_MOST_COUNTED_SECONDS = 2.5


class Watchdog:
    def __init__(self, server: TritonServer, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._server, self._stall_seconds, self._clock = server, stall_seconds, clock
        self._looked_at, self._watched = clock(), 0.0
        self._asked_at = self._answered_at = 0.0
        self._changes: dict[tuple[int, str], tuple[float, float]] = {}

    def fault(self) -> str | None:
        """Call it several times a second."""
        now, frozen = self._clock(), min(_FROZEN_SECONDS, self._stall_seconds)
        self._looked_at, self._watched = now, self._watched + min(now - self._looked_at, _MOST_COUNTED_SECONDS)
        if (status := self._server.exit_status()) is not None:
            return f"Triton stopped with status {status}"
        for row in self._server.status_table.members():
            name, pid = row["name"].decode(), int(row["pid"])
            if not is_running(pid):
                return f"{name} died"
            if row["is_broken"]:
                return f"{name} can no longer run"
            for figure, limit in (("beat", frozen), ("progress", self._stall_seconds)):
                if self._seconds_unchanged((pid, figure), row[figure]) > limit:
                    return f"{name} was stuck for {limit:g} s"
        if self._watched - self._answered_at > frozen:
            return f"Triton gave no answer for {frozen:g} s"
        if self._watched - self._asked_at >= min(_ASK_EVERY_SECONDS, frozen / 4):
            self._asked_at = self._watched
            self._answered_at = self._watched if self._server.answers_ready() else self._answered_at
        return None

    def _seconds_unchanged(self, key: tuple[int, str], value: float) -> float:
        if key not in self._changes or self._changes[key][0] != value:
            self._changes[key] = value, self._watched
        return self._watched - self._changes[key][1]


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False
