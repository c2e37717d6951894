"""A step of the ensemble: stages behind a decoupled Triton model."""

from __future__ import annotations

import threading
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import first_line
from speechrt.pipeline.messages import Control, Done, Failed, Message
from speechrt.pipeline.stage import RecentIds
from speechrt_triton import codec, settings
from speechrt_triton.front.response_sender import FINAL
from speechrt_triton.logs import log_to_launcher
from speechrt_triton.step.heartbeat import Heartbeat
from speechrt_triton.step.metrics import StageMetrics


class StepModel:
    """A Triton Python model that runs consecutive stages of the pipeline.

    Each message arrives as a Triton request, but a stage answers when it is ready, not once per message. So the latest
    Triton request of each speech request stays open, and carries whatever the stage sends next.
    """

    def initialize(self, args: dict[str, str]) -> None:
        log_to_launcher()
        deployment = settings.from_environment()
        self._senders: dict[str, Any] = {}
        self._ended = RecentIds()
        self._lock = threading.Lock()
        names = settings.parameter(args, "stages").split()
        self._pipeline = deployment.pipeline(names, self._deliver, warm=names)
        for stage in self._pipeline.stages:
            stage.idle_seconds += settings.limits().idle_seconds  # so that the front model times out first
        self._metrics = StageMetrics(self._pipeline.stages)
        self._heartbeat = Heartbeat(settings.status_table().join(args["model_name"]), self._pipeline)

    def execute(self, requests: list[Any]) -> None:
        messages = []
        for request in requests:
            sender = request.get_response_sender()
            try:
                message = codec.decode(pb.get_input_tensor_by_name(request, "message_in").as_numpy())
            except Exception as error:
                reason = f"this model is internal, and cannot read the message ({first_line(error)})"
                sender.send(pb.InferenceResponse(error=pb.TritonError(reason, pb.TritonError.INVALID_ARG)), FINAL)
                continue
            with self._lock:
                if not isinstance(message, Control) and message.request_id not in self._ended:
                    # The new sender takes over, and the one that it replaces is closed below.
                    sender, self._senders[message.request_id] = self._senders.get(message.request_id), sender
            if sender is not None:
                sender.send(flags=FINAL)
            messages.append(message)
        self._pipeline.submit(*messages)

    def finalize(self) -> None:
        self._heartbeat.close()
        self._pipeline.close()
        self._deliver([Failed(key, "internal", "the server is shutting down") for key in list(self._senders)])
        self._metrics.close()

    def _deliver(self, messages: list[Message]) -> None:
        for message in messages:
            is_last = isinstance(message, Done | Failed)
            response = pb.InferenceResponse([pb.Tensor("message_out", codec.encode(message))])
            with self._lock:
                if sender := self._senders.get(message.request_id):
                    sender.send(response, FINAL if is_last else 0)
                if is_last:
                    self._senders.pop(message.request_id, None)
                    self._ended.add(message.request_id)
