"""Runs requests through the ensemble, with the control channel beside it.

Triton cancels no running step of an ensemble, so control messages go to each step's model directly.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import SynthesisError
from speechrt.messages import Cancel, Control, Done, Failed, Message, Start
from speechrt.request import Request
from speechrt_triton import codec

log = logging.getLogger(__name__)

# Triton 2.51 lets go of a finished call on a thread that lacks the GIL. If that is the last reference, the tensors are
# freed there, which crashes Python 3.12 and is a race on earlier ones. It gives no sign when it is done, so ours
# outlasts it by a wide margin.
_KEEP_FINISHED_SECONDS = 10.0


class EnsembleCaller:
    def __init__(self, ensemble: str, steps: list[str]) -> None:
        self._ensemble, self._steps = ensemble, steps
        self._finished: deque[tuple[float, Any]] = deque()
        self._outbox: queue.SimpleQueue[Control | None] = queue.SimpleQueue()
        self._courier = threading.Thread(target=self._deliver, name="speechrt-control", daemon=True)
        self._courier.start()

    def speak(
        self, request_id: str, request: Request, take: Callable[[Message], None], fail: Callable[[Exception], None]
    ) -> None:
        """`fail` has to cancel the request. It is told at once, since the other stages may take long to stop."""
        last: Message | None = None
        # This waits for the first response, on one of Triton's few threads for such calls. `Opened` comes at once.
        for last in self._call(self._ensemble, Start(request_id, request)):  # to the end: Triton keeps what is unread
            try:
                if isinstance(last, Failed):
                    raise last.exception()
                take(last)
            except Exception as error:
                fail(error)
        if not isinstance(last, Done):
            fail(SynthesisError("the stages dropped the request before its end; send it again"))

    def post(self, message: Control) -> None:
        """Returns at once. Messages arrive in order."""
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._courier.join()

    def _deliver(self) -> None:
        while True:
            while self._finished and self._finished[0][0] < time.monotonic() - _KEEP_FINISHED_SECONDS:
                self._finished.popleft()
            try:
                if (message := self._outbox.get(timeout=1)) is None:
                    return
                for model in self._steps if isinstance(message, Cancel) else self._steps[:1]:
                    for reply in self._call(model, message):
                        assert isinstance(reply, Failed)
                        raise reply.exception()
            except queue.Empty:
                pass
            except Exception:
                log.exception("a control message was lost, so its request will time out")

    def _call(self, model: str, message: Message) -> Iterator[Message]:
        """Sends now, and gives the replies. Triton's own errors come as `Failed`, like those of the stages."""

        def replies(responses: Any) -> Iterator[Message]:
            try:
                for response in responses:
                    if response.has_error():
                        yield Failed(message.request_id, "internal", response.error().message())
                        return
                    for tensor in response.output_tensors():
                        yield codec.decode(tensor.as_numpy())
            finally:
                self._finished.append((time.monotonic(), responses))

        inputs = [pb.Tensor("message_in", codec.encode(message))]
        request = pb.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=["message_out"])
        return replies(request.exec(decoupled=True))
