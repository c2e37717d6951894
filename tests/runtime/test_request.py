import wave

import av
import numpy as np
import pytest

from speechrt import InputError, Speech, Voice
from speechrt.request import Request

TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(48_000) / 48_000)).astype(np.float32)


def write_clip(path, codec, channels):
    with path.open("wb") as file, av.open(file, "w", {".m4a": "ipod"}.get(path.suffix, path.suffix[1:])) as container:
        stream = container.add_stream(codec, 48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack(channels), "fltp", "stereo")
        frame.sample_rate = 48_000
        container.mux(stream.encode(frame) + stream.encode(None))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", "pcm_u8"),
        ("take: 1.wav", "pcm_s24le"),
        ("a.wav", "pcm_s32le"),
        ("a.wav", "pcm_f64le"),
        ("a.wav", "pcm_mulaw"),
        ("声.wav", "pcm_f32le"),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.m4a", "aac"),
        ("a.ogg", "libopus"),
        ("a.webm", "libopus"),
    ],
)
def test_clips_are_read_as_the_mean_of_their_channels(tmp_path, name, codec):
    write_clip(tmp_path / name, codec, [2 * TONE, 0 * TONE])
    voice = Voice.from_file(tmp_path / name)
    assert voice.sample_rate == 48_000
    assert len(voice.samples) == pytest.approx(48_000, abs=1500)
    assert voice.samples.std() == pytest.approx(TONE.std(), rel=0.05)


@pytest.mark.parametrize(
    "content", [b"", b"not audio at all", b"RIFF\x24\0\0\0WAVEfmt ", b"ffconcat version 1.0\nfile a.wav\n"]
)
def test_unreadable_clips(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    Speech(TONE, 48_000).save("a.wav")
    (tmp_path / "clip").write_bytes(content)
    with pytest.raises(InputError, match="clip as audio"):
        Voice.from_file("clip")


@pytest.mark.parametrize("channels", [[0 * TONE] * 2, [0 * TONE + 0.2] * 2, [TONE, -TONE], [TONE / 1000] * 2])
def test_silence_is_refused(tmp_path, channels):
    write_clip(tmp_path / "a.wav", "pcm_s16le", channels)
    with pytest.raises(InputError, match=r"a\.wav is silent"):
        Voice.from_file(tmp_path / "a.wav")


def test_thirty_seconds_is_the_limit(tmp_path):
    for samples in (30 * 8000, 30 * 8000 + 1):
        Speech(np.resize(TONE, samples), 8000).save(tmp_path / f"{samples}.wav")
    assert len(Voice.from_file(tmp_path / "240000.wav").samples) == 240_000
    with pytest.raises(InputError, match="longer than 30 s"):
        Voice.from_file(tmp_path / "240001.wav")


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (TONE[:100], 48_000, "lasts only"),
        (TONE, 0, "rate of 0"),
        (TONE * np.nan, 48_000, "NaN"),
        (TONE.astype(np.float64) * 1e300, 48_000, "times full scale"),
        (np.stack([TONE, TONE]), 48_000, "one row"),
        (TONE.astype(np.int16), 48_000, "floats"),
    ],
)
def test_bad_samples(samples, rate, message):
    with pytest.raises(InputError, match=message):
        Voice(samples, rate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " \n"}, "empty"),
        ({"text": "... 🙂"}, "nothing to say"),
        ({"text": "caf\udce9"}, "not valid Unicode"),
        ({"speed": float("nan")}, "speed"),
        ({"language": "Elvish"}, "language 'elvish' is unknown"),
        ({"granularity": "token"}, "is for live text"),
        ({"source": Speech(TONE, 48_000)}, "takes no text"),
        ({"text": "", "source": Speech(TONE[:9], 48_000)}, "the speech to convert lasts only"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 2**63}, "seed"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        Request(**{"text": "Hello", **options})


def test_saved_audio_is_one_clipped_wav(tmp_path):
    Speech(np.array([0, 0.5, -2, 2], np.float32), 24_000).save(tmp_path / "a.wav")
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert (file.getframerate(), file.getnchannels()) == (24_000, 1)
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [0, 16384, -32767, 32767]
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]
