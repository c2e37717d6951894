"""Routes more text to the live request that it continues."""

from __future__ import annotations

import threading
from collections.abc import Callable

from speechrt.errors import InputError
from speechrt.messages import AppendText, Control, EndText
from speechrt.stage import RecentIds
from speechrt_client.contract import MoreText


class LiveInput:
    """Holds text back until the stages know the request, since they drop what comes before."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._waiting: list[MoreText] = []
        self._route: tuple[str, Callable[[Control], None]] | None = None

    def add(self, more: MoreText) -> None:
        with self._lock:
            self._waiting.append(more)
            self._flush()

    def connect(self, request_id: str, send: Callable[[Control], None]) -> None:
        with self._lock:
            self._route = request_id, send
            self._flush()

    def _flush(self) -> None:
        while self._route and self._waiting:
            (request_id, send), more = self._route, self._waiting.pop(0)
            if more.text:
                send(AppendText(request_id, more.text))
            if more.is_last:
                send(EndText(request_id))


class LiveRequests:
    """By the id that the caller gave the first Triton request."""

    def __init__(self) -> None:
        self._open: dict[str, LiveInput] = {}
        self._ended = RecentIds()

    def open(self, name: str) -> LiveInput:
        if not name or name in self._open:
            raise InputError("a live request needs a request id of its own; use a UUID")
        return self._open.setdefault(name, LiveInput(name))

    def add(self, more: MoreText) -> None:
        """Text may cross its request's failure on the wire, which is no second error."""
        if live := self._open.get(more.continues):
            live.add(more)
        elif more.continues not in self._ended:
            raise InputError("`continues` names no live request; give the id of one that was sent with `live`")

    def close(self, live: LiveInput) -> None:
        self._ended.add(live.name)
        del self._open[live.name]
