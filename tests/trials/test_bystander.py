"""What degenerate text costs the other callers, against ordinary text of the same length."""

import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import FULL, eventually
from tests.trials.callers import grpc_stream, raw
from tests.trials.harness import SENTENCE, figure, stopwatch

#: The texts take turns, so that a change in the machine's load meets them all.
SENDERS, TURNS, SAMPLES = 2, 5, 6


def first_audio_seconds(server, text):
    """Times a bystander's first audio, while other callers send `text` again whenever its audio has begun."""
    is_over, times = threading.Event(), []

    def send():
        while not is_over.is_set():
            with closing(grpc_stream(server, text)) as stream:
                next(stream)

    eventually(server.is_idle)
    with ThreadPoolExecutor(SENDERS) as threads:
        senders = [threads.submit(send) for _ in range(SENDERS)]
        try:
            for _ in range(SAMPLES):
                with closing(raw(server, SENTENCE)) as stream, stopwatch(times):
                    next(stream)
        finally:
            is_over.set()
    for sender in senders:
        sender.result()
    return times


@pytest.mark.skipif(not FULL, reason="it only measures times")
@pytest.mark.parametrize("characters", [4096, 1_000_000])
def test_degenerate_text_delays_a_bystander_about_as_much_as_ordinary_text(server, characters):
    waits = {unit: [] for unit in (SENTENCE, "7", "No. ")}
    for _ in range(TURNS):
        for unit, times in waits.items():
            times += first_audio_seconds(server, (unit * (characters // len(unit) + 1))[:characters])
    for unit, times in waits.items():
        print(f"\n{unit[:13]!r} repeated: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
    ordinary, *degenerate = map(statistics.median, waits.values())
    figure(f"{characters} characters: a bystander's median wait over that with prose", max(degenerate) / ordinary, 2)
