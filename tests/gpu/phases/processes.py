"""An engine whose stages run in a process each, as Triton's ensemble has them, for a machine that has no Triton.

Messages travel through queues, so its times leave out Triton's own.
"""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from speechrt.engine import EngineCore
from speechrt.pipeline.messages import Control
from tests.gpu.phases.fallbacks import no_fallback

_FORK = multiprocessing.get_context("fork")


def _planned(make_deployment):
    deployment = make_deployment()
    return replace(deployment, memory=deployment.memory_plan(processes=len(deployment.family.stage_names) - 1))


def engine_of_processes(make_deployment):
    """Gives the engine and its model. A process that has started CUDA cannot fork, so a child makes the plan."""
    with ProcessPoolExecutor(1, _FORK) as child:
        deployment = child.submit(_planned, make_deployment).result()
    names = deployment.family.stage_names
    steps = [names[:2], *([name] for name in names[2:])]
    return EngineCore(lambda sink: _Ensemble(deployment, steps, sink)), deployment.model


@no_fallback()
def _serve(deployment, names, inbox, outbox, is_ready):
    pipeline = deployment.pipeline(names, outbox.put, warm=[name for name in names if name != "frontend"])
    is_ready.set()
    for messages in iter(inbox.get, None):
        pipeline.submit(*messages)
    pipeline.close()


class _Ensemble:
    """It stands where an engine has its `Pipeline`."""

    stages = ()

    def __init__(self, deployment, steps, sink):
        self._queues, self.processes = [_FORK.Queue() for _ in range(len(steps) + 1)], []
        events = [_FORK.Event() for _ in steps]
        for names, inbox, outbox, is_ready in zip(steps, self._queues, self._queues[1:], events, strict=False):
            self.processes.append(_FORK.Process(target=_serve, args=(deployment, names, inbox, outbox, is_ready)))
            self.processes[-1].start()
        for process, is_ready in zip(self.processes, events, strict=True):
            while not is_ready.wait(0.1):
                if not process.is_alive():
                    self.close()
                    raise RuntimeError("a stage did not load")
        threading.Thread(target=self._deliver, args=[sink], daemon=True).start()

    def _deliver(self, sink):
        for messages in iter(self._queues[-1].get, None):
            sink(messages)

    def submit(self, *messages):
        self._queues[0].put(messages)
        if control := [message for message in messages if isinstance(message, Control)]:
            for inbox in self._queues[1:-1]:
                inbox.put(control)

    def close(self):
        for queue in self._queues:
            queue.put(None)
        for process in self.processes:
            process.join()
