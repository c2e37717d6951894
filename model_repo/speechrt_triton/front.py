"""The models that clients call: one streams, the other answers once."""

from __future__ import annotations

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import InputError, SpeechError, first_line
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_client import contract
from speechrt_triton import settings
from speechrt_triton.ensemble_caller import EnsembleCaller
from speechrt_triton.live_text import LiveInput, LiveRequests

_FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class _Front:
    def initialize(self, args: dict[str, str]) -> None:
        self._caller = EnsembleCaller(settings.parameter(args, "ensemble"), settings.parameter(args, "steps").split())

    def finalize(self) -> None:
        self._caller.close()


class StreamingFront(_Front):
    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        self._live = LiveRequests()

    def execute(self, requests: list[Any]) -> None:
        """Live text is handled on this thread, which keeps its order."""
        for call in requests:
            sender, tensors = call.get_response_sender(), _inputs(call)
            try:
                if "continues" in tensors:
                    self._live.add(contract.MoreText.from_tensors(tensors))
                    sender.send(flags=_FINAL)
                    continue
                request = contract.request_from_tensors(tensors, stream=True)
                live = self._live.open(call.request_id()) if request.live else None
                threading.Thread(target=self._answer, args=(request, sender, live), daemon=True).start()
            except Exception as error:
                sender.send(_failure(error), _FINAL)

    def _answer(self, request: Request, sender: Any, live: LiveInput | None) -> None:
        try:
            for speech in self._caller.speak(request, sender.is_cancelled, live):
                sender.send(_response(speech))
        except Exception as error:
            sender.send(_failure(error), _FINAL)
        else:
            # The final flag travels alone: upstream's client drops any audio that comes with it.
            sender.send(flags=_FINAL)
        finally:
            if live:
                self._live.close(live)


class OfflineFront(_Front):
    def execute(self, requests: list[Any]) -> list[Any]:
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._answer, requests))

    def _answer(self, call: Any) -> Any:
        try:
            request = contract.request_from_tensors(_inputs(call), stream=False)
            return _response(Speech.join(self._caller.speak(request, call.is_cancelled)))
        except Exception as error:
            return _failure(error)


def _inputs(request: Any) -> contract.Tensors:
    """Copies, since Triton reclaims a request's memory when `execute` returns."""
    return {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}


def _response(speech: Speech) -> Any:
    return pb.InferenceResponse([pb.Tensor(*item) for item in contract.speech_to_tensors(speech).items()])


def _failure(error: Exception) -> Any:
    if isinstance(error, InputError):
        message, code = f"{contract.INVALID_PREFIX}{error}", pb.TritonError.INVALID_ARG
    else:
        message, code = first_line(error), pb.TritonError.INTERNAL
    if not isinstance(error, SpeechError):
        pb.Logger.log_error(_as_utf8("".join(traceback.format_exception(error))))
    return pb.InferenceResponse(error=pb.TritonError(_as_utf8(message), code))


def _as_utf8(text: str) -> str:
    """A message may quote a file name that is not. Triton would refuse it, and the caller would never hear."""
    return text.encode(errors="backslashreplace").decode()
