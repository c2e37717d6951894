import numpy as np
import pytest

from speechrt.audio.loudness import Leveler
from tests.helpers.audio import tone


def leveled(segments, chunks=1):
    leveler, out = Leveler(24_000), []
    for segment in segments:
        out.append(np.concatenate([leveler.apply(chunk) for chunk in np.array_split(segment, chunks)]))
        leveler.end_segment()
    return out


@pytest.mark.parametrize("chunks", [1, 10])
def test_later_segments_come_to_the_level_of_the_first_whatever_their_pauses(chunks):
    segments = [tone(200, 10, level=level) for level in (0.2, 0.12, 0.33, 0.2)]
    segments[3][24_000:200_000] = 0
    out = leveled(segments, chunks)
    assert np.array_equal(out[0], segments[0])
    assert [float(np.abs(segment[-24_000:]).max()) for segment in out] == pytest.approx([0.2] * 4, rel=0.08)
    assert (
        max(np.abs(np.diff(segment)).max() for segment in out[:3]) < 0.33 * 2 * np.pi * 200 / 24_000
    )  # no step in the gain


def test_the_gain_is_bounded_and_clips_nothing():
    spiky = tone(200, 3, level=0.1)
    spiky[100] = 0.9
    _, quiet, peaked, silent = leveled([tone(200, 3, level=0.5), tone(200, 3, level=0.02), spiky, 0 * spiky])
    assert quiet.max() == pytest.approx(0.04) and peaked.max() == pytest.approx(0.99) and not silent.any()
