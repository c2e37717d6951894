"""The benchmark in this process."""

from __future__ import annotations

import resource
import threading
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from speechrt.deployment import Deployment
from speechrt.engine import EngineCore
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.spec import model_family
from speechrt.speech import Speech
from speechrt_app.bench.figures import playback_figures, stage_figures
from speechrt_app.bench.workload import WARM_UP_SECONDS, Workload


def measure(deployment: Deployment, workload: Workload, baseline: bool = False) -> dict[str, Any]:
    """Runs the workload and returns its report. A baseline is eager, with one request at a time and no flow cache."""
    import torch

    from speechrt_app.bench.floor import floor_figures

    deployment = as_baseline(deployment) if baseline else deployment
    is_gpu = deployment.device.type == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    with closing(deployment.start(warm=True)) as engine:
        figures = measure_engine(engine, deployment.model, workload, one_at_a_time=baseline)
    report = {
        "backend": deployment.manifest.backend,
        "precision": deployment.manifest.precision,
        "stage_engines": {stage: deployment.context_of(stage).engines.name for stage in deployment.family.stages},
        "device": deployment.manifest.gpu or "cpu",
        "seeded": deployment.model.seeded,
        "baseline": baseline,
        **figures,
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if is_gpu else None,
    }
    return report | floor_figures(deployment, workload, report["wall_seconds"])


def as_baseline(deployment: Deployment) -> Deployment:
    return replace(deployment, options=replace(deployment.options, cache_bytes=0, eager=True))


def measure_engine(engine: EngineCore, model: ModelFolder, workload: Workload, one_at_a_time: bool) -> dict[str, Any]:
    """Returns the figures of playback and of the stages. One short stream caches the voice first."""
    bench_request = model_family(model.family).bench_request
    request = workload.in_segments(bench_request(model, workload.seconds, workload.prompt_seconds, 0))
    lock = threading.Lock() if one_at_a_time else nullcontext()

    def speak(seed: int) -> Iterator[Speech]:
        with lock, engine.submit(replace(request, seed=seed)) as stream:
            yield from stream

    short = bench_request(model, WARM_UP_SECONDS, workload.prompt_seconds, 0)
    list(engine.submit(workload.in_segments(short, warm_up=True)))
    before = engine.gauges()
    timelines = workload.run(speak)
    return playback_figures(workload, timelines) | stage_figures(before, engine.gauges(), workload.count)
