"""Streams and CUDA graphs. A capture runs no kernel, and a replay runs no Python but the recorded kernels."""

import contextlib
import weakref
from collections import Counter

import torch

from tests.pretend_cuda import state
from tests.pretend_cuda.costs import Cost


class Stream:
    """Work is done as it is launched, so streams order nothing."""

    cuda_stream = 0

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        state.device.block("synchronize")


DEFAULT_STREAM = Stream()


@contextlib.contextmanager
def on_stream(stream):
    before, state.thread.stream = state.thread.stream, None if stream is DEFAULT_STREAM else stream
    try:
        yield
    finally:
        state.thread.stream = before


class Pool:
    """Memory that graphs share. It keeps the most that was ever in use at once, until its last graph is gone."""

    def __init__(self):
        self._device, self._in_use, self._reserved = state.device, 0, 0
        self._graphs, self._has_ended = 0, False
        #: The graph that was replayed last.
        self.last = lambda: None

    def join(self):
        if self._has_ended:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: this pool ended with its last graph")
        self._graphs += 1

    def leave(self):
        self._graphs -= 1
        if not self._graphs:
            self._device.give_back(self._reserved)
            self._reserved, self._has_ended = 0, True

    def take(self, size):
        self._device.take(more := max(0, self._in_use + size - self._reserved))
        self._in_use, self._reserved = self._in_use + size, self._reserved + more

    def give_back(self, size):
        self._in_use -= size


class _Recording:
    """The kernels of one graph, and the memory that they use."""

    def __init__(self, pool):
        self.pool, self.take, self.give_back = pool, pool.take, pool.give_back
        self.is_open, self.steps, self.amounts, self.varying_costs = True, [], Counter(), []
        self.outputs = weakref.WeakSet()
        #: The tensors from outside the graph that its kernels use. A graph holds only their addresses.
        self.borrowed = set()

    def record(self, cost, work):
        self.amounts["graph_kernels"] += 1
        if isinstance(cost, Cost):
            self.amounts.update(cost.amounts())
        else:
            self.varying_costs.append(cost)
        if work is not None:
            self.steps.append(work)

    def uses(self, allocation):
        if allocation.graph is not self:
            self.borrowed.add(weakref.ref(allocation))

    def adopt(self, allocation):
        self.outputs.add(allocation)
        storage, size = allocation.storage, allocation.storage.nbytes()
        if state.device.has_values:
            self.steps.append(lambda: storage.nbytes() == size or storage.resize_(size))

    def discard(self, storage):
        """An intermediate result takes the host's memory only from its kernel to its last reader."""
        if self.is_open and state.device.has_values:
            self.steps.append(lambda: storage.resize_(0))

    def spoil_outputs(self):
        """All ones is NaN as a float, and -1 as an integer."""
        for allocation in list(self.outputs) if state.device.has_values else ():
            allocation.storage.fill_(0xFF)


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if state.thread.stream is None:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if state.thread.capture is not None:
            state.device.block("capture_begin")
        pool = pool or Pool()
        pool.join()
        weakref.finalize(self, pool.leave)
        state.thread.capture = self._recording = _Recording(pool)
        state.device.count(captures=1)

    def capture_end(self):
        state.thread.capture, self._recording.is_open = None, False
        self._recording.spoil_outputs()

    def replay(self):
        recording = self._recording
        if state.thread.capture is not None:
            state.device.block("replay")
        if any(reference() is None for reference in recording.borrowed):
            raise RuntimeError("CUDA error: an illegal memory access was encountered (a graph's tensor was freed)")
        # One graph's scratch memory may be another's results.
        if (last := recording.pool.last()) not in (None, recording):
            last.spoil_outputs()
        recording.pool.last = weakref.ref(recording)
        with torch.inference_mode():
            for step in recording.steps:
                step()
        amounts = Counter(recording.amounts)
        for cost in recording.varying_costs:
            amounts.update(cost().amounts())
        state.device.count(replays=1, **amounts)
