"""Finds a dead or stuck process of Triton, which Triton's health routes do not report."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from speechrt_app.serving.triton.server import TritonServer

#: A process, or a stage's thread, that does nothing at all for this long is frozen.
_FROZEN_SECONDS = 20.0
_ASK_EVERY_SECONDS = 2.0
#: The last sign of life may precede a pause by this long, so a silence may exceed its limit by as much.
_GRACE_SECONDS = 2.5
#: At most this much time is counted between two checks, so that a pause of the whole machine is not a stall.
_MAX_COUNTED_SECONDS = 2.5


class Watchdog:
    """Checks Triton's exit status, its readiness route, and each process's heartbeat in the status table."""

    def __init__(self, server: TritonServer, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._server, self._stall_seconds, self._clock = server, stall_seconds, clock
        self._checked_at = clock()
        #: `_watched` is the time counted so far. The other two times, and those in `_changes`, are readings of it.
        self._watched = self._asked_at = self._answered_at = 0.0
        #: Maps (pid, column) to the column's last value, and the time at which it took that value.
        self._changes: dict[tuple[int, str], tuple[float, float]] = {}

    def fault(self) -> str | None:
        """Returns a description of what is wrong, or None. It has to be called several times a second."""
        now = self._clock()
        self._watched += min(now - self._checked_at, _MAX_COUNTED_SECONDS)
        self._checked_at = now
        frozen = min(_FROZEN_SECONDS, self._stall_seconds)
        if (status := self._server.exit_status()) is not None:
            return f"Triton stopped with status {status}"
        for row in self._server.status_table.members():
            name, pid = row["name"].decode(), int(row["pid"])
            if not is_running(pid):
                return f"{name} died"
            if row["is_broken"]:
                return f"{name} can no longer run"
            for column, limit in (("beat", frozen), ("progress", self._stall_seconds)):
                if self._seconds_unchanged((pid, column), row[column]) > limit + _GRACE_SECONDS:
                    return f"{name} was stuck for {limit:g} s"
        if self._watched - self._answered_at > frozen + _GRACE_SECONDS:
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
