"""Runs requests through the ensemble, with the control channel beside it.

Triton cancels no running step of an ensemble, so control messages go to each step's model directly.

The calls go through Triton's own gRPC port. In 2.51, its Python API for calls between models can deadlock the
process: a thread that starts a call holds the GIL and wants a lock, whose holder waits for a thread that wants the GIL.
"""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import grpc
from tritonclient.grpc import service_pb2_grpc

from speechrt.errors import SpeechError, SynthesisError
from speechrt.pipeline.messages import Cancel, Control, Done, Failed, Message, Start
from speechrt_client.grpc_wire import LOCAL_CHANNEL_OPTIONS, infer_request, read_responses
from speechrt_triton import codec

log = logging.getLogger(__name__)


class EnsembleClient:
    """A front model's connection to the ensemble and its steps. One thread sends all control messages."""

    def __init__(self, address: str, ensemble: str, steps: list[str], secret: bytes) -> None:
        self._ensemble, self._steps, self._secret = ensemble, steps, secret
        self._channel = grpc.insecure_channel(address, LOCAL_CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._outbox: queue.SimpleQueue[Control | None] = queue.SimpleQueue()
        self._control_thread = threading.Thread(target=self._deliver, name="speechrt-control", daemon=True)
        self._control_thread.start()

    def run(self, start: Start, on_message: Callable[[Message], None], on_error: Callable[[Exception], None]) -> None:
        """Runs one request, and blocks until its stream ends, since Triton leaks one that is not read to its end.

        `on_error` has to cancel the request. It is called at once, since the other stages may take long to stop.
        """
        last: Message | None = None
        for last in self._call([self._ensemble], start):
            try:
                if isinstance(last, Failed):
                    raise _for_caller(last)
                on_message(last)
            except Exception as error:
                on_error(error)
        if not isinstance(last, Done):
            on_error(SynthesisError("the stages dropped the request before its end; send it again"))

    def post(self, message: Control) -> None:
        """Queues a control message and returns at once. Messages arrive in the order in which they were posted."""
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._control_thread.join()
        self._channel.close()

    def _deliver(self) -> None:
        while message := self._outbox.get():
            steps = self._steps if isinstance(message, Cancel) else self._steps[:1]
            for failure in self._call(steps, message):
                assert isinstance(failure, Failed)
                log.error("a control message was lost: %s", failure.reason, extra={"request_id": failure.request_id})

    def _call(self, models: list[str], message: Message) -> Iterator[Message]:
        """Sends `message` to each model and yields the answers. Errors of Triton and gRPC come as `Failed` too."""
        tensors = {"message_in": codec.encode(message, self._secret)}
        stream = self._stub.ModelStreamInfer(infer_request(model, "", tensors) for model in models)
        for response in read_responses(stream):
            if response.status:
                yield Failed(message.request_id, "internal", f"the stages cannot be reached ({response.status.name})")
            elif response.error:
                public_reason = "Triton failed; the cause is in the server's log"
                if "unknown model" in response.error:
                    public_reason = f"the model {self._ensemble} is not loaded; load it too"
                yield Failed(message.request_id, "internal", response.error, public_reason)
            elif response.output:
                yield codec.decode(response.output("message_out"), self._secret)


def _for_caller(failed: Failed) -> SpeechError:
    """Returns the error that a caller may see, and logs a reason that is kept from it."""
    if failed.public_reason is None:
        return failed.exception()
    without_text = failed.public_reason if failed.kind == "voice" else failed.reason
    log.error("%s", failed.reason, extra={"request_id": failed.request_id, "without_text": without_text})
    return replace(failed, reason=failed.public_reason).exception()
