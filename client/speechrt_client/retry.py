"""When a client sends a request again."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Generator, Iterable

from speechrt.errors import BusyError, SynthesisError
from speechrt.models.registry import FAMILIES
from speechrt.speech import Speech

DEFAULT_TIMEOUT_SECONDS = 1800


class RetryPolicy:
    """Retries a request for up to `seconds` while the server is busy.

    With no `model`, it also tries each family's name until the server knows one, and remembers that name.
    """

    def __init__(self, model: str | None, seconds: float) -> None:
        self._models = [model] if model else list(FAMILIES)
        self._seconds = seconds
        self._found = self._models[0]

    def call(self, attempt: Callable[[str], Iterable[Speech]]) -> Generator[Speech, None, None]:
        """Yields the chunks of `attempt(model)`. A refusal comes before any audio, so a retry repeats none."""
        give_up_at = time.monotonic() + self._seconds
        model = self._found
        others = [name for name in self._models if name != model]
        while True:
            try:
                yield from attempt(model)
                return
            except BusyError:
                # The pause is random, so that callers who were refused together do not come back together.
                pause = random.uniform(0.5, 1.5)
                if time.monotonic() + pause > give_up_at:
                    raise
                time.sleep(pause)
            except SynthesisError as error:
                if "unknown model" not in str(error):
                    raise
                if not others:
                    remedy = "check that it is loaded, and name it with --triton-model, or with `model` in Python"
                    raise SynthesisError(f"the server has no model {' or '.join(self._models)}; {remedy}") from error
                model = self._found = others.pop(0)
