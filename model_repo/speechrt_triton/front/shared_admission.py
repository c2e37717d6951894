"""Admission control across threads and front models."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from speechrt.errors import UnavailableError
from speechrt.request import Request
from speechrt_triton.front.admission import Admission, AdmittedRequest
from speechrt_triton.limits import Limits
from speechrt_triton.status_table import StatusTable


class SharedAdmission:
    """One front model's `Admission` behind a lock. The status table shares its load with the other front models."""

    def __init__(self, status_table: StatusTable, row: Any, limits: Limits) -> None:
        self.limits = limits
        self._status_table = status_table
        self._row = row
        self._admission = Admission(limits)
        self._lock = threading.Lock()

    @contextmanager
    def locked(self) -> Iterator[Admission]:
        """Yields the admission under its lock, and then publishes its load."""
        with self._lock:
            yield self._admission
            for name, value in vars(self._admission.load()).items():
                self._row[name] = value

    def admit(self, request: Request, goes_on: bool) -> AdmittedRequest:
        with self._status_table.locked(), self.locked() as admission:
            if self._status_table.is_draining and not goes_on:
                raise UnavailableError("the server is stopping; send the request to another")
            return admission.admit(request, self._status_table.load(), self._status_table.cache_seconds(), goes_on)

    def beat(self) -> None:
        """Advances this front model's heartbeat in the status table."""
        self._row["beat"] = self._row["progress"] = self._row["beat"] + 1
