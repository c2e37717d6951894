"""Sends streams at a fixed concurrency or at set times, and notes when each chunk arrives."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from speechrt.speech import Speech
from speechrt.stream import WAKE_SECONDS
from speechrt_client.daemon_pool import DaemonPool, result_of

#: Sends the request with the given number, and returns its chunks.
Speak = Callable[[int], Iterable[Speech]]


@dataclass(frozen=True)
class Timeline:
    """When one request was sent and when its chunks arrived, in seconds from the start of the run."""

    sent_at: float
    arrivals: list[float]
    #: Each chunk's length.
    seconds: list[float]

    def play_times(self) -> list[float]:
        """Returns when each chunk starts to play, for a listener who plays the first at once."""
        starts = self.arrivals[:1]
        for arrival, before in zip(self.arrivals[1:], self.seconds, strict=False):
            starts.append(max(arrival, starts[-1] + before))
        return starts

    def stalls(self) -> list[float]:
        """Returns the length of each silence during which that listener waits for a chunk."""
        starts = self.play_times()
        ends = [start + seconds for start, seconds in zip(starts, self.seconds, strict=False)]
        return [start - end for end, start in zip(ends, starts[1:], strict=False) if start > end]


def poisson_times(rate: float, count: int) -> list[float]:
    """Returns the send times of a Poisson process. They are seeded, so that runs can be compared."""
    draw = random.Random(0)
    return list(accumulate((draw.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def closed_loop(speak: Speak, concurrency: int, count: int) -> list[Timeline]:
    """Sends `count` requests, `concurrency` at a time: each that ends is followed by the next."""
    return _run(speak, concurrency, [0.0] * concurrency + [None] * (count - concurrency))


def open_loop(speak: Speak, times: Sequence[float]) -> list[Timeline]:
    """Sends a request at each time. It is timed from when it was due, so a late sender cannot hide a queue."""
    return _run(speak, len(times), times)


def _run(speak: Speak, threads: int, due: Sequence[float | None]) -> list[Timeline]:
    """Sends each request when it is due, or for None when a thread is free. The first failure ends the run."""
    origin = time.perf_counter()
    stop = threading.Event()

    def now() -> float:
        return time.perf_counter() - origin

    def listen(number: int, sent_at: float | None) -> Timeline:
        timeline = Timeline(now() if sent_at is None else sent_at, [], [])
        try:
            for chunk in () if stop.is_set() else speak(number):
                if stop.is_set():
                    break
                if len(chunk.samples):
                    timeline.arrivals.append(now())
                    timeline.seconds.append(chunk.seconds)
        except BaseException:
            stop.set()
            raise
        return timeline

    pool = DaemonPool(threads)
    futures = []
    try:
        for number, at in enumerate(due):
            while not stop.is_set() and (seconds_left := (at or 0.0) - now()) > 0:
                stop.wait(min(seconds_left, WAKE_SECONDS))
            if stop.is_set():
                break
            futures.append(pool.submit(listen, number, at))
        return list(map(result_of, futures))
    finally:
        stop.set()
        pool.close()
