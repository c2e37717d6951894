"""Each stage's gauges on Triton's metrics port."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb

from speechrt.pipeline.stage import Stage

_PERIOD_SECONDS = 0.2


class StageMetrics:
    """Copies the stages' gauges into Triton's metrics.

    One thread does all the updates, because Triton crashes when several threads update a metric.
    """

    def __init__(self, stages: Sequence[Stage[Any]], labels: dict[str, str]) -> None:
        self._stages = stages
        self._families = {
            name: pb.MetricFamily(f"speechrt_stage_{name}", name.replace("_", " "), pb.MetricFamily.GAUGE)
            for name in {name for stage in stages for name in stage.gauges()}
        }
        self._metrics = {
            (stage.name, name): self._families[name].Metric({"stage": stage.name, **labels})
            for stage in stages
            for name in stage.gauges()
        }
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._publish, name="speechrt-metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._metrics.clear()  # a metric has to be freed before its family
        self._families.clear()

    def _publish(self) -> None:
        published: dict[tuple[str, str], float] = {}
        while not self._closed.wait(_PERIOD_SECONDS):
            current = {(stage.name, name): value for stage in self._stages for name, value in stage.gauges().items()}
            for key, value in current.items() - published.items():
                self._metrics[key].set(value)
            published = current
