"""Shows in the status table that a step's stages are alive."""

from __future__ import annotations

import threading
from typing import Any

from speechrt.pipeline.worker import Pipeline

_PERIOD_SECONDS = 0.2


class Heartbeat:
    """A thread that advances a step's row of the status table, and marks the row when a worker breaks."""

    def __init__(self, row: Any, pipeline: Pipeline) -> None:
        self._row = row
        self._workers = pipeline.workers
        row["cache_seconds"] = sum(stage.gauges().get("cache_seconds", 0) for stage in pipeline.stages)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._publish, name="speechrt-heartbeat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _publish(self) -> None:
        """Advances a column only after every worker has advanced, so that a busy thread cannot mask a hung one."""
        seen = {name: [-1.0] * len(self._workers) for name in ("beat", "progress")}
        while not self._closed.wait(_PERIOD_SECONDS):
            if any(worker.is_broken for worker in self._workers):
                self._row["is_broken"] = True
                return
            for name, counter in (("beat", "cpu_seconds"), ("progress", "progress")):
                now = [getattr(worker, counter) for worker in self._workers]
                if all(new > old for new, old in zip(now, seen[name], strict=True)):
                    seen[name] = now
                    self._row[name] += 1
