import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from speechrt import Speech
from speechrt_app.serving.triton.watchdog import is_running
from tests.helpers.serving import STAGES
from tests.support import FULL, eventually
from tests.trials.callers import STREAMING, UNARY, Cut, assert_is, assert_survives_a_pause, raw
from tests.trials.harness import SENTENCE, figure

LOST = 'speechrt_requests_total{outcome="lost"}'
VICTIMS = [*(f"cosyvoice3_{stage}" for stage in STAGES), "cosyvoice3"]


def failure_time(chunks):
    with pytest.raises(Cut):
        for _ in chunks:
            pass
    return time.monotonic()


@pytest.mark.parametrize("victim", VICTIMS if FULL else ["cosyvoice3_flow"])
def test_a_killed_stage_fails_every_caller_and_comes_back(server, oracle, victim):
    waits, recoveries = [], []
    for _ in range(10 if FULL and victim != "cosyvoice3" else 1):
        before, processes, regions = server.metrics(), server.processes(), server.shared_memory()
        with ThreadPoolExecutor(8) as threads:
            streams = [call(server, SENTENCE * 30) for call in STREAMING]
            assert all(threads.map(next, streams))
            ends = threads.map(failure_time, streams + [call(server, SENTENCE * 30) for call in UNARY])
            eventually(lambda: server.metrics()["speechrt_open_requests"] == 7)
            killed_at = time.monotonic()
            os.kill(server.process_of(victim), signal.SIGKILL)
            waits += [end - killed_at for end in ends]
        assert not server.is_ready() and server.ask("GET", "/health/live")[0] == 200
        with server.speech("Hi.") as refusal:
            assert (refusal.status, refusal.headers["retry-after"]) == (503, "2")
        eventually(server.is_ready, 180)
        recoveries.append(time.monotonic() - killed_at)
        assert_is(raw(server, "Hi."), Speech.join(oracle.stream("Hi.", voice="low", seed=0)))
        after = server.metrics()
        assert [after[name] - before[name] for name in ("speechrt_restarts_total", LOST)] == [1, 7]
        assert regions and not any(map(is_running, processes)) and not any(region.exists() for region in regions)
    assert any(line["message"].startswith(f"{victim} died") for line in server.log())
    figure(f"{victim} killed: seconds until the last of {len(waits)} callers knew", max(waits), 5)
    print(f"ready again after {min(recoveries):.1f} to {max(recoveries):.1f} s")


@pytest.mark.parametrize("victim", [*VICTIMS, "cosyvoice3_offline", "tritonserver"] if FULL else ["cosyvoice3_flow"])
def test_a_pause_costs_only_its_delay(server, oracle, victim):
    pid = server.processes()[1] if victim == "tritonserver" else server.process_of(victim)
    for seconds in (3, 19.5) if FULL else (2.5,):
        assert_survives_a_pause(server, oracle, pid, seconds)


@pytest.mark.skipif(not FULL, reason="it restarts Triton; test_serve.py has the rule")
def test_a_restart_does_not_wait_for_a_frozen_reaper(server):
    processes, regions = server.processes(), server.shared_memory()
    os.kill(processes[0], signal.SIGSTOP)
    os.kill(server.process_of("cosyvoice3_flow"), signal.SIGKILL)
    eventually(lambda: not any(map(is_running, processes)), 30)
    eventually(server.is_ready, 180)
    assert list(raw(server, "Hi.")) and not any(region.exists() for region in regions)


@pytest.mark.skipif(not FULL, reason="it waits 20 s; test_watchdog.py has the rule")
def test_a_frozen_stage_fails_its_callers_and_is_replaced(server):
    stream = raw(server, SENTENCE * 30)
    next(stream)
    os.kill(pid := server.process_of("cosyvoice3_flow"), signal.SIGSTOP)
    frozen_at = time.monotonic()
    figure("a stage frozen: seconds until its caller knew", failure_time(stream) - frozen_at, 25)
    eventually(lambda: not is_running(pid), 30)
    eventually(server.is_ready, 180)
    assert list(raw(server, "Hi."))
