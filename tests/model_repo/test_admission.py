"""Tests admission on a simulated server that shares a fixed throughput evenly, with a fake clock."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from speechrt import BusyError, Speech
from speechrt.request import Request
from speechrt_triton.front.admission import Admission
from speechrt_triton.limits import Limits

STREAM = Request("Ten words or so, which take about four seconds to say.", stream=True)


class Server:
    def __init__(self, throughput=4.0, cache_seconds=1e9, **limits):
        self.now, self.throughput, self.cache_seconds = 0.0, throughput, cache_seconds
        self.admission = Admission(Limits(**limits), lambda: self.now)
        self.generated, self.finished = {}, []

    def admit(self, request=STREAM, goes_on=False):
        admitted = self.admission.admit(request, self.admission.load(), self.cache_seconds, goes_on)
        self.generated[admitted] = 0.0
        return admitted

    def run(self, seconds):
        """Advances the clock. Every stream has 20 chunks of a second each."""
        for _ in range(round(seconds / 0.01)):
            self.now, share = self.now + 0.01, 0.01 * self.throughput / max(1, len(self.generated))
            for admitted in list(self.generated):
                self.generated[admitted] += share
                if self.generated[admitted] >= admitted.audio_seconds + 1:
                    self.admission.record_audio(admitted, 1.0)
                if admitted.audio_seconds == 20:
                    self.admission.release(admitted)
                    self.finished.append(admitted)
                    del self.generated[admitted]

    def offered_five_times_too_much(self):
        for _ in range(1000):
            with suppress(BusyError):
                self.admit()
            self.run(4 / self.throughput)
        return sum(admitted.underruns for admitted in self.finished), 20 * len(self.finished) / self.now


@pytest.mark.parametrize("throughput", [2.5, 4, 12])
def test_under_overload_streams_keep_playing_and_the_server_stays_full(throughput):
    underruns, generated = Server(throughput).offered_five_times_too_much()
    assert underruns == 0 and generated > 0.95 * throughput
    assert Server(throughput, min_pace=0).offered_five_times_too_much()[0] > 100


def test_a_server_that_cannot_keep_up_with_one_stream_has_none_to_protect():
    server = Server(0.1)
    server.admit()
    server.run(50)
    assert server.admit() and server.admission.load().requests == 2


def test_a_caller_who_pauses_keeps_nobody_out_and_is_no_underrun():
    server = Server(2.5)
    paused = server.admit()
    server.run(6)
    server.admission.set_unread(paused, 14)
    server.now += 100
    assert server.admission.load().ceiling == float("inf")
    server.admission.set_unread(paused, 0)
    server.run(3)
    assert (server.finished, paused.underruns) == ([paused], 0)


def test_the_queue_counts_requests_without_audio_but_not_live_ones():
    server = Server(max_queue=2)
    for request in (replace(STREAM, live=True), STREAM, replace(STREAM, stream=False)):
        server.admit(request)
    with pytest.raises(BusyError, match="2 requests wait"):
        server.admit()
    server.run(1)
    assert server.admission.load().queue == 0


def test_the_cache_is_counted_for_streams_and_once_for_each_voice():
    assert Server(cache_seconds=0).admit()
    server = Server(cache_seconds=13)
    server.admit()
    with pytest.raises(BusyError, match="cache has no room"):
        server.admit(replace(STREAM, voice="another"))
    server.admit()
    with pytest.raises(BusyError, match="cache has no room"):
        server.admit()
    assert server.admit(replace(STREAM, stream=False))


def test_speech_that_goes_on_has_only_a_hard_limit():
    server = Server(max_requests=2, max_queue=1, cache_seconds=0)
    for _ in range(4):
        server.admit(goes_on=True)
    with pytest.raises(BusyError, match="4 requests are in progress"):
        server.admit(goes_on=True)


def test_long_recordings_have_a_budget():
    server, long = Server(), Request("", source=Speech(np.zeros(300 * 48_000, np.float32), 48_000))
    for _ in range(10):
        server.admit(long)
    with pytest.raises(BusyError, match="long recordings"):
        server.admit(long)
    assert server.admit()
