"""Streamed and whole synthesis over Triton's gRPC port."""

from __future__ import annotations

import queue
import threading
import uuid
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from speechrt.errors import BusyError, InputError
from speechrt.request import Options, Request
from speechrt.speech import Speech
from speechrt_client import contract
from speechrt_client.retry import DEFAULT_TIMEOUT_SECONDS, RetryPolicy

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GrpcClient:
    """Thread-safe: each call has a gRPC stream of its own, so cancelling one leaves the others alone."""

    def __init__(
        self,
        url: str = "127.0.0.1:8001",
        *,
        model: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        wait: bool = True,
    ) -> None:
        """`timeout` is the longest wait, in seconds, for the next audio. Without `wait`, a busy server is an error."""
        self._transport = GrpcTransport(url, model, timeout, wait)

    def synthesize(self, text: str, **options: Unpack[Options]) -> Speech:
        return self._transport.synthesize(Request(text, **options))

    def stream(self, text: str, **options: Unpack[Options]) -> Generator[Speech, None, None]:
        """The request is sent when the first chunk is asked for. Closing the generator cancels it."""
        return self._transport.submit(Request(text, stream=True, **options))

    def convert(self, source: Speech, **options: Unpack[Options]) -> Speech:
        return Speech.join(self._transport.submit(Request("", source=source, **options)))


class GrpcTransport:
    """Sends a `Request` over gRPC. It is internal, and `GrpcClient` is its public face."""

    def __init__(
        self, url: str, model: str | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS, wait: bool = True
    ) -> None:
        self._url = url.removeprefix("grpc://")
        self._timeout = timeout
        self._retry_policy = RetryPolicy(model, timeout if wait else 0)

    def synthesize(self, request: Request) -> Speech:
        return Speech.join(self.submit(request, contract.OFFLINE_SUFFIX))

    def submit(self, request: Request, suffix: str = "") -> Generator[Speech, None, None]:
        """A request that is not streamed still comes a segment at a time."""
        return self._retry_policy.call(lambda model: self._call_once(model + suffix, request))

    def _call_once(self, model: str, request: Request) -> Generator[Speech, None, None]:
        import tritonclient.grpc as triton

        request_id, is_paced, has_audio = uuid.uuid4().hex, not model.endswith(contract.OFFLINE_SUFFIX), False
        tensors = {**contract.request_to_tensors(request), **contract.Caller(is_paced).to_tensors()}
        receipts = contract.Receipts(request_id, request)
        responses: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        client, has_ended = triton.InferenceServerClient(self._url), False

        def send(more: contract.Continuation) -> None:
            with suppress(triton.InferenceServerException):  # its cause is among the responses
                client.async_stream_infer(model, contract.triton_inputs(triton, more.to_tensors()))

        try:
            client.start_stream(lambda result, error: responses.put((result, error)))
            try:
                inputs = contract.triton_inputs(triton, tensors)
                client.async_stream_infer(model, inputs, request_id=request_id, enable_empty_final_response=True)
            except triton.InferenceServerException as error:  # the stream has already failed
                raise contract.unreachable(self._url, "gRPC") from error
            while True:
                result = self._next(responses, has_audio)
                response = result.get_response()
                has_ended = response.parameters["triton_final_response"].bool_param
                if response.outputs:
                    has_audio, speech = True, contract.speech_from_tensors(result.as_numpy)
                    if is_paced and (receipt := receipts.after(speech)):
                        send(receipt)
                    yield speech
                if has_ended:
                    return
        except (InputError, BusyError):
            has_ended = True
            raise
        finally:
            if is_paced and not has_ended:
                send(contract.Stop(request_id))
            if is_paced or has_ended:
                closing = threading.Thread(target=client.stop_stream, daemon=True)
                closing.start()
                closing.join(contract.CLOSING_SECONDS)
            client.stop_stream(cancel_requests=True)
            client.close()

    def _next(self, responses: queue.SimpleQueue[tuple[Any, Any]], has_audio: bool) -> Any:
        try:
            result, error = responses.get(timeout=self._timeout)
        except queue.Empty:
            raise contract.server_error(self._url, f"no audio came for {self._timeout:g} s") from None
        if error is None:
            return result
        if error.status() == "StatusCode.UNAVAILABLE":
            raise contract.cut_off(self._url) if has_audio else contract.unreachable(self._url, "gRPC")
        raise contract.server_error(self._url, error.message())
