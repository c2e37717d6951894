"""Whole-utterance synthesis over Triton's HTTP port."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import TYPE_CHECKING

from speechrt.request import Options, Request
from speechrt.speech import Speech
from speechrt.stream import WAKE_SECONDS
from speechrt_client import contract, wire_errors
from speechrt_client.retry import DEFAULT_TIMEOUT_SECONDS, RetryPolicy

if TYPE_CHECKING:
    from typing_extensions import Unpack


class HttpClient:
    """A thread-safe client of Triton's HTTP port. It cannot stream, since Triton streams audio over gRPC only."""

    def __init__(
        self,
        url: str = "127.0.0.1:8000",
        *,
        model: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        wait: bool = True,
    ) -> None:
        self._transport = HttpTransport(url, model, timeout, wait)

    def synthesize(self, text: str, **options: Unpack[Options]) -> Speech:
        return self._transport.synthesize(Request(text, **options))

    def convert(self, source: Speech, **options: Unpack[Options]) -> Speech:
        return self._transport.synthesize(Request("", source=source, **options))


class HttpTransport:
    """Sends a `Request` over HTTP. It is internal, and `HttpClient` is its public face."""

    def __init__(
        self, url: str, model: str | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS, wait: bool = True
    ) -> None:
        self._url = url
        self._timeout = timeout
        self._retry_policy = RetryPolicy(model, timeout if wait else 0)

    def submit(self, request: Request) -> Iterator[Speech]:
        yield self.synthesize(request)

    def synthesize(self, request: Request) -> Speech:
        return next(self._retry_policy.call(lambda model: [self._call_once(model + contract.OFFLINE_SUFFIX, request)]))

    def _call_once(self, model: str, request: Request) -> Speech:
        import tritonclient.http as triton

        inputs = contract.triton_inputs(triton, contract.request_to_tensors(request))
        scheme, _, address = self._url.rpartition("://")
        try:
            client = triton.InferenceServerClient(address, ssl=scheme == "https", network_timeout=self._timeout)
            with client, _waking_for_signals():
                return contract.speech_from_tensors(client.infer(model, inputs).as_numpy)
        except triton.InferenceServerException as error:
            raise wire_errors.http_error(self._url, error.status(), error.message()) from None
        except TimeoutError:
            raise wire_errors.timed_out(self._url, self._timeout) from None
        except (OSError, HTTPException, ValueError):
            raise wire_errors.unreachable(self._url, "HTTP") from None


@contextmanager
def _waking_for_signals() -> Iterator[None]:
    """Wakes the event loop in which tritonclient waits, since a signal that another thread got would not."""
    import gevent

    with gevent.get_hub().loop.timer(WAKE_SECONDS, WAKE_SECONDS) as timer:
        timer.start(lambda: None)
        yield
