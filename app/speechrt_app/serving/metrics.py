"""The metrics port, which serves Triton's metrics together with the launcher's."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from speechrt_app.server_status import ServerStatus
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_triton.logs import OUTCOMES
from speechrt_triton.status_table import Load

_FIRST_AUDIO_SECONDS = (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2, 5, 15, 60)
_TIMES_REAL_TIME = (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50)


class Metrics(Collector):
    """The server's Prometheus metrics. The launcher keeps them, so that they outlive Triton's restarts."""

    def __init__(self, status: ServerStatus, triton: Addresses) -> None:
        self._status, self._triton = status, triton
        #: The supervisor copies this from the status table.
        self.load = Load()
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "speechrt", "registry": self._registry}
        self._requests = Counter("requests", "Requests that ended, on any protocol", ["outcome"], **common)
        for outcome in (*OUTCOMES, "lost"):
            self._requests.labels(outcome)
        self._sums = {
            "audio_seconds": Counter("audio_seconds", "Audio sent", **common),
            "underruns": Counter("underruns", "Chunks that came after their stream had run dry", **common),
            "truncated": Counter("truncated_requests", "Requests in which the model hit its token limit", **common),
        }
        self._first_audio = Histogram("first_audio_seconds", "Of streams", buckets=_FIRST_AUDIO_SECONDS, **common)
        self._pace = Histogram("times_real_time", "Of each finished request", buckets=_TIMES_REAL_TIME, **common)
        self._restarts = Counter("restarts", "Faults that restarted Triton", **common)
        Gauge("ready", "1 while requests are taken", **common).set_function(lambda: status.phase == "ready")
        Gauge("open_requests", "Requests in progress", **common).set_function(lambda: self.load.requests)
        queue_depth = Gauge("queue_depth", "Requests that wait for their first audio", **common)
        queue_depth.set_function(lambda: self.load.queue)
        self._registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        responses = CounterMetricFamily("speechrt_gateway_responses", "By HTTP status", labels=["status"])
        for status, count in list(self._status.responses.items()):
            responses.add_metric([str(status)], count)
        yield responses

    def observe(self, fields: dict[str, Any]) -> None:
        """Counts a finished request from its log fields. Live text is not timed, since its writer sets the pace."""
        self._requests.labels(fields["outcome"]).inc()
        for name, counter in self._sums.items():
            counter.inc(fields.get(name, 0))
        if "first_audio_seconds" in fields and not fields["live"]:
            if fields["stream"]:
                self._first_audio.observe(fields["first_audio_seconds"])
            if fields["outcome"] == "done":
                self._pace.observe(fields["audio_seconds"] / fields["seconds"])

    def restarted(self) -> None:
        """Counts a restart, and counts the requests that were open as lost."""
        self._restarts.inc()
        self._requests.labels("lost").inc(self.load.requests)
        self.load = Load()

    def text(self) -> bytes:
        return generate_latest(self._registry) + (self._triton.get("metrics", "/metrics") or b"")


@contextmanager
def exporting(metrics: Metrics, listener: socket.socket) -> Iterator[None]:
    """Serves the metrics on `listener` inside the `with` block."""

    class Handler(BaseHTTPRequestHandler):
        """Answers every GET with the metrics."""

        timeout = 10

        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("content-type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(metrics.text())

        def log_message(self, *_: Any) -> None:
            pass

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[0.1], name="speechrt-metrics", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
