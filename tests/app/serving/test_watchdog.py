"""The watchdog on a fake clock, with real workers and a real status table."""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from speechrt.pipeline.messages import Message
from speechrt.pipeline.worker import Pipeline
from speechrt_app.serving.triton.watchdog import Watchdog
from speechrt_triton.status_table import StatusTable
from speechrt_triton.step.heartbeat import Heartbeat
from tests.runtime.pipeline.test_stage import Echo
from tests.support import eventually


@pytest.fixture
def watched(tmp_path):
    status_table = StatusTable.create(tmp_path / "status_table")
    server = SimpleNamespace(status_table=status_table, row=status_table.join("flow"), now=0.0)
    server.exit_status = lambda: None
    server.answers_ready = lambda: True
    server.watchdog = Watchdog(server, 60, lambda: server.now)
    return server


def first_fault(watched, *moving, step=1):
    for _ in range(200):
        watched.now += step
        for column in moving:
            watched.row[column] += 1
        if fault := watched.watchdog.fault():
            return fault, watched.now
    return None


def test_a_process_that_gets_on_is_left_alone(watched):
    assert first_fault(watched, "beat", "progress") is None


@pytest.mark.parametrize(("moving", "limit"), [([], 20), (["beat"], 60)])
def test_a_frozen_process_is_found_sooner_than_a_step_that_never_ends(watched, moving, limit):
    assert first_fault(watched, *moving) == (f"flow was stuck for {limit} s", limit + 4)


def test_a_pause_just_under_the_limit_is_no_fault_however_old_the_last_signs_of_life(watched):
    """An idle stage beats every 1.2 s at worst, and Triton is asked every 2 s."""
    watched.now = 2.0
    assert watched.watchdog.fault() is None
    watched.answers_ready = lambda: False
    assert first_fault(watched, step=(2 + 19.9) / 200) is None


def test_a_pause_of_the_whole_machine_is_no_stall(watched):
    assert watched.watchdog.fault() is None
    watched.now += 3600
    assert watched.watchdog.fault() is None


def test_a_triton_that_stops_answering(watched):
    watched.answers_ready = lambda: False
    assert first_fault(watched, "beat", "progress") == ("Triton gave no answer for 20 s", 23)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("fault", ["deadlock", "fruitless", "cuda", "thread"])
def test_what_a_stages_fault_shows_in_the_status_table(watched, fault):
    stage, release = Echo(), threading.Event()

    def run(batch):
        if fault == "cuda":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        release.wait(None if fault == "deadlock" else 0.001)
        return batch[0] if fault == "thread" else []

    def sink(messages):
        if fault == "thread":
            raise OSError("no shared memory")

    stage.run = run
    pipeline = Pipeline([[Echo()], [stage]], sink, nullcontext)
    row = watched.row
    heartbeat = Heartbeat(row, pipeline)
    try:
        eventually(lambda: row["beat"] and row["progress"])
        pipeline.submit(Message("a"))
        if fault in ("cuda", "thread"):
            eventually(lambda: watched.watchdog.fault() == "flow can no longer run")
        else:
            seen = []
            for _ in range(2):
                ticks = pipeline.workers[0].progress + 2
                eventually(lambda: pipeline.workers[0].progress > ticks)  # noqa: B023
                seen.append((row["beat"], row["progress"]))
            assert (seen[1][0] > seen[0][0], seen[1][1] > seen[0][1]) == (fault == "fruitless", False)
    finally:
        release.set()
        heartbeat.close()
        pipeline.close()


def test_a_row_whose_process_is_gone(watched):
    os.waitpid(pid := os.posix_spawnp("true", ["true"], {}), 0)
    watched.row["pid"] = pid
    assert watched.watchdog.fault() == "flow died"
