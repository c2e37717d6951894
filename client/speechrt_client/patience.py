"""Waiting for room on a busy server."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Generator, Iterable

from speechrt.errors import BusyError
from speechrt.speech import Speech


def when_admitted(call: Callable[[], Iterable[Speech]], seconds: float) -> Generator[Speech, None, None]:
    """A refusal comes before any audio, so trying again repeats none."""
    give_up_at = time.monotonic() + seconds
    while True:
        try:
            yield from call()
            return
        except BusyError:
            # At random, so that callers who were refused together do not come back together.
            pause = random.uniform(0.5, 1.5)
            if time.monotonic() + pause > give_up_at:
                raise
            time.sleep(pause)
