"""The models that clients call: one streams, the other answers once."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import InputError, SpeechError, first_line
from speechrt.speech import Speech
from speechrt_client import contract
from speechrt_triton import settings
from speechrt_triton.ensemble_caller import EnsembleCaller

_FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class _Front:
    def initialize(self, args: dict[str, str]) -> None:
        self._caller = EnsembleCaller(settings.parameter(args, "ensemble"), settings.parameter(args, "steps").split())

    def finalize(self) -> None:
        self._caller.close()

    def _speak(self, tensors: contract.Tensors, stream: bool, is_cancelled: Callable[[], bool]) -> Iterator[Speech]:
        return self._caller.speak(contract.request_from_tensors(tensors, stream), is_cancelled)


class StreamingFront(_Front):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            threading.Thread(
                target=self._answer, args=(_inputs(request), request.get_response_sender()), daemon=True
            ).start()

    def _answer(self, tensors: contract.Tensors, sender: Any) -> None:
        try:
            for speech in self._speak(tensors, True, sender.is_cancelled):
                sender.send(_response(speech))
        except Exception as error:
            sender.send(_failure(error), _FINAL)
        else:
            # The final flag travels alone: upstream's client drops any audio that comes with it.
            sender.send(flags=_FINAL)


class OfflineFront(_Front):
    def execute(self, requests: list[Any]) -> list[Any]:
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._answer, requests))

    def _answer(self, request: Any) -> Any:
        try:
            return _response(Speech.join(self._speak(_inputs(request), False, request.is_cancelled)))
        except Exception as error:
            return _failure(error)


def _inputs(request: Any) -> contract.Tensors:
    """Copies, since Triton reclaims a request's memory when `execute` returns."""
    return {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}


def _response(speech: Speech) -> Any:
    return pb.InferenceResponse([pb.Tensor(*item) for item in contract.speech_to_tensors(speech).items()])


def _failure(error: Exception) -> Any:
    if isinstance(error, InputError):
        return pb.InferenceResponse(
            error=pb.TritonError(f"{contract.INVALID_PREFIX}{error}", pb.TritonError.INVALID_ARG)
        )
    if not isinstance(error, SpeechError):
        pb.Logger.log_error("".join(traceback.format_exception(error)))
    return pb.InferenceResponse(error=pb.TritonError(first_line(error), pb.TritonError.INTERNAL))
