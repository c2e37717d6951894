"""Captures step functions as CUDA graphs and replays them."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from speechrt.backends.devices import upload
from speechrt.errors import SynthesisError, first_line, is_out_of_memory

log = logging.getLogger(__name__)

Outputs = tuple[Tensor, ...]
Step = Callable[..., Outputs]
Row = TypeVar("Row")

#: The batch sizes that have graphs. Padding takes at most a third of a bucket.
ROW_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SWITCH = "SPEECHRT_CUDA_GRAPHS"
#: After a capture has run out of memory, no capture is tried for this long.
_RETRY_SECONDS = 10.0
# A capture marks the default random generator, which a replay on any thread touches, so the two must not overlap.
_LOCK = threading.RLock()
_IS_MAKING_GRAPH = ContextVar("is_making_graph", default=False)


def is_making_graph() -> bool:
    """True while this thread captures a step, and during the eager run before that, which has the same shapes."""
    return _IS_MAKING_GRAPH.get()


def bucket(size: int, buckets: Sequence[int]) -> int:
    """Returns the smallest of the ascending `buckets` that holds `size`."""
    return next(candidate for candidate in buckets if candidate >= size)


def buckets_down_from(size: int, buckets: Sequence[int]) -> list[int]:
    """Returns the bucket that holds `size` and every smaller one, the largest first."""
    return [candidate for candidate in reversed(buckets) if candidate <= bucket(size, buckets)]


@dataclass(frozen=True)
class Concatenated:
    """An input made of device tensors that are joined along an axis, directly into a graph's input buffer."""

    parts: Sequence[Tensor]
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)


#: An argument of a step. A tensor may be on the host or the device. Each value of an integer has a separate graph.
Input = Tensor | Concatenated | int


@dataclass(frozen=True)
class _Graph:
    inputs: list[Any]
    graph: torch.cuda.CUDAGraph
    outputs: Outputs


class CudaGraphRunner:
    """Runs steps from CUDA graphs. It keeps one graph per step and set of input shapes, captured at the first call.

    A step must not wait for the device or change its inputs, and running it twice must equal running it once. A new
    graph has to reproduce the eager result. If it does not, or cannot be captured, the steps run eagerly from then on.
    The graphs share one memory pool, so a result is valid only until the next call of `run`.
    """

    def __init__(self, name: str, device: torch.device, is_wanted: bool = True) -> None:
        self.is_on = is_wanted and device.type == "cuda" and os.environ.get(_SWITCH) != "0"
        self._name, self._device = name, device
        self._graphs: dict[Hashable, _Graph] = {}
        self._retry_at = 0.0
        if self.is_on:
            self._stream = torch.cuda.Stream(device)

    def close(self) -> None:
        with _LOCK:
            self._graphs.clear()

    def padded_size(self, rows: int) -> int:
        """Returns the batch size of the graph that takes this many rows. Without graphs, nothing is padded."""
        return bucket(rows, ROW_BUCKETS) if self.is_on else rows

    def pad(self, rows: Sequence[Row], filler: Row) -> list[Row]:
        """Fills a batch up to the size of its graph. The caller ignores the results of the extra rows."""
        return [*rows, *[filler] * (self.padded_size(len(rows)) - len(rows))]

    def batch_sizes(self, max_batch: int) -> list[int]:
        """Returns the sizes to capture at warm-up. The largest is first, so that the others fit into its memory."""
        return buckets_down_from(max_batch, ROW_BUCKETS) if self.is_on else []

    def run(self, step: Step, *inputs: Input) -> Outputs:
        """Replays the step's graph for these input shapes, or runs the step and captures that graph.

        A graph is keyed by the step's name. A reference to the step would form a cycle with the object that it is a
        method of, and keep the memory of both alive.
        """
        if not self.is_on:
            return self.run_eagerly(step, *inputs)
        key = getattr(step, "__name__", None), *(x if isinstance(x, int) else tuple(x.shape) for x in inputs)
        if key in self._graphs:
            return self._replay(self._graphs[key], inputs)
        if time.monotonic() < self._retry_at:
            return self.run_eagerly(step, *inputs)
        buffers = [x.clone() if isinstance(x, Tensor) else x for x in map(self._on_device, inputs)]
        expected = self._run_on_capture_stream(step, buffers)
        try:
            self._graphs[key] = self._capture(step, buffers, expected)
        except (RuntimeError, SynthesisError) as error:
            if is_out_of_memory(error):
                log.warning("there was no memory for a CUDA graph of the %s, so it will be tried again", self._name)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                return expected
            log.warning("the %s runs without CUDA graphs, which is slower: %s", self._name, first_line(error))
            self.is_on = False
            self.close()
            return step(*buffers)  # This overwrites whatever a wrong replay wrote.
        return expected

    def run_eagerly(self, step: Step, *inputs: Input) -> Outputs:
        return step(*map(self._on_device, inputs))

    def _on_device(self, value: Input) -> Tensor | int:
        if isinstance(value, Concatenated):
            return torch.cat(list(value.parts), value.axis)
        return value if isinstance(value, int) else upload(value, self._device)

    def _run_on_capture_stream(self, step: Step, buffers: list[Any]) -> Outputs:
        """Runs the step eagerly on the capture stream.

        cuBLAS allocates a workspace for each stream at its first use, and that must not land in the graphs' pool.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return _run_for_graph(step, buffers)
        finally:
            self._stream.synchronize()

    def _capture(self, step: Step, buffers: list[Any], expected: Outputs) -> _Graph:
        """Captures the step, and raises unless a first replay gives the `expected` outputs.

        It avoids `torch.cuda.graph`, which waits for the whole device and empties the allocator's cache.
        """
        if not self._graphs:  # A pool is freed with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with _LOCK:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = _run_for_graph(step, buffers)
                finally:
                    graph.capture_end()
            graph.replay()
        for actual, wanted in zip(outputs, expected, strict=True):
            if not torch.allclose(actual, wanted, rtol=1e-3, atol=1e-3, equal_nan=True):
                raise RuntimeError("a graph's result is not the eager one")
        return _Graph(buffers, graph, outputs)

    def _replay(self, graph: _Graph, inputs: Sequence[Input]) -> Outputs:
        for buffer, given in zip(graph.inputs, inputs, strict=True):
            if isinstance(given, Concatenated):
                torch.cat(list(given.parts), given.axis, out=buffer)
            elif isinstance(given, Tensor):
                buffer.copy_(given.pin_memory() if given.is_cpu else given, non_blocking=True)
        with _LOCK:
            graph.graph.replay()
        return graph.outputs


def _run_for_graph(step: Step, buffers: list[Any]) -> Outputs:
    token = _IS_MAKING_GRAPH.set(True)
    try:
        return step(*buffers)
    finally:
        _IS_MAKING_GRAPH.reset(token)
