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

import grpc
from tritonclient.grpc import InferResult, service_pb2_grpc

from speechrt.errors import SynthesisError
from speechrt.pipeline.messages import Cancel, Control, Done, Failed, Message, Start
from speechrt.request import Request
from speechrt_client.grpc_wire import CHANNEL_OPTIONS, infer_request
from speechrt_triton import codec

log = logging.getLogger(__name__)


class EnsembleClient:
    def __init__(self, address: str, ensemble: str, steps: list[str]) -> None:
        self._ensemble, self._steps = ensemble, steps
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._outbox: queue.SimpleQueue[Control | None] = queue.SimpleQueue()
        self._courier = threading.Thread(target=self._deliver, name="speechrt-control", daemon=True)
        self._courier.start()

    def speak(
        self, request_id: str, request: Request, take: Callable[[Message], None], fail: Callable[[Exception], None]
    ) -> None:
        """`fail` has to cancel the request. It is told at once, since the other stages may take long to stop."""
        last: Message | None = None
        for last in self._call([self._ensemble], Start(request_id, request)):  # to the end, or Triton would leak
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
        self._channel.close()

    def _deliver(self) -> None:
        while message := self._outbox.get():
            for reply in self._call(self._steps if isinstance(message, Cancel) else self._steps[:1], message):
                assert isinstance(reply, Failed)
                log.error("a control message was lost: %s", reply.reason, extra={"request_id": reply.request_id})

    def _call(self, models: list[str], message: Message) -> Iterator[Message]:
        """Triton's own errors come as `Failed`, like those of the stages."""
        tensors = {"message_in": codec.encode(message)}
        try:
            for reply in self._stub.ModelStreamInfer(infer_request(model, "", tensors) for model in models):
                if reply.error_message:
                    yield Failed(message.request_id, "internal", reply.error_message)
                elif reply.infer_response.outputs:
                    yield codec.decode(InferResult(reply.infer_response).as_numpy("message_out"))
        except grpc.RpcError as error:
            yield Failed(message.request_id, "internal", f"the stages cannot be reached ({error.code().name})")
