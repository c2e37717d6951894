"""The models that clients call: one streams, the other answers once. Each request has a thread."""

from __future__ import annotations

import threading
from typing import Any

from speechrt.errors import InputError
from speechrt.pipeline.messages import Start
from speechrt.pipeline.stage import RecentIds
from speechrt_client import contract, stream_control
from speechrt_triton.front.ensemble_client import EnsembleClient
from speechrt_triton.front.request_log import log_request
from speechrt_triton.front.request_session import RequestSession
from speechrt_triton.front.response_sender import ResponseSender
from speechrt_triton.front.shared_admission import SharedAdmission
from speechrt_triton.logs import Cancelled, log_to_stderr
from speechrt_triton.settings import Settings

_CHECK_SECONDS = 0.05


class _FrontModel:
    """A Triton Python model that admits each request and runs it through the ensemble."""

    streams: bool

    def initialize(self, args: dict[str, str]) -> None:
        log_to_stderr()
        settings = Settings(args)
        settings.apply_to_process()
        address, limits = settings.grpc_address(), settings.limits()
        ensemble, steps = settings.text("ensemble"), settings.text("step_models").split()
        self._status_table, row = settings.join_status_table()
        self._ensemble = EnsembleClient(address, ensemble, steps, self._status_table.secret)
        self._admission = SharedAdmission(self._status_table, row, limits)
        self._sessions: set[RequestSession] = set()
        #: The live and paced sessions, which a continuation can name, by their callers' ids.
        self._by_name: dict[str, RequestSession] = {}
        self._ended = RecentIds()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="speechrt-watch", daemon=True)
        self._watcher.start()

    def finalize(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._ensemble.close()
        self._status_table.leave()

    def execute(self, requests: list[Any]) -> None:
        """Starts or continues each request, in order. It never waits, so that a refusal is quick."""
        for call in requests:
            sender = ResponseSender(call.get_response_sender(), self.streams)
            try:
                tensors = contract.check_sizes({tensor.name(): tensor.as_numpy() for tensor in call.inputs()})
                if "continues" in tensors:
                    self._continue(stream_control.continuation_from_tensors(tensors))
                    sender.end(None)
                else:
                    self._start(call.request_id(), tensors, sender)
            except Exception as error:
                log_request(call.request_id(), sender.end(error))

    def _start(self, name: str, tensors: contract.Tensors, sender: ResponseSender) -> None:
        request = contract.request_from_tensors(tensors, self.streams)
        caller = stream_control.Caller.from_tensors(tensors)
        is_named = request.live or caller.paced
        if is_named and (not name or len(name) > contract.MAX_ID_CHARACTERS or name in self._by_name):
            raise InputError("a live or paced request needs a request id of its own; use a UUID")
        session = RequestSession(
            name, request, caller, sender=sender, admission=self._admission, post=self._ensemble.post
        )
        self._sessions.add(session)
        if is_named:
            self._by_name[name] = session
        try:
            threading.Thread(target=self._run, args=[session], daemon=True).start()
        except RuntimeError as error:  # there is no memory for a thread
            self._close(session, error)

    def _continue(self, continuation: stream_control.Continuation) -> None:
        """Applies a continuation. It may cross its request's end on the wire, which is no error."""
        session = self._by_name.get(continuation.continues)
        if session is None:
            if continuation.continues not in self._ended:
                raise InputError("`continues` names no live request; give the id of one that was sent with `live`")
        elif isinstance(continuation, stream_control.Stop):
            session.end(Cancelled())
        elif isinstance(continuation, stream_control.Receipt):
            session.mark_read(continuation.chunks)
        else:
            session.append_text(continuation)

    def _run(self, session: RequestSession) -> None:
        try:
            self._ensemble.run(Start(session.id, session.request), session.on_message, session.end)
        except Exception as error:
            self._close(session, error)
        else:
            self._close(session, None)

    def _close(self, session: RequestSession, error: Exception | None) -> None:
        self._sessions.discard(session)
        if self._by_name.get(session.name) is session:
            self._ended.add(session.name)
            del self._by_name[session.name]
        session.end(error)

    def _watch(self) -> None:
        """Advances the heartbeat, and checks every session for a cancel or a timeout.

        A request's thread is blocked on the ensemble, and would notice either only at the next chunk.
        """
        while not self._closed.wait(_CHECK_SECONDS):
            self._admission.beat()
            for session in list(self._sessions):
                session.check()


class StreamingFront(_FrontModel):
    """The decoupled model that sends each chunk as a response, over gRPC."""

    streams = True


class OfflineFront(_FrontModel):
    """The model that sends a whole utterance as one response, over unary gRPC or HTTP."""

    streams = False
