"""The in-process way to synthesise. It runs the same stage objects as the Triton ensemble."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from speechrt.errors import SynthesisError
from speechrt.pipeline.messages import Cancel, Done, Failed, Message, Opened, Start
from speechrt.pipeline.worker import Pipeline, Sink
from speechrt.request import Options, Request
from speechrt.speech import Speech
from speechrt.stream import Mailbox, Stream
from speechrt.text.live import Granularity

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Engine:
    """Get one from `speechrt_app.load`. It is thread-safe, and batches whatever requests overlap."""

    def __init__(self, start: Callable[[Sink], Pipeline], sample_rate: int, backend: str, precision: str) -> None:
        self.sample_rate = sample_rate
        self.backend = backend
        self.precision = precision
        self._core = EngineCore(start)

    def synthesize(self, text: str, **options: Unpack[Options]) -> Speech:
        """Block until the whole utterance is ready. The flow uses full attention."""
        return self._core.synthesize(Request(text, **options))

    def stream(
        self, text: str = "", *, live: bool = False, granularity: Granularity = "sentence", **options: Unpack[Options]
    ) -> Stream:
        """Start a stream, to read with `for` or `async for`.

        With `live`, more text may be appended to it, and is spoken by the sentence, the clause or the token.
        """
        return self._core.submit(Request(text, stream=True, live=live, granularity=granularity, **options))

    def convert(self, source: Speech, **options: Unpack[Options]) -> Speech:
        """The same words and timing in another voice."""
        return self._core.synthesize(Request("", source=source, **options))

    def close(self) -> None:
        """Stop the stages. Streams that have not ended raise `SynthesisError`."""
        self._core.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class EngineCore:
    """Runs requests through a pipeline in this process. It is internal, and `Engine` is its public face."""

    def __init__(self, start: Callable[[Sink], Pipeline]) -> None:
        self._router = _Router()
        self._pipeline = self._router.pipeline = start(self._router.deliver)
        # The finalizer runs at exit too, since a thread that is still inside torch would abort the interpreter.
        self.close = weakref.finalize(self, self._router.close)

    def submit(self, request: Request) -> Stream:
        request_id = uuid.uuid4().hex
        stream = Stream(request_id, self._router.open(request_id), self._send, request.live)
        self._send(Start(request_id, request))
        return stream

    def synthesize(self, request: Request) -> Speech:
        with self.submit(request) as stream:
            return Speech.join(stream)

    def gauges(self) -> dict[str, dict[str, float]]:
        return {stage.name: stage.gauges() for stage in self._pipeline.stages}

    def _send(self, message: Message) -> None:
        """A stream holds this bound method, which keeps the pipeline alive for as long as the stream is."""
        self._pipeline.submit(message)


class _Router:
    """Hands the last stage's output to the stream that waits for it."""

    pipeline: Pipeline

    def __init__(self) -> None:
        self._mailboxes: dict[str, Mailbox] = {}
        self._lock = threading.RLock()
        self._closed = False

    def open(self, request_id: str) -> Mailbox:
        with self._lock:
            if self._closed:
                raise SynthesisError("the engine is closed; load the model again")
            return self._mailboxes.setdefault(request_id, Mailbox())

    def deliver(self, messages: list[Message]) -> None:
        for message in messages:
            with self._lock:
                take = self._mailboxes.pop if isinstance(message, Done | Failed) else self._mailboxes.get
                mailbox = take(message.request_id, None)
            if isinstance(message, Failed):
                # Stages before the one that failed are still working.
                self.pipeline.submit(Cancel(message.request_id))
            if mailbox is not None and not isinstance(message, Opened):
                mailbox.put(message)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.pipeline.close()
        self.deliver([Failed(key, "internal", "the engine was closed mid-request") for key in list(self._mailboxes)])
