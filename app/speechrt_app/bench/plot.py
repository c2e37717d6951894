"""Draws a run as a chart of each request's wait, playback and underruns."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from speechrt_client.load_generator import Timeline

_COLOURS = {"waiting for first audio": "#bbbbbb", "playing": "#4477aa", "underrun": "#ee6677"}


def save_plot(report: dict[str, Any], path: Path) -> None:
    waiting, playing, underrun = _COLOURS.values()
    figure = Figure((9, min(12, 2.5 + 0.15 * report["requests"])), layout="constrained")
    axes = figure.subplots()
    for row, line in enumerate((Timeline(**fields) for fields in report["timelines"]), 1):
        starts = line.play_times()
        band = (row - 0.4, 0.8)
        axes.broken_barh([(line.sent_at, starts[0] - line.sent_at)], band, color=waiting)
        axes.broken_barh([(starts[0], starts[-1] - starts[0])], band, color=underrun, linewidth=0)
        axes.broken_barh(list(zip(starts, line.seconds, strict=True)), band, color=playing)
        axes.plot(line.arrivals, [row] * len(starts), "k|")
    title = (
        "{times_real_time:.2f} times real time; first audio {first_audio_ms:.0f} ms, p99 {first_audio_p99_ms:.0f} ms"
    )
    axes.set(xlabel="seconds; a tick is a chunk's arrival", ylabel="request", title=title.format_map(report))
    axes.locator_params("y", integer=True, min_n_ticks=1)
    axes.invert_yaxis()
    patches = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))
    figure.savefig(path, format="png")
