"""Runs requests through the ensemble, with the control channel beside it.

Triton cancels no running step of an ensemble, so control messages go to each step's model directly.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import SynthesisError
from speechrt.messages import Audio, Cancel, Control, Credit, Done, Failed, Message, Opened, Start
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_triton import codec
from speechrt_triton.live_text import LiveInput

_CANCEL_POLL_SECONDS = 0.05
# Far below the LLM's lead, and rare enough to cost little.
_CREDIT_EVERY_TOKENS = 100
# Triton 2.51 lets go of a finished call on a thread that lacks the GIL. If that is the last reference, the tensors are
# freed there, which crashes Python 3.12 and is a race on earlier ones. It gives no sign when it is done, so ours
# outlasts it by a wide margin.
_KEEP_FINISHED_SECONDS = 10.0


class EnsembleCaller:
    def __init__(self, ensemble: str, steps: list[str]) -> None:
        self._ensemble, self._steps = ensemble, steps
        self._watched: dict[str, Callable[[], bool]] = {}
        self._finished: deque[tuple[float, Any]] = deque()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="speechrt-cancel", daemon=True)
        self._watcher.start()

    def speak(
        self, request: Request, is_cancelled: Callable[[], bool], live: LiveInput | None = None
    ) -> Iterator[Speech]:
        request_id, played, credited = uuid.uuid4().hex, 0, 0
        last: Message | None = None
        # This waits for the first response, on one of Triton's few threads for such calls. `Opened` comes at once.
        responses = self._call(self._ensemble, Start(request_id, request))
        self._watched[request_id] = is_cancelled
        try:
            for last in responses:
                if isinstance(last, Failed):
                    raise last.exception()
                if isinstance(last, Opened) and live:
                    live.connect(request_id, lambda message: self._control(message, self._steps[:1]))
                if isinstance(last, Audio):
                    yield last.speech
                    played += last.num_tokens
                    if played - credited >= _CREDIT_EVERY_TOKENS:
                        self._control(Credit(request_id, played), self._steps[:1])
                        credited = played
            if not isinstance(last, Done):
                raise SynthesisError("the request was cancelled before its end")
        finally:
            with self._lock:
                self._watched.pop(request_id, None)
            if not isinstance(last, Done):
                self._control(Cancel(request_id), self._steps)
                # Triton keeps whatever is left unread.
                for _ in responses:
                    pass

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _watch(self) -> None:
        """A caller's own thread is blocked on the ensemble, and would notice only at the next chunk."""
        while not self._closed.wait(_CANCEL_POLL_SECONDS):
            while self._finished and self._finished[0][0] < time.monotonic() - _KEEP_FINISHED_SECONDS:
                self._finished.popleft()
            for request_id in list(self._watched):
                with self._lock:  # a finished request must not be asked
                    cancelled = request_id in self._watched and self._watched[request_id]()
                    if cancelled:
                        del self._watched[request_id]
                if cancelled:
                    self._control(Cancel(request_id), self._steps)

    def _control(self, message: Control, models: list[str]) -> None:
        for model in models:
            for reply in self._call(model, message):
                assert isinstance(reply, Failed)
                pb.Logger.log_warn(f"{model} took no {type(message).__name__}: {reply.reason}")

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
