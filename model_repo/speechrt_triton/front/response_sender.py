"""Triton's responses to one request."""

from __future__ import annotations

import logging
from typing import Any

import triton_python_backend_utils as pb

from speechrt.errors import BusyError, InputError, SpeechError, UnavailableError
from speechrt.speech import Speech
from speechrt_client import contract, wire_errors

log = logging.getLogger(__name__)

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class ResponseSender:
    """Sends a request's audio through Triton: chunk by chunk if it `streams`, and otherwise joined at the end."""

    def __init__(self, sender: Any, streams: bool) -> None:
        self._sender = sender
        self._streams = streams
        self._chunks: list[Speech] = []

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, speech: Speech) -> None:
        if self._streams:
            self._sender.send(_response(speech))
        else:
            self._chunks.append(speech)

    def end(self, error: Exception | None) -> Exception | None:
        """Sends the final response. Returns the error that the caller got, which may be a failure to join the audio."""
        try:
            # On a stream the final flag travels alone: upstream's client drops any audio that comes with it.
            last = None if error or self._streams else _response(Speech.join(self._chunks))
        except Exception as failure:
            error = failure
        self._sender.send(_failure(error) if error else last, FINAL)
        return error


def _response(speech: Speech) -> Any:
    return pb.InferenceResponse([pb.Tensor(*item) for item in contract.speech_to_tensors(speech).items()])


def _failure(error: Exception) -> Any:
    if not isinstance(error, SpeechError):
        log.error("a front model failed", exc_info=error)
    code = pb.TritonError.UNAVAILABLE if isinstance(error, BusyError | UnavailableError) else pb.TritonError.INTERNAL
    # A message may quote a file name that is not UTF-8. Triton would refuse it, and the caller would never hear.
    message = wire_errors.error_message(error).encode(errors="backslashreplace").decode()
    return pb.InferenceResponse(
        error=pb.TritonError(message, pb.TritonError.INVALID_ARG if isinstance(error, InputError) else code)
    )
