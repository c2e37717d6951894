import numpy as np
import pytest

from speechrt import Speech
from speechrt_app.evaluation.waveform import clicks, ends_abruptly, is_empty

RATE = 24_000
SEAMS = list(range(2000, 22_000, 1777))


def buzz(hz):
    """Returns a train of sharp pulses, each of which would be a click if it were alone."""
    samples = np.random.default_rng(0).normal(0, 1e-3, RATE)
    samples[:: RATE // hz] += 0.3
    return samples.astype(np.float32)


def tone():
    return (0.3 * np.sin(np.arange(RATE) * 0.05)).astype(np.float32)


@pytest.mark.parametrize("hz", [60, 110, 240])
def test_pitch_pulses_are_no_clicks(hz):
    assert clicks(Speech(buzz(hz), RATE), range(1000, 3000, 13)) == []


def test_the_start_of_a_sound_is_no_click():
    samples = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32) * (np.arange(RATE) >= 5000)
    assert clicks(Speech(samples, RATE), [5000, 1, RATE - 1]) == []


@pytest.mark.parametrize("fault", ["impulse", "header", "offset", "lost samples"])
def test_only_the_seam_with_a_fault_clicks(fault):
    samples, seam = tone(), SEAMS[3]
    if fault == "impulse":
        samples[seam] += 0.02
    elif fault == "header":
        samples[seam : seam + 6] = np.frombuffer(b"RIFF\0\1\0\0WAVE", "<i2") / 32768
    elif fault == "offset":
        samples[seam:] += 0.02
    else:
        samples = np.delete(samples, slice(seam, seam + 40))
    assert clicks(Speech(samples, RATE), SEAMS) == [seam]


def test_empty_and_abrupt():
    assert all(is_empty(Speech(samples, RATE)) for samples in (tone()[:0], tone()[:100], tone() * 1e-3))
    assert not is_empty(Speech(tone(), RATE))
    assert ends_abruptly(Speech(tone(), RATE))
    assert not ends_abruptly(Speech(tone() * np.linspace(1, 0, RATE, dtype=np.float32), RATE))
