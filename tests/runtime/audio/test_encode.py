import io

import numpy as np
import pytest
import soxr

from speechrt import InputError, Speech
from speechrt.audio.encode import FORMATS, AudioEncoder, to_int16
from speechrt.speech_writer import write_chunks
from tests.helpers.audio import decoded, tone

CUTS = [7000, 7001, 7001, 30_000]


def streamed(samples, name, rate=None):
    encoder = AudioEncoder(name, 24_000, rate)
    return [encoder.encode(chunk) for chunk in np.split(samples, CUTS)] + [encoder.finish()]


@pytest.mark.parametrize("name", FORMATS)
def test_every_rate_streams_as_it_is_made_and_decodes_to_its_length(name):
    for rate in FORMATS[name].rates:
        pieces = streamed(tone(440, 2), name, rate)
        samples, decoded_rate = decoded(b"".join(pieces), name, rate)
        assert len(pieces[3]) > len(pieces[-1])
        # MP3 and AAC have whole frames, and a stream cannot go back to say how much of them is padding.
        assert 0 <= len(samples) - 2 * decoded_rate <= {"mp3": 2 * 1152, "aac": 2 * 1024}.get(name, 0)
        assert np.abs(np.fft.rfft(samples, decoded_rate)).argmax() == 440


@pytest.mark.parametrize(
    ("name", "header"), [("wav", b"RIFF"), ("flac", b"fLaC"), ("opus", b"OpusHead"), ("mp3", b"ID3")]
)
def test_there_is_one_header(name, header):
    assert b"".join(streamed(tone(440, 2), name)).count(header) == 1


def test_chunked_resampling_equals_whole_and_does_not_alias():
    samples = tone(1000, 2) + tone(6000, 2)
    chunked = np.frombuffer(b"".join(streamed(samples, "pcm", 8000)), "<i2")
    assert np.abs(chunked - to_int16(soxr.resample(samples, 24_000, 8000))).max() <= 1
    spectrum = np.abs(np.fft.rfft(chunked[4000:12_000]))
    assert spectrum[2000] < spectrum[1000] / 10_000


@pytest.mark.parametrize(("name", "codes"), [("mulaw", b"\xff\x80\x00"), ("alaw", b"\xd5\xaa\x2a")])
def test_g711_has_the_standards_codes_and_whole_frames(name, codes):
    assert all(len(piece) % 160 == 0 for piece in streamed(tone(440, 1.333), name))
    assert AudioEncoder(name, 8000).encode(np.array([0, 1, -1], np.float32), last=True) == codes + codes[:1] * 157


def test_a_rate_that_a_format_lacks_is_refused():
    with pytest.raises(InputError, match="mulaw cannot have a sample rate of 16000; use 8000"):
        AudioEncoder("mulaw", 24_000, 16_000, io.BytesIO())


def test_a_file_written_in_chunks_is_the_one_saved_whole(tmp_path):
    Speech(tone(440, 2), 24_000).save(tmp_path / "whole")
    assert (
        write_chunks((Speech(part, 24_000) for part in np.split(tone(440, 2), CUTS)), tmp_path / "chunks").seconds == 2
    )
    assert (tmp_path / "chunks").read_bytes() == (tmp_path / "whole").read_bytes()
