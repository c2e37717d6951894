"""The models that clients call: one streams, the other answers once. Each request has a thread."""

from __future__ import annotations

import threading
from typing import Any

from speechrt.errors import InputError
from speechrt.pipeline.stage import RecentIds
from speechrt_client import contract
from speechrt_triton import settings
from speechrt_triton.front.ensemble_client import EnsembleClient
from speechrt_triton.front.request_log import log_request
from speechrt_triton.front.request_session import RequestSession
from speechrt_triton.front.response_sender import ResponseSender
from speechrt_triton.front.shared_admission import SharedAdmission
from speechrt_triton.logs import Cancelled, log_to_launcher

_CHECK_SECONDS = 0.05


class _Front:
    streams: bool

    def initialize(self, args: dict[str, str]) -> None:
        log_to_launcher()
        called = settings.parameter(args, "ensemble"), settings.parameter(args, "steps").split()
        self._caller = EnsembleClient(settings.grpc_address(), *called)
        self._admission = SharedAdmission(args["model_name"], settings.status_table(), settings.limits())
        self._exchanges: set[RequestSession] = set()
        #: Those that a caller can send more to.
        self._by_name: dict[str, RequestSession] = {}
        self._ended = RecentIds()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="speechrt-watch", daemon=True)
        self._watcher.start()

    def finalize(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._caller.close()

    def execute(self, requests: list[Any]) -> None:
        """Waits for nothing, so that a refusal is quick. Live text keeps its order."""
        for call in requests:
            reply = ResponseSender(call.get_response_sender(), self.streams)
            try:
                tensors = contract.bounded({tensor.name(): tensor.as_numpy() for tensor in call.inputs()})
                if "continues" in tensors:
                    self._continue(contract.continuation(tensors))
                    reply.end(None)
                else:
                    self._start(call.request_id(), tensors, reply)
            except Exception as error:
                log_request(call.request_id(), reply.end(error))

    def _start(self, name: str, tensors: contract.Tensors, reply: ResponseSender) -> None:
        request, caller = contract.request_from_tensors(tensors, self.streams), contract.Caller.from_tensors(tensors)
        is_named = request.live or caller.paced
        if is_named and (not name or len(name) > contract.MAX_ID_CHARACTERS or name in self._by_name):
            raise InputError("a live or paced request needs a request id of its own; use a UUID")
        exchange = RequestSession(
            name[: contract.MAX_ID_CHARACTERS], request, caller, reply, self._admission, self._caller.post
        )
        self._exchanges.add(exchange)
        if is_named:
            self._by_name[name] = exchange
        try:
            threading.Thread(target=self._answer, args=[exchange], daemon=True).start()
        except RuntimeError as error:  # no memory for a thread
            self._close(exchange, error)

    def _continue(self, more: contract.Continuation) -> None:
        """It may cross its request's end on the wire, which is no error."""
        exchange = self._by_name.get(more.continues)
        if exchange is None:
            if more.continues not in self._ended:
                raise InputError("`continues` names no live request; give the id of one that was sent with `live`")
        elif isinstance(more, contract.Stop):
            exchange.end(Cancelled())
        elif isinstance(more, contract.Receipt):
            exchange.mark_read(more.chunks)
        else:
            exchange.add(more)

    def _answer(self, exchange: RequestSession) -> None:
        try:
            self._caller.speak(exchange.id, exchange.request, exchange.take, exchange.end)
        except Exception as error:
            self._close(exchange, error)
        else:
            self._close(exchange, None)

    def _close(self, exchange: RequestSession, error: Exception | None) -> None:
        self._exchanges.discard(exchange)
        if self._by_name.get(exchange.name) is exchange:
            self._ended.add(exchange.name)
            del self._by_name[exchange.name]
        exchange.end(error)

    def _watch(self) -> None:
        """A request's own thread is blocked on the ensemble, and would notice only at the next chunk."""
        while not self._closed.wait(_CHECK_SECONDS):
            self._admission.beat()
            for exchange in list(self._exchanges):
                exchange.check()


class StreamingFront(_Front):
    streams = True


class OfflineFront(_Front):
    streams = False
