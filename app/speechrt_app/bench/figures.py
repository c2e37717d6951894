"""Computes a run's figures, and formats them as text. docs/performance.md defines them."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from typing import Any

import numpy as np

from speechrt_app.bench.workload import Workload
from speechrt_client.load_generator import Timeline

#: The stages' gauges, by stage and then by name.
Gauges = dict[str, dict[str, float]]


def playback_figures(workload: Workload, timelines: list[Timeline]) -> dict[str, Any]:
    waits = [np.diff([line.sent_at, *line.arrivals]) * 1000 for line in timelines]
    chunk_ms = [float(statistics.median(nth)) for nth in zip(*waits, strict=False)]
    audio = sum(sum(line.seconds) for line in timelines)
    wall = max(line.arrivals[-1] for line in timelines)
    stalls = [line.stalls() for line in timelines]
    return {
        **asdict(workload),
        "requests": workload.count,
        "audio_seconds": audio,
        "wall_seconds": wall,
        "times_real_time": audio / wall,
        "first_audio_ms": chunk_ms[0],
        "first_audio_p99_ms": float(np.percentile([wait[0] for wait in waits], 99, method="higher")),
        "underruns": sum(map(len, stalls)),
        "streams_with_underrun": sum(map(bool, stalls)),
        "worst_underrun_ms": 1000 * max(max(gaps, default=0.0) for gaps in stalls),
        "chunk_ms": chunk_ms,
        # The last chunk is of another length, so the 20th counts only if more follow.
        "chunk_20_over_chunk_2": chunk_ms[19] / chunk_ms[1] if len(chunk_ms) > 20 else None,
        "timelines": [asdict(line) for line in timelines],
    }


def stage_figures(before: Gauges, after: Gauges, requests: int) -> dict[str, Any]:
    """Returns the figures that follow from how much the stages' gauges rose during a run."""

    def gained(stage: str, name: str) -> float:
        return after[stage][name] - before[stage][name]

    gains = {name: gained(stage, name) for stage in after for name in after[stage]}
    figures: dict[str, Any] = {}
    if "draft_rounds" in gains:
        figures["acceptance_length"] = gains["draft_tokens"] / max(1, gains["draft_rounds"])
        figures["share_of_rounds_drafted"] = gains["draft_rounds"] / (gains["draft_rounds"] + gains["plain_rounds"])
    if "generated_frames" in gains:
        figures["generated_frames"] = gains["generated_frames"]
        figures["solves_per_generated_frame"] = gains["solved_generated_frames"] / gains["generated_frames"]
        figures["prompt_frames_solved_per_stream"] = gains["solved_prompt_frames"] / requests
    return figures | {
        "stage_seconds": {stage: gained(stage, "seconds") for stage in after},
        "largest_batch": {stage: gauges["largest_batch"] for stage, gauges in after.items()},
    }


def describe(report: dict[str, Any]) -> str:
    ratio = report["chunk_20_over_chunk_2"]
    lines = {
        "audio": "{audio_seconds:.2f} s in {wall_seconds:.2f} s, {times_real_time:.2f} times real time",
        "first audio": "{first_audio_ms:.0f} ms, p99 {first_audio_p99_ms:.0f} ms",
        "underruns": "{underruns} in {streams_with_underrun} of {requests} streams, up to {worst_underrun_ms:.0f} ms",
        "chunks": " ".join(f"{ms:.0f}" for ms in report["chunk_ms"]) + " ms",
        "20th / 2nd chunk": "needs --seconds 22 or more" if ratio is None else f"{ratio:.2f}",
    }
    if "generated_frames" in report:
        lines["flow"] = (
            "{solves_per_generated_frame:.2f} solves per generated frame, "
            "and {prompt_frames_solved_per_stream:.0f} prompt frames per stream"
        )
    if "stage_seconds" in report:
        lines["stages"] = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in report["stage_seconds"].items())
    if "acceptance_length" in report:
        lines["draft"] = "{acceptance_length:.2f} tokens a round, in {share_of_rounds_drafted:.0%} of the rounds"
    if "floor_seconds" in report:
        peaks = {"host": report["peak_memory_bytes"], "GPU": report["peak_gpu_bytes"]}
        lines["peak memory"] = ", ".join(f"{size / 1e9:.2f} GB {where}" for where, size in peaks.items() if size)
        rates = "".join(f"{rate:.0f} GFLOP/s in {dtype}, " for dtype, rate in report["machine_gflops"].items())
        lines["machine"] = rates + "{machine_gb_per_second:.1f} GB/s"
        lines["floor"] = "{floor_seconds:.2f} s"
        if report["wall_over_floor"] is not None:
            lines["floor"] += "; the run took {wall_over_floor:.2f} times that"
    return "\n".join(f"{name:18}{text.format_map(report)}" for name, text in lines.items())
