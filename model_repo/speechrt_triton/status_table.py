"""The health and load of Triton's Python processes, shared among them and with the launcher, if there is one."""

from __future__ import annotations

import fcntl
import math
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechrt.errors import ModelError
from speechrt.kv_cache.memory_plan import MemoryPlan

_ROWS = 32
_ROW = np.dtype(
    [
        ("name", "S64"),
        ("pid", "i8"),
        # Only a change in these two matters: `beat` advances while the process's threads run, and `progress` while
        # they finish steps.
        ("beat", "f8"),
        ("progress", "f8"),
        ("is_broken", "i8"),
        ("requests", "i8"),
        ("queue", "i8"),
        ("ceiling", "f8"),
        ("cache_seconds", "f8"),
        # A step's memory plan is in these three. Its `kv_slots` is 0 for None.
        ("has_plan", "i8"),
        ("cache_bytes", "i8"),
        ("kv_slots", "i8"),
    ]
)
_FREE_ROW = np.zeros((), _ROW)
_FREE_ROW["ceiling"] = np.inf
_LAYOUT = np.dtype([("is_draining", "i8"), ("secret", "S32"), ("rows", _ROW, _ROWS)])


@dataclass(frozen=True)
class Load:
    """The requests in progress in one front model or in all. Each field is also a column of the table."""

    requests: int = 0
    #: How many of the requests wait for their first audio.
    queue: int = 0
    #: The most requests beside which every stream keeps playing.
    ceiling: float = math.inf


class StatusTable:
    """A table in shared memory with a row for each process. Each row has one writer, and readers take no lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("r+b") as file:
            self._table = np.frombuffer(mmap.mmap(file.fileno(), 0), _LAYOUT)

    @classmethod
    def create(cls, path: Path) -> StatusTable:
        path.touch(0o600, exist_ok=False)
        path.write_bytes(_new_table())
        return cls(path)

    @classmethod
    def join_or_create(cls, path: Path, name: str) -> tuple[StatusTable, Any]:
        """Returns the table at `path`, which the first process to come creates, and this process's row in it."""
        while True:
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise ModelError(f"{path} belongs to another user; remove it, or start Triton again")
                fcntl.flock(file, fcntl.LOCK_EX)
                stat = os.fstat(file.fileno())
                if not stat.st_nlink:  # The last process left, and removed the table, while this one waited.
                    continue
                if not stat.st_size:
                    file.write(_new_table())
                table = cls(path)
                return table, table._claim(name)

    @property
    def secret(self) -> bytes:
        """The random bytes by which the steps recognise a message from a front model."""
        return bytes(self._table["secret"][0])

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def join(self, name: str) -> Any:
        """Claims the next free row for this process, and returns a writable view of it."""
        with self.locked():
            return self._claim(name)

    def leave(self) -> None:
        """Frees this process's row. The last process to leave removes the table."""
        with self.locked():
            self._free_rows(lambda pid: pid == os.getpid() or not _exists(pid))
            if not len(self.members()):
                self._path.unlink()

    def shared_plan(self, row: Any, make_plan: Callable[[], MemoryPlan]) -> MemoryPlan:
        """Returns the other steps' memory plan, or makes the first, since a later one would see less memory free."""
        with self.locked():
            if planned := [member for member in self.members() if member["has_plan"]]:
                plan = MemoryPlan(int(planned[0]["cache_bytes"]), int(planned[0]["kv_slots"]) or None)
            else:
                plan = make_plan()
            row["has_plan"], row["cache_bytes"], row["kv_slots"] = True, plan.cache_bytes, plan.kv_slots or 0
        return plan

    def members(self) -> NDArray[Any]:
        rows = self._table["rows"][0]
        return rows[rows["pid"] > 0]

    def load(self) -> Load:
        rows = self._table["rows"][0]
        return Load(int(rows["requests"].sum()), int(rows["queue"].sum()), float(rows["ceiling"].min()))

    def cache_seconds(self) -> float:
        """Returns how many seconds of audio the stages can cache."""
        return float(self._table["rows"]["cache_seconds"].sum())

    @property
    def is_draining(self) -> bool:
        return bool(self._table["is_draining"][0])

    def start_draining(self) -> None:
        self._table["is_draining"] = 1

    def _claim(self, name: str) -> Any:
        # A model that is loaded again after a crash must not inherit the load of its dead process.
        self._free_rows(lambda pid: not _exists(pid))
        rows = self._table["rows"][0]
        row = rows[np.flatnonzero(rows["pid"] == 0)[0]]
        row["name"], row["pid"] = name.encode(), os.getpid()
        return row

    def _free_rows(self, has_left: Callable[[int], bool]) -> None:
        rows = self._table["rows"][0]
        for index in np.flatnonzero(rows["pid"]):
            if has_left(int(rows["pid"][index])):
                rows[index] = _FREE_ROW


def _new_table() -> bytes:
    table = np.zeros(1, _LAYOUT)
    table["secret"], table["rows"] = secrets.token_hex(16).encode(), _FREE_ROW
    return table.tobytes()


def _exists(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()
