"""A pool of threads that never holds up the program's exit."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from speechrt.stream import WAKE_SECONDS

Result = TypeVar("Result")
#: Tasks that are running when the pool closes get this long, which lets those that are computing end in order.
_GRACE_SECONDS = 0.25


class DaemonPool:
    """Runs tasks on up to `size` threads, until `close`.

    Python joins the threads of a `ThreadPoolExecutor` as it exits. A task that waits for a server would therefore keep
    an interrupted program alive until the server answered.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads: list[threading.Thread] = []
        #: None ends a thread.
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._is_closed = False

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, lambda: function(*arguments)))
        if not self._idle_threads.acquire(blocking=False) and len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name="speechrt-task", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Drops the tasks that have not begun, and waits briefly for the others."""
        self._is_closed = True
        give_up_at = time.monotonic() + _GRACE_SECONDS
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(give_up_at - time.monotonic())

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._is_closed:
            future, run = task
            try:
                future.set_result(run())
            except BaseException as error:
                future.set_exception(error)
            self._idle_threads.release()


def first_finished(futures: Collection[Future[Result]]) -> set[Future[Result]]:
    """Waits until some of the futures have finished, and returns those. A signal always ends the wait."""
    while not (finished := wait(futures, WAKE_SECONDS, FIRST_COMPLETED).done):
        pass
    return finished


def result_of(future: Future[Result]) -> Result:
    return first_finished([future]).pop().result()
