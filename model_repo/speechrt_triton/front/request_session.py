"""One admitted request, as its caller sees it: audio out, text and receipts in, and exactly one end."""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from speechrt.errors import DeadlineError, InputError
from speechrt.pipeline.messages import AppendText, Audio, Cancel, Control, Credit, EndText, Message, Opened
from speechrt.request import Request
from speechrt_client.contract import Caller, MoreText
from speechrt_triton.front.request_log import log_request
from speechrt_triton.front.shared_admission import SharedAdmission
from speechrt_triton.limits import DEADLINE_CHARACTERS
from speechrt_triton.logs import Cancelled

if TYPE_CHECKING:  # only Triton has its Python API
    from speechrt_triton.front.response_sender import ResponseSender

# Far below the LLM's lead, and rare enough to cost little.
_CREDIT_EVERY_TOKENS = 100


class RequestSession:
    def __init__(
        self,
        name: str,
        request: Request,
        caller: Caller,
        reply: ResponseSender,
        desk: SharedAdmission,
        post: Callable[[Control], None],
    ) -> None:
        """`name` is the caller's id for the request. It raises if the request is not admitted."""
        self.name, self.request, self.id = name, request, f"{name}/{uuid.uuid4().hex}"
        self._is_paced, self._reply, self._admission, self._post = caller.paced, reply, desk, post
        self._lock, self._has_ended, self._truncated = threading.RLock(), False, False
        #: None once the stages know the request. They drop what comes before that.
        self._held: list[Control] | None = []
        #: Tokens and seconds of each chunk that was sent, and not yet read.
        self._unread: deque[tuple[int, float]] = deque()
        self._chunks_read = self._tokens_read = self._tokens_credited = self._characters = 0
        self._count(request.text)
        self._ticket = desk.admit(request, caller.goes_on)
        self._active_at = self._ticket.opened_at

    def take(self, message: Message) -> None:
        """What the stages send."""
        with self._lock:
            if self._has_ended:
                return
            if isinstance(message, Opened):
                held, self._held = self._held or [], None
                for control in held:
                    self._post(control)
            elif isinstance(message, Audio):
                self._active_at, self._truncated = time.monotonic(), self._truncated or message.speech.truncated
                with self._admission.admission() as admission:
                    admission.sent(self._ticket, message.speech.seconds)
                self._reply.send(message.speech)
                self._unread.append((message.num_tokens, message.speech.seconds))
                self.mark_read(self._chunks_read + (not self._is_paced))

    def mark_read(self, chunks: int) -> None:
        """The caller has taken this many chunks in all."""
        with self._lock:
            while self._unread and self._chunks_read < chunks:
                self._chunks_read, self._active_at = self._chunks_read + 1, time.monotonic()
                self._tokens_read += self._unread.popleft()[0]
            with self._admission.admission() as admission:
                admission.set_unread(self._ticket, sum(seconds for _, seconds in self._unread))
            if self._tokens_read - self._tokens_credited >= _CREDIT_EVERY_TOKENS:
                self._tokens_credited = self._tokens_read
                self._post(Credit(self.id, self._tokens_read))

    def add(self, more: MoreText) -> None:
        with self._lock:
            if not self.request.live:
                raise InputError("`continues` names a request that takes no text; send it with `live`")
            try:
                self._count(more.text)
            except InputError as error:
                self.end(error)
                return
            send = self._post if self._held is None else self._held.append
            if more.text:
                self._active_at = time.monotonic()
                send(AppendText(self.id, more.text))
            if more.is_last:
                send(EndText(self.id))

    def check(self) -> None:
        """Ends it if its caller has left or its time is up, whatever the stages are doing."""
        limits, now = self._admission.limits, time.monotonic()
        allowed = limits.deadline_seconds * max(1, self._characters / DEADLINE_CHARACTERS)
        with self._lock:
            if self._has_ended:  # Triton must not be asked about a finished request
                return
            if self._reply.is_cancelled():
                self.end(Cancelled())
            elif now - self._ticket.opened_at > allowed:
                self.end(DeadlineError(f"the request was not done in {allowed:g} s; raise --deadline-seconds"))
            elif now - self._active_at > limits.idle_seconds:
                lack = "audio was read" if self._unread else "text came" if self.request.live else "audio was made"
                self.end(DeadlineError(f"no {lack} for {limits.idle_seconds:g} s; send the request again"))

    def end(self, error: Exception | None) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._has_ended = True
            with (
                self._admission.admission() as admission
            ):  # first, so that the caller's next request finds the place free
                admission.leave(self._ticket)
            if error:
                self._post(Cancel(self.id))
            log_request(self.name, self._reply.end(error), self._ticket, self._truncated)

    def _count(self, text: str) -> None:
        limits = self._admission.limits
        self._characters += len(text)
        if self._characters > limits.max_characters:
            raise InputError(f"the text is over {limits.max_characters} characters; send it in parts")
        if not self._is_paced and self._characters > limits.max_buffered_characters:
            cause = f"the text is over {limits.max_buffered_characters} characters"
            raise InputError(f"{cause}; send it in parts, or on a gRPC stream with `paced`")
