"""The pretend device's memory and counts, and what each thread is doing on it."""

import threading
from collections import Counter

import torch

from tests.pretend_cuda.costs import Cost


class Device:
    def __init__(self, memory_bytes, has_values, interprets):
        self.memory_bytes, self.has_values, self.interprets = memory_bytes, has_values, interprets
        self.used_bytes = self.peak_bytes = 0
        #: eager_kernels, graph_kernels, bytes, flops, modelled_seconds, blocking_copies, captures and replays.
        self.counts = Counter()
        self._lock = threading.RLock()

    def take(self, size):
        with self._lock:
            if self.used_bytes + size > self.memory_bytes:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def give_back(self, size):
        with self._lock:
            self.used_bytes -= size

    def count(self, **amounts):
        with self._lock:
            self.counts.update(amounts)

    def launch(self, cost, work):
        """Counts a kernel, or a copy that the host does not wait for, and does its `work` if it has any.

        During a capture that happens only at each replay. `cost` is a function where it depends on the data.
        """
        if thread.capture is not None:
            thread.capture.record(cost, work)
            return
        self.count(eager_kernels=1, **(cost if isinstance(cost, Cost) else cost()).amounts())
        if work is not None:
            work()

    def block(self, name):
        """The host waits for the device: to read a result, or to copy from memory that is not pinned."""
        if thread.capture is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
        self.count(blocking_copies=1)


class Allocation:
    """The memory of a tensor and all its views. During a capture it comes from the graph's pool."""

    def __init__(self, data):
        self.storage, self._size = data.untyped_storage(), 0
        self._owner = device if thread.capture is None else thread.capture
        self._owner.take(self.storage.nbytes())
        self._size, self.graph = self.storage.nbytes(), thread.capture
        if self.graph is not None:
            self.graph.adopt(self)

    def __del__(self):
        self._owner.give_back(self._size)
        if self._size and self.graph is not None:
            self.graph.discard(self.storage)


class _Thread(threading.local):
    #: None is the default stream.
    stream = None
    #: The graph that this thread is capturing.
    capture = None


#: This is set while the pretend device is installed.
device = None
thread = _Thread()
