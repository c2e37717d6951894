"""Step functions replayed from CUDA graphs."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from speechrt.errors import SynthesisError, first_line

log = logging.getLogger(__name__)

Outputs = tuple[Tensor, ...]
Step = Callable[..., Outputs]

#: Rows of a batch. From 4 on, at most a third of a bucket is padding.
ROW_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_SWITCH = "SPEECHRT_CUDA_GRAPHS"
# A capture flags the default random generator, which every replay touches, from whatever thread.
_LOCK = threading.RLock()


def bucket(size: int, buckets: Sequence[int]) -> int:
    return next(candidate for candidate in buckets if candidate >= size)


def buckets_down_from(size: int, buckets: Sequence[int]) -> list[int]:
    return [candidate for candidate in reversed(buckets) if candidate <= bucket(size, buckets)]


class Recorder(Protocol):
    def record(self, step: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """A function that does the step's work again without its Python, and the tensors that it then fills."""


class CudaRecorder:
    """Its graphs share one memory pool, so they must run one after another."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Not by `torch.cuda.graph`, which waits for the whole device and empties the allocator's cache."""
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            step()  # cuBLAS sets up a workspace for each stream, which must not land in the pool
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = step()
            finally:
                graph.capture_end()
        return graph.replay, outputs


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" and os.environ.get(_SWITCH) != "0" else None


@dataclass(frozen=True)
class _Graph:
    inputs: list[Any]
    replay: Callable[[], None]
    outputs: Outputs


class Graphed:
    """One graph for each set of input shapes and plain arguments, recorded at its first call.

    The step must not wait for the device or change its inputs, and running it twice must equal running it once. A new
    graph has to reproduce the eager result. If it does not, or cannot be recorded, the step runs eagerly from then on.
    """

    def __init__(self, name: str, recorder: Callable[[], Recorder | None]) -> None:
        self._name, self._new_recorder = name, recorder
        self._recorder = recorder()
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    @property
    def is_on(self) -> bool:
        return self._recorder is not None

    def forget(self) -> None:
        """Call this when a tensor that the step reads, other than its inputs, is replaced."""
        with _LOCK:
            self._graphs.clear()
            # A pool ends with its last graph.
            self._recorder = self._recorder and self._new_recorder()

    def run(self, step: Step, *inputs: Tensor | int) -> Outputs:
        """`step` is the same at every call. Keeping it would make a cycle with its owner, and hold their memory."""
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key in self._graphs:
            return _replay(self._graphs[key], inputs)
        expected = step(*inputs)
        if self._recorder is not None:
            try:
                self._graphs[key] = _record(self._recorder, step, inputs, expected)
            except (RuntimeError, SynthesisError) as error:
                log.warning("the %s runs without CUDA graphs, which is slower: %s", self._name, first_line(error))
                self._recorder = None
                self.forget()
                return step(*inputs)  # mends what a wrong replay wrote
        return expected


def _record(recorder: Recorder, step: Step, inputs: Sequence[Tensor | int], expected: Outputs) -> _Graph:
    own = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
    with _LOCK:
        graph = _Graph(own, *recorder.record(lambda: step(*own)))
    for actual, wanted in zip(_replay(graph, inputs), expected, strict=True):
        if not torch.allclose(actual, wanted, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise RuntimeError("a graph's result is not the eager one")
    return graph


def _replay(graph: _Graph, inputs: Sequence[Tensor | int]) -> Outputs:
    for own, given in zip(graph.inputs, inputs, strict=True):
        if isinstance(given, Tensor):
            own.copy_(given)
    with _LOCK:
        graph.replay()
    # Copies, because another graph of the pool may use the same memory.
    return tuple(output.clone() for output in graph.outputs)
