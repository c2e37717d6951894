"""Carries a batch's rows through a restart of its server."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from speechrt.errors import BusyError, DeadlineError, SynthesisError, UnavailableError

log = logging.getLogger(__name__)

Result = TypeVar("Result")
#: The pause between attempts is drawn from this range, so that the rows do not all come back together.
_PAUSE_SECONDS = (0.5, 1.5)
#: Connecting takes at most this long. A longer attempt reached the server, so the rest of its time was not waiting.
_CONNECT_SECONDS = 60
#: Failures that follow each other this closely are one outage, which gets one warning.
_OUTAGE_GAP_SECONDS = 5


class ServerWait:
    """Repeats a row while its server is away, for up to `seconds`.

    Once one row has waited in vain, the others fail without an attempt, so the whole batch waits only once.
    """

    def __init__(self, seconds: float, stopped: threading.Event) -> None:
        self._seconds = seconds
        self._stopped = stopped
        self._last_outage_at = -math.inf
        self._reason_to_give_up: str | None = None

    def run(self, attempt: Callable[[], Result]) -> Result:
        """Returns the result of the first attempt that succeeds.

        A fault that restarts the server also fails the requests in progress, with errors of any wording. Such an
        error is therefore the row's own only if it comes twice in a row.
        """
        if not self._seconds:
            return attempt()
        waited_seconds = 0.0
        is_repeat = has_failed = False
        while self._reason_to_give_up is None:
            started_at = time.monotonic()
            try:
                return attempt()
            except (BusyError, DeadlineError):
                raise
            except SynthesisError as error:
                is_away = isinstance(error, UnavailableError)
                if self._stopped.is_set() or (has_failed and not is_away):
                    raise
                has_failed = not is_away
                if is_repeat:
                    waited_seconds += min(time.monotonic() - started_at, _CONNECT_SECONDS)
                if is_away:
                    self._note_outage(error, waited_seconds)
                pause = random.uniform(*_PAUSE_SECONDS)
                if self._stopped.wait(pause):
                    raise
                waited_seconds += pause
                is_repeat = True
        raise UnavailableError(self._reason_to_give_up)

    def _note_outage(self, error: SynthesisError, waited_seconds: float) -> None:
        earlier, self._last_outage_at = self._last_outage_at, time.monotonic()
        if waited_seconds >= self._seconds:
            self._reason_to_give_up = f"gave up on the server after {self._seconds:g} s: {error}"
        elif self._last_outage_at - earlier > _OUTAGE_GAP_SECONDS:
            log.warning("waiting up to %g s for the server: %s", self._seconds, error)
