"""The benchmark against a server."""

from __future__ import annotations

import http.client
import re
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from speechrt.errors import InputError
from speechrt.models.registry import FAMILIES
from speechrt.request import BENCH_TEXT, Request, Voice
from speechrt.speech import Speech
from speechrt_app.bench.figures import Gauges, playback_figures, stage_figures
from speechrt_app.bench.workload import Workload
from speechrt_client.contract import STREAM_SUFFIX
from speechrt_client.grpc_client import GrpcTransport
from speechrt_client.wire_errors import unreachable

_CLIP_RATE = 16_000
_WARM_UP_TOKENS = 38
#: The wait before reading gauges is twice the period at which a server publishes them.
_SETTLE_SECONDS = 0.4
_GAUGE = re.compile(r'speechrt_stage_(\w+)\{(?:model="([\w-]+)",)?stage="(\w+)"\} (\S+)')


def measure_server(url: str, metrics: str | None, workload: Workload, model: str | None = None) -> dict[str, Any]:
    """Runs the workload over gRPC and returns its report.

    One short stream goes first. It caches a made-up clip, and shows how long the server's speech tokens are.
    """
    noise = np.random.default_rng(0).normal(0, 0.05, round(workload.prompt_seconds * _CLIP_RATE))
    voice = Voice(noise.astype(np.float32), _CLIP_RATE, BENCH_TEXT) if len(noise) else None
    short = Request(BENCH_TEXT, voice, seed=0, normalize=False, stream=True, trace=True, exact_tokens=_WARM_UP_TOKENS)
    client = GrpcTransport(url, model)
    try:
        speech = Speech.join(client.submit(workload.in_segments(short, warm_up=True)))
    except InputError:  # not every model clones
        short = replace(short, voice=None)
        speech = Speech.join(client.submit(workload.in_segments(short, warm_up=True)))
    assert speech.speech_tokens is not None
    tokens = max(1, round(workload.seconds * (len(speech.speech_tokens) or _WARM_UP_TOKENS) / speech.seconds))
    request = workload.in_segments(replace(short, trace=False, exact_tokens=tokens))

    before = _gauges(metrics, model) if metrics else {}
    timelines = workload.run(lambda seed: client.submit(replace(request, seed=seed)))
    stages = stage_figures(before, _gauges(metrics, model), workload.count) if metrics else {}
    return {"url": url, **playback_figures(workload, timelines), **stages}


def _gauges(address: str, model: str | None) -> Gauges:
    """Returns the stages' gauges. In a user's own Triton they have a label for the model, which has to match."""
    time.sleep(_SETTLE_SECONDS)
    try:
        with closing(http.client.HTTPConnection(address.removeprefix("http://"), timeout=10)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode(errors="replace")
    except (OSError, http.client.HTTPException):
        text = ""
    gauges: Gauges = {}
    wanted = [model.removesuffix(STREAM_SUFFIX)] if model else FAMILIES
    for name, label, stage, value in _GAUGE.findall(text):
        if not label or label in wanted:
            gauges.setdefault(stage, {})[name] = float(value)
    if not gauges:
        raise unreachable(address, "metrics")
    return gauges
