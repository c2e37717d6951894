import numpy as np
import pytest

from speechrt.audio.tempo import Tempo
from tests.helpers.audio import pitch, tone


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_the_length_changes_and_the_pitch_stays_to_the_end(speed):
    tempo, chunks = Tempo(speed, 24_000), np.split(tone(200, 2), 15)
    pieces = [tempo.feed(chunk, chunk is chunks[-1]) for chunk in chunks]
    samples = np.concatenate(pieces)
    assert len(samples) == round(48_000 / speed) and pitch(samples) == pytest.approx(200, abs=2)
    assert len(pieces[-1]) < len(samples) / 3 and samples[-len(samples) // 10 :].std() > 0.15
