"""What each phase runs. A part is a function that takes `report`, and calls it with its figures as they come."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from speechrt_app.bench import Workload
from speechrt_app.bench.local import as_baseline, measure_engine
from speechrt_app.checkup import check_every_path
from speechrt_app.loading import converted
from tests.gpu.phases.fallbacks import no_fallback
from tests.gpu.phases.processes import engine_of_processes
from tests.helpers import stage_calls
from tests.helpers.drawn_models import drawn_deployment

#: Trained weights are expected to need about this many blocks' queries and keys in FP32.
_PRECISIONS = {"plain": 0, "9 blocks promoted": 9}
_CALLS = {
    "llm": {"4 LLM steps": stage_calls.llm_burst, "LLM prefill": stage_calls.llm_prefill},
    "flow": {"flow block": stage_calls.flow_block},
    "vocoder": {"vocoder chunk": stage_calls.vocoder_chunk},
}
_TIMED_CALLS = 5


def phases(folder, model, is_tiny):
    """Gives each phase's parts by name, in order."""
    suffix, steps, seconds = ("-tiny", 2, 1) if is_tiny else ("", None, 5)
    one, several, many = (1, 2, 3) if is_tiny else (1, 16, 64)

    def drawn(family, **options):
        return partial(_drawn, f"random:{family}{suffix}", steps=steps, **options)

    def loads(*counts, rounds=1 if is_tiny else 4):
        return {f"{n} streams": Workload(seconds, seconds, n, rounds * n) for n in counts}

    times, streams = {}, {}
    for name, blocks in _PRECISIONS.items():
        make = drawn("cosyvoice3", promoted_blocks=blocks)
        stages = ["flow"] if blocks else list(_CALLS)
        times[name] = partial(_stage_times, make, stages, (one, several), folder / f"profile-{blocks}")
        streams[f"{name}, one process"] = partial(_streams, make, loads(one, several, many))
        streams[f"{name}, three processes"] = partial(_streams_in_processes, make, loads(one, several, many))
    streams["baseline"] = partial(_streams, drawn("cosyvoice3"), loads(one, several, rounds=1), is_baseline=True)
    return {
        "profile": times,
        "streams": streams,
        "tests": {path.stem: partial(_tests, path) for path in sorted(Path(__file__).parents[1].glob("test_*.py"))},
        "families": {
            family: partial(_streams, drawn(family), loads(one, several, rounds=1 if is_tiny else 2))
            for family in ("cosyvoice2", "vibevoice", "voxcpm2")
        },
        "doctor": {"every path": partial(_doctor, model or f"random:cosyvoice3{suffix}")},
    }


def _drawn(name, **options):
    return drawn_deployment(name, Path(tempfile.mkdtemp(prefix="speechrt-drawn-")), **options)


def _stage_times(make_deployment, stage_names, stream_counts, stem, report):
    """`wall_ms` is a whole call of the stage, and `gpu_ms` the sum of its kernels' times under the profiler."""
    with no_fallback():
        deployment, tables = stage_calls.with_memory_plan(make_deployment()), []
        report(device=deployment.manifest.gpu, torch=torch.__version__)
        for stage_name in stage_names:
            stage = deployment.load_stage(stage_name)
            for (name, call), streams in ((item, n) for item in _CALLS[stage_name].items() for n in stream_counts):
                with call(stage, deployment, streams) as run:
                    wall_ms, trace = _timed(run)
                events, title = trace.key_averages(), f"{name}, {streams} streams"
                kernels = [event for event in events if event.device_type.name == "CUDA"]
                report(**{title: {"wall_ms": wall_ms, "gpu_ms": sum(e.self_device_time_total for e in kernels) / 1000}})
                tables.append(f"{title}\n{events.table('self_device_time_total', 25, max_name_column_width=90)}")
                stem.with_suffix(".txt").write_text("\n\n".join(tables))
                if stage_name == "flow":  # the last and largest batch stays
                    trace.export_chrome_trace(str(stem.with_suffix(".json.gz")))


def _timed(run):
    """Every call ends by reading its result, so the host's clock covers the device's work."""
    run()
    times = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - started))
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * bool(torch.version.cuda)]) as trace:
        run()
    return statistics.median(times), trace


def _streams(make_deployment, workloads, report, is_baseline=False):
    with no_fallback():
        deployment = as_baseline(make_deployment()) if is_baseline else make_deployment()
        report(device=deployment.manifest.gpu)
        _measure(deployment.start(warm=True), deployment.model, workloads, report, is_baseline)


def _streams_in_processes(make_deployment, workloads, report):
    engine, model = engine_of_processes(make_deployment)
    _measure(engine, model, workloads, report, is_baseline=False)
    assert not any(process.exitcode for process in engine._pipeline.processes), "a stage's process failed"


def _measure(engine, model, workloads, report, is_baseline):
    with closing(engine):
        for name, workload in workloads.items():
            figures = measure_engine(engine, model, workload, is_baseline)
            del figures["timelines"]
            report(**{name: figures})


def _tests(path, report):
    """The tests bring their own pretend device where there is no GPU."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=5", str(path)]
    status = subprocess.run(command, env=os.environ | {"PYTHONUNBUFFERED": "1"}).returncode
    is_filtered_out = status == pytest.ExitCode.NO_TESTS_COLLECTED and "PYTEST_ADDOPTS" in os.environ
    assert status == pytest.ExitCode.OK or is_filtered_out, f"pytest ended with {status}"


def _doctor(model, report):
    table, failed = check_every_path(converted(model))
    report(table=table.splitlines())
    assert not failed, failed
