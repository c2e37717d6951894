"""The benchmark. It needs torch, numpy, safetensors and tokenizers only, so it runs on a bare GPU machine."""

from __future__ import annotations

import asyncio
import itertools
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Any

from speechrt.deployment import Deployment, family_module
from speechrt.engine import Engine
from speechrt.errors import InputError
from speechrt.request import MAX_CLIP_SECONDS, Request

_WARM_UP_SECONDS = 1.5
_MAX_SECONDS = 60


@dataclass(frozen=True)
class Workload:
    seconds: float = 4.0
    prompt_seconds: float = 3.0
    concurrency: int = 1

    def __post_init__(self) -> None:
        if not 0.1 <= self.seconds <= _MAX_SECONDS:
            raise InputError(f"--seconds is {self.seconds}; use 0.1 to {_MAX_SECONDS}, which is one segment")
        if not 0 <= self.prompt_seconds <= MAX_CLIP_SECONDS:
            raise InputError(f"--prompt-seconds is {self.prompt_seconds}; use 0 to {MAX_CLIP_SECONDS:g}")
        if self.concurrency < 1:
            raise InputError(f"--concurrency is {self.concurrency}; use 1 or more")


def measure(deployment: Deployment, workload: Workload) -> dict[str, Any]:
    """One short stream caches the voice. Then all streams start together, and are read as fast as they come."""
    make = family_module("speechrt", deployment.model.family, "bench_request").bench_request

    def requests(seconds: float, count: int) -> list[Request]:
        return [make(deployment.model, seconds, workload.prompt_seconds, seed) for seed in range(count)]

    with deployment.engine() as engine:
        asyncio.run(_listen(engine, requests(_WARM_UP_SECONDS, 1)))
        before = engine._gauges()
        streams = asyncio.run(_listen(engine, requests(workload.seconds, workload.concurrency)))
        after = engine._gauges()

    def gained(stage: str, name: str) -> float:
        return after[stage][name] - before[stage][name]

    waits = [[b - a for a, b in itertools.pairwise([0.0, *(at for at, _ in chunks)])] for chunks in streams]
    chunk_ms = [1000 * statistics.median(nth) for nth in zip(*waits, strict=False)]
    audio, wall = sum(seconds for chunks in streams for _, seconds in chunks), max(chunks[-1][0] for chunks in streams)
    return {
        "backend": engine.backend,
        "precision": engine.precision,
        "device": deployment.manifest.gpu or "cpu",
        "seeded": deployment.model.seeded,
        **asdict(workload),
        "audio_seconds": audio,
        "wall_seconds": wall,
        "times_real_time": audio / wall,
        "first_audio_ms": chunk_ms[0],
        "chunk_ms": chunk_ms,
        # The last chunk is of another length, so the 20th counts only if more follow.
        "chunk_20_over_chunk_2": chunk_ms[19] / chunk_ms[1] if len(chunk_ms) > 20 else None,
        "generated_frames": gained("flow", "generated_frames"),
        "solves_per_generated_frame": gained("flow", "solved_generated_frames") / gained("flow", "generated_frames"),
        "prompt_frames_solved_per_stream": gained("flow", "solved_prompt_frames") / workload.concurrency,
        "stage_seconds": {stage: gained(stage, "seconds") for stage in after},
        "largest_batch": {stage: gauges["largest_batch"] for stage, gauges in after.items()},
    }


def describe(report: dict[str, Any]) -> str:
    ratio = report["chunk_20_over_chunk_2"]
    lines = {
        "audio": "{audio_seconds:.2f} s in {wall_seconds:.2f} s, {times_real_time:.2f} times real time".format(
            **report
        ),
        "first audio": f"{report['first_audio_ms']:.0f} ms",
        "chunks": " ".join(f"{ms:.0f}" for ms in report["chunk_ms"]) + " ms",
        "20th / 2nd chunk": "needs --seconds 22 or more" if ratio is None else f"{ratio:.2f}",
        "flow": "{solves_per_generated_frame:.2f} solves per generated frame, "
        "and {prompt_frames_solved_per_stream:.0f} prompt frames per stream".format(**report),
        "stages": ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in report["stage_seconds"].items()),
    }
    return "\n".join(f"{name:18}{text}" for name, text in lines.items())


async def _listen(engine: Engine, requests: list[Request]) -> list[list[tuple[float, float]]]:
    """Per stream and chunk: when it came, and its seconds of audio."""
    started = time.perf_counter()

    async def read(request: Request) -> list[tuple[float, float]]:
        return [(time.perf_counter() - started, chunk.seconds) async for chunk in engine._submit(request)]

    return await asyncio.gather(*map(read, requests))
