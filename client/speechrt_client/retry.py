"""Trying again: under the name of another family, and when a busy server has room."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Generator, Iterable

from speechrt.errors import BusyError, SynthesisError
from speechrt.models.registry import FAMILIES
from speechrt.speech import Speech

DEFAULT_TIMEOUT_SECONDS = 1800


class RetryPolicy:
    def __init__(self, model: str | None, seconds: float) -> None:
        """With no `model`, it is whichever family the server has."""
        self._models, self._seconds = [model] if model else list(FAMILIES), seconds
        self._found = self._models[0]

    def call(self, once: Callable[[str], Iterable[Speech]]) -> Generator[Speech, None, None]:
        """A refusal comes before any audio, so trying again repeats none."""
        give_up_at, model = time.monotonic() + self._seconds, self._found
        others = [name for name in self._models if name != model]
        while True:
            try:
                yield from once(model)
                return
            except BusyError:
                # At random, so that callers who were refused together do not come back together.
                pause = random.uniform(0.5, 1.5)
                if time.monotonic() + pause > give_up_at:
                    raise
                time.sleep(pause)
            except SynthesisError as error:
                if not others or "unknown model" not in str(error):
                    raise
                model = self._found = others.pop(0)
