"""Keeps Triton running, and lets its requests finish before it stops."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable

from speechrt.errors import ModelError, SynthesisError
from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.metrics import Metrics
from speechrt_app.serving.triton.server import START_SECONDS, TritonServer
from speechrt_app.serving.triton.stub_health import vouching_for
from speechrt_app.serving.triton.watchdog import Watchdog
from speechrt_triton.limits import Limits

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
#: This pause lets the gateway connect after a start, and lets the last audio leave before a stop.
_SETTLE_SECONDS = 0.3
_PAUSES_BETWEEN_STARTS = (1, 2, 5, 10, 30)
#: A step of the supervisor may overrun by this long before liveness fails. It covers the stop of a Triton.
_SLACK_SECONDS = 30


class Supervisor:
    """Restarts Triton after a fault, and drains its requests on a signal.

    Any fault restarts all of Triton, because every request needs every stage, and because callers learn of a dead
    stage only when their connections close.
    """

    def __init__(self, server: TritonServer, limits: Limits, status: ServerStatus, metrics: Metrics) -> None:
        self._server, self._limits, self._status, self._metrics = server, limits, status, metrics

    def run(self, announce: Callable[[], None]) -> None:
        """Serves until a signal, which comes as `KeyboardInterrupt`. It calls `announce` when Triton is first ready.

        A failed restart is tried again after a growing pause. A failed first start is not, since a retry would do no
        better.
        """
        failed_starts = 0
        while True:
            self._expect_progress_in(START_SECONDS)
            try:
                with self._server, vouching_for(self._server.stub_pids()):
                    failed_starts = 0
                    if not self._serve(announce):
                        return
            except ModelError as error:
                if self._status.phase == "starting":
                    raise
                if failed_starts == len(_PAUSES_BETWEEN_STARTS):
                    raise SynthesisError(f"gave up restarting after {failed_starts + 1} tries: {error}") from None
                log.error("%s", error)
                self._sleep(_PAUSES_BETWEEN_STARTS[failed_starts])
                failed_starts += 1

    def _serve(self, announce: Callable[[], None]) -> bool:
        """Watches a running Triton. Returns True after a fault, and False after a signal and its drain."""
        watchdog = Watchdog(self._server, self._limits.stall_seconds)
        self._sleep(_SETTLE_SECONDS)
        try:
            is_first = self._status.phase == "starting"
            self._status.phase = "ready"
            if is_first:
                announce()
            log.info("ready")
            while not (fault := watchdog.fault()):
                self._metrics.load = self._server.status_table.load()
                self._sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._drain(watchdog)
            return False
        self._status.phase = "restarting"
        log.error("%s, so Triton is restarted", fault)
        self._metrics.restarted()
        return True

    def _drain(self, watchdog: Watchdog) -> None:
        # A second SIGTERM or SIGHUP must not cut the drain short: `make` passes on a signal that its group has had.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        status_table = self._server.status_table
        give_up_at = time.monotonic() + self._limits.drain_seconds
        self._status.phase = "draining"
        # A frozen front model may hold the table's lock, so the drain takes none. A request that is admitted in this
        # instant is still seen, because the server has to stay idle for a while.
        status_table.start_draining()
        log.info("finishing %d requests before stopping; Ctrl-C stops at once", status_table.load().requests)
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _SETTLE_SECONDS:
            self._sleep(_POLL_SECONDS)
            self._metrics.load = status_table.load()
            if not (self._metrics.load.requests or self._status.unfinished):
                continue
            busy_at = time.monotonic()
            fault = watchdog.fault()
            if fault or busy_at > give_up_at:
                log.error("%s, so requests in progress are cut", fault or "--drain-seconds have passed")
                return

    def _sleep(self, seconds: float) -> None:
        self._expect_progress_in(seconds)
        time.sleep(seconds)

    def _expect_progress_in(self, seconds: float) -> None:
        """Keeps the liveness probe passing for a step that takes at most this long."""
        self._status.supervised_until = time.monotonic() + seconds + _SLACK_SECONDS
