"""The thread that drives a run of consecutive stages."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from speechrt.pipeline.messages import Control, Message
from speechrt.pipeline.stage import Stage

Sink = Callable[[list[Message]], None]
#: What a worker's thread runs inside, such as a CUDA stream of its own.
ThreadContext = Callable[[], AbstractContextManager[Any]]

_SWEEP_SECONDS = 1.0
#: Before each step, so that a flood of new streams slows the others and does not stop them.
_YIELD_SECONDS = 0.5


class Worker:
    """Of stages that share a thread, the one with the most urgent request runs; in a tie, the last."""

    def __init__(
        self, stages: Sequence[Stage[Any]], sink: Sink, context: ThreadContext, yields_to: Worker | None = None
    ) -> None:
        """While `yields_to` works on a first chunk, this one leaves it the cores, unless it has one too."""
        self._stages = stages
        self._sink = sink
        self._yields_to, self._is_unhurried = yields_to, threading.Event()
        self._inbox: queue.SimpleQueue[list[Message] | None] = queue.SimpleQueue()
        #: Grows each second, unless a step never ends or the steps give nothing.
        self.progress = 0
        self._thread = threading.Thread(
            target=self._run, args=[context], name=f"speechrt-{stages[0].name}", daemon=True
        )
        self._thread.start()
        assert self._thread.ident is not None
        self._cpu_clock = time.pthread_getcpuclockid(self._thread.ident)

    @property
    def is_broken(self) -> bool:
        return not self._thread.is_alive() or any(stage.is_broken for stage in self._stages)

    @property
    def cpu_seconds(self) -> float:
        """Grows even in a long step, but not in a deadlock."""
        return time.clock_gettime(self._cpu_clock)

    def submit(self, messages: list[Message]) -> None:
        self._inbox.put(messages)

    def close(self) -> None:
        """Stop after the step in progress."""
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may close from any thread
            self._thread.join()

    def _run(self, context: ThreadContext) -> None:
        with context():
            self._loop()
            for stage in self._stages:
                stage.close()
        self._stages = ()

    def _loop(self) -> None:
        sweep_at = 0.0
        while self._read_inbox():
            if time.monotonic() >= sweep_at:
                sweep_at = time.monotonic() + _SWEEP_SECONDS
                for index, stage in enumerate(self._stages):
                    self._pass_on(index, stage.expire())
            if 0 < self._delay() < math.inf:
                continue
            index = min(reversed(range(len(self._stages))), key=lambda index: self._stages[index].deadline())
            stage, before = self._stages[index], self._stages[index].stats.steps
            if stage.deadline() == -math.inf:
                self._is_unhurried.clear()
            else:
                self._is_unhurried.set()
                if self._yields_to and stage.has_work():
                    self._yields_to._is_unhurried.wait(_YIELD_SECONDS)
            self._pass_on(index, out := stage.step())
            self.progress += bool(out) or stage.stats.steps > before or not stage.has_work()

    def _delay(self) -> float:
        return min(stage.delay() for stage in self._stages)

    def _read_inbox(self) -> bool:
        """Deliver everything that is waiting; False when closed."""
        timeout = min(self._delay(), _SWEEP_SECONDS)
        block = timeout > 0
        if block:
            self._is_unhurried.set()
        while True:
            try:
                messages = self._inbox.get(block, timeout)
            except queue.Empty:
                return True
            if messages is None:
                return False
            block = False
            for message in messages:
                receivers = self._stages if isinstance(message, Control) else self._stages[:1]
                for index, stage in enumerate(receivers):
                    self._pass_on(index, stage.receive([message]))

    def _pass_on(self, index: int, messages: list[Message]) -> None:
        for stage in self._stages[index + 1 :]:
            messages = stage.receive(messages)
        if messages:
            self._sink(messages)


class Pipeline:
    """Workers in a row, with a control channel that reaches all of them past any backlog."""

    def __init__(
        self,
        groups: Sequence[Sequence[Stage[Any]]],
        sink: Sink,
        context: ThreadContext,
        share_cores: bool = False,
        after_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._after_close = after_close
        self.stages = [stage for group in groups for stage in group]
        self.workers: list[Worker] = []
        for group in reversed(groups):
            # The first group is quick, and a first chunk may be waiting for its text.
            yields = share_cores and self.workers and group is not groups[0]
            self.workers.insert(0, Worker(group, sink, context, self.workers[0] if yields else None))
            sink = self.workers[0].submit

    def submit(self, *messages: Message) -> None:
        self.workers[0].submit(list(messages))
        if control := [message for message in messages if isinstance(message, Control)]:
            for worker in self.workers[1:]:
                worker.submit(list(control))

    def close(self) -> None:
        """Lets go of the stages too, so that their memory is freed however long the pipeline is referred to."""
        for worker in self.workers:
            worker.close()
        self.stages = []
        self._after_close()
