"""The health and load of Triton's Python processes, shared among them and with the launcher."""

from __future__ import annotations

import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    ]
)
_LAYOUT = np.dtype([("is_draining", "i8"), ("rows", _ROW, _ROWS)])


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
        table = np.zeros(1, _LAYOUT)
        table["rows"]["ceiling"] = np.inf
        path.touch(0o600, exist_ok=False)
        path.write_bytes(table.tobytes())
        return cls(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def join(self, name: str) -> Any:
        """Claims the next free row for this process, and returns a writable view of it."""
        with self.locked():
            row = self._table["rows"][0, len(self.members())]
            row["name"], row["pid"] = name.encode(), os.getpid()
        return row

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
