"""The real supervisor under `speechrt serve`, with a stand-in for a Triton that dies and fails to start."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from speechrt import ModelError
from speechrt.errors import UnavailableError
from speechrt_app import server_status
from speechrt_app.commands import serve
from speechrt_app.gateway.routes import health
from speechrt_app.server_status import ServerStatus
from speechrt_app.serving import supervisor
from speechrt_app.serving.metrics import Metrics
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import START_SECONDS
from speechrt_triton.limits import Limits
from speechrt_triton.status_table import StatusTable

DIES, FAILS = "starts and then dies", "fails to start"


class FaultyTriton:
    """Each start takes the next of `outcomes`."""

    def __init__(self, outcomes):
        self.outcomes = list(outcomes)

    def __enter__(self):
        assert self.outcomes, "the supervisor tried once too often"
        if self.outcomes.pop(0) == FAILS:
            raise ModelError("Triton did not start: no GPU")

    def __exit__(self, *exception):
        pass

    def stub_pids(self):
        return []

    def exit_status(self):
        return 137


@pytest.fixture
def supervise(speechrt, monkeypatch):
    """Runs the command through these starts. Returns its exit code, its last error line and the pauses it took."""

    def run(*outcomes):
        triton = FaultyTriton(outcomes)
        status = ServerStatus()
        pauses = []
        monkeypatch.setattr(supervisor, "_SETTLE_SECONDS", 0)
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic))
        watching = supervisor.Supervisor(triton, Limits(), status, Metrics(status, Addresses.unused()))
        monkeypatch.setattr(serve, "run", lambda args: watching.run(announce=lambda: print("announced")))
        code, out, errors = speechrt("serve", "--model", "unused")
        assert not triton.outcomes and out.count("announced") == (DIES in outcomes)
        return code, errors.splitlines()[-1], [seconds for seconds in pauses if seconds]

    return run


def test_it_gives_up_after_six_failed_restarts_with_growing_pauses(supervise):
    code, error, pauses = supervise(DIES, *[FAILS] * 6)
    assert (code, error) == (1, "error: gave up restarting after 6 tries: Triton did not start: no GPU")
    assert pauses == [1, 2, 5, 10, 30]


def test_only_failures_in_a_row_count(supervise):
    code, _, pauses = supervise(DIES, FAILS, FAILS, DIES, *[FAILS] * 6)
    assert (code, pauses) == (1, [1, 2, 1, 2, 5, 10, 30])


def test_a_failed_first_start_is_not_tried_again(supervise):
    assert supervise(FAILS) == (2, "error: Triton did not start: no GPU", [])


def test_liveness_outlasts_a_slow_start_but_not_a_stop_that_hangs(monkeypatch):
    status, verdicts = ServerStatus(), []

    def probe(*seconds_later):
        for seconds in seconds_later:
            now = time.monotonic() + seconds
            monkeypatch.setattr(server_status, "time", SimpleNamespace(monotonic=lambda now=now: now))
            try:
                asyncio.run(health.live(SimpleNamespace(status=status)))
                verdicts.append("live")
            except UnavailableError:
                verdicts.append("stuck")

    class SlowTriton(FaultyTriton):
        def __enter__(self):
            probe(START_SECONDS, START_SECONDS + 60)

        def __exit__(self, *exception):
            probe(15, 60)
            raise KeyboardInterrupt

    watching = supervisor.Supervisor(SlowTriton([]), Limits(), status, Metrics(status, Addresses.unused()))
    with pytest.raises(KeyboardInterrupt):
        watching.run(announce=lambda: None)
    assert verdicts == ["live", "stuck", "live", "stuck"]


def test_a_drain_does_not_wait_for_a_lock_that_a_frozen_process_holds(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    triton, status = FaultyTriton([DIES]), ServerStatus()
    triton.status_table = StatusTable.create(tmp_path / "status_table")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    watching = supervisor.Supervisor(triton, Limits(), status, Metrics(status, Addresses.unused()))
    with ThreadPoolExecutor(1) as thread, triton.status_table.locked():
        thread.submit(watching.run, announce=interrupt).result(30)
    assert triton.status_table.is_draining
