"""Pauses through the stages of every family."""

import numpy as np
import pytest

from speechrt import InputError, Speech
from speechrt_app import load
from tests.support import FEW_STEPS, SEEDED_V2, VIBE, VOX, eventually


@pytest.fixture(scope="module", params=["cosyvoice3", SEEDED_V2, VIBE, VOX])
def any_engine(request):
    if request.param == "cosyvoice3":
        yield request.getfixturevalue("engine")
    else:
        with load(request.param, backend="torch", steps=FEW_STEPS) as loaded:
            yield loaded


def silences(speech):
    """Returns the seconds of each run of zeros that is longer than a model would make by chance."""
    edges = np.flatnonzero(np.diff(np.concatenate([[False], speech.samples == 0, [False]])))
    return [round(seconds, 2) for seconds in np.diff(edges)[::2] / speech.sample_rate if seconds > 0.05]


def test_each_pause_is_that_much_silence_whatever_the_speed(any_engine):
    text = '[pause:0.5s]A<break time="2200ms"/>B[pause:1s]'
    assert silences(any_engine.synthesize(text, seed=0, speed=2)) == [0.5, 2.2, 1]
    with any_engine.stream(live=True, seed=0) as stream:
        for character in text:
            stream.append(character)
        stream.end()
        chunks = list(stream)
    assert silences(Speech.join(chunks)) == [0.5, 2.2, 1] and chunks[0].seconds == 0.5


def test_pauses_run_only_a_bounded_way_ahead_of_the_reader(any_engine):
    with any_engine.stream("[pause:10s]" * 10) as stream:
        waiting = stream._mailbox._messages
        eventually(lambda: len(waiting) >= 25 and not any_engine._core.gauges()["frontend"]["requests"])
        assert len(waiting) <= 31
        assert sum(chunk.seconds for chunk in stream) == 100


def test_a_pause_closes_a_segment_of_interleaved_text(engine):
    with engine.stream("A [pause:1s] B", live=True, granularity="token", seed=0) as stream:
        stream.end()
        speech = Speech.join(stream)
    assert silences(speech) == [1] and speech.samples[:100].any() and speech.samples[-100:].any()


def test_hours_of_pauses_are_refused(engine):
    with pytest.raises(InputError, match="pauses add up"):
        engine.synthesize("[pause:10s]" * 400)
