"""The part of a recording that a saved voice uses, tried on speech with noise, breaths and clicks around it."""

import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

from speechrt import InputError, Speech, Voice
from speechrt.errors import VoiceError
from speechrt.speech_writer import encode_whole
from speechrt.voices import excerpt
from speechrt.voices.excerpt import Limits
from speechrt.voices.store import VoiceRecord
from speechrt_convert.sources import SHIPPED
from tests.helpers.audio import float_wav, tone
from tests.support import ROOT

LINDA = Voice.from_file(path := SHIPPED["mini"] / "voices/linda.wav", path.with_suffix(".txt").read_text())
SPEECH, WORDS, RATE = LINDA.samples, LINDA.transcript, LINDA.sample_rate
SECONDS = len(SPEECH) / RATE


def noise(seconds, db, slope=0.5, lowest_hz=20):
    """Returns noise whose level is relative to the speech. Its slope is 0 for white, 0.5 for pink and 1 for brown."""
    length = round(seconds * RATE)
    hz = np.fft.rfftfreq(length, 1 / RATE)
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=length)) * (hz >= lowest_hz) / hz.clip(1) ** slope
    samples = np.fft.irfft(spectrum, length)
    return samples / samples.std() * SPEECH.std() * 10 ** (db / 20)


def silence(seconds):
    return np.zeros(round(seconds * RATE))


def hum(seconds, db):
    return sum(tone(100 * k, seconds, RATE, SPEECH.std() * 10 ** (db / 20) / k) for k in range(1, 6))


def over(background, *sounds):
    """Adds each sound, given with its time in seconds, to the background."""
    samples = background.astype(np.float32)
    for seconds, sound in sounds:
        samples[round(seconds * RATE) :][: len(sound)] += sound
    return samples


BREATH = noise(0.4, -18, 1, 800) * np.hanning(round(0.4 * RATE))
CLICK = noise(0.01, 12, 0)


@pytest.fixture
def save(store):
    def save(samples, transcript=None, **limits):
        record, warnings = store.add(VoiceRecord("a", transcript), float_wav(samples), "the clip", Limits(**limits))
        return record.span, warnings

    return save


@pytest.mark.parametrize(
    "background",
    [silence(34), noise(34, -40), noise(34, -20, 0), hum(34, -15), np.r_[silence(8), noise(26, -25)]],
    ids=["nothing", "room", "hiss", "hum", "a fan starts"],
)
def test_silence_breaths_and_clicks_are_trimmed_from_both_ends(save, store, background):
    samples = over(background, (0.3, CLICK), (5, BREATH), (15, SPEECH), (28, BREATH), (33.5, CLICK))
    (start, end), warnings = save(samples, WORDS)
    assert 14.3 < start < 14.9 and 15 + SECONDS - 0.1 < end < 15 + SECONDS + 0.7
    assert warnings[-1] == f"silence was trimmed, so the voice uses the clip from {start:.1f} to {end:.1f} s"
    assert np.array_equal(store.load("a").samples, samples[round(start * RATE) : round(end * RATE)])
    assert store.clip("a") == float_wav(samples)


@pytest.mark.parametrize(
    ("gap", "ending"),
    [(-0.2, noise(1, -30, 0, 4000)), (3, noise(0.5, -8, 1, 600)), (3, SPEECH[: RATE * 3 // 4] / 20)],
    ids=["a long s below the hum", "a whisper", "a quiet word"],
)
def test_a_quiet_ending_is_kept(save, gap, ending):
    at = 3 + SECONDS + gap
    (_, end), _ = save(over(hum(15, -25) + noise(15, -55), (3, SPEECH), (at, ending)), WORDS)
    assert 0 < end - (at + len(ending) / RATE) < 1


def test_a_tidy_clip_is_used_whole_and_stays_readable_by_earlier_releases(save, store):
    assert save(SPEECH, WORDS) == (None, [])
    with zipfile.ZipFile(store.folder / "a.voice") as archive:
        fields = json.loads(archive.read("voice.json"))
    with zipfile.ZipFile(ROOT / "tests/data/voices_1/recorded.voice") as archive:
        assert fields["version"] == 1 and fields.keys() == json.loads(archive.read("voice.json")).keys()


def test_margins_do_not_push_speech_over_the_limit(save):
    (start, end), _ = save(over(silence(36), (3, SPEECH), (33 - SECONDS, SPEECH)), WORDS)
    assert start <= 3.05 and end >= 32.8 and end - start <= 30


@pytest.mark.parametrize("spoil", [lambda x: x + noise(len(x) / RATE, -8), lambda x: np.clip(30 * x, -1, 1)])
def test_a_long_clip_gives_its_cleanest_stretch_cut_in_pauses(save, spoil):
    sentence = np.r_[silence(0.3), SPEECH, silence(0.3)]
    samples = np.r_[spoil(np.tile(sentence, 5)), sentence, sentence, spoil(np.tile(sentence, 2))]
    (start, end), warnings = save(samples)
    each = len(sentence) / RATE
    assert start == pytest.approx(5 * each, abs=0.4) and end == pytest.approx(7 * each, abs=0.4)
    assert len(warnings) == 1 and f"its best stretch, from {start:.1f} to {end:.1f} s" in warnings[0]


def test_a_long_clip_with_no_pause_still_gives_a_stretch(save):
    (start, end), warnings = save(noise(45, 0))
    assert 5 <= end - start <= 12 and "no speech" in warnings[0]


def test_a_transcript_forbids_cutting_speech_until_a_part_is_chosen(save, store):
    samples = np.tile(SPEECH, 10)
    with pytest.raises(InputError, match="would make the transcript wrong"):
        save(samples, WORDS)
    assert save(samples, WORDS, start=8 * SECONDS, end=9 * SECONDS)[1] == []
    assert np.array_equal(store.load("a").samples, SPEECH)
    assert save(samples, WORDS, start=9 * SECONDS, end=1e308)[0] == pytest.approx((9 * SECONDS, 10 * SECONDS))
    assert "best stretch" in save(samples, "You are a helpful assistant.<|endofprompt|>")[1][-1]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"start": -1}, "start is -1"),
        ({"end": float("nan")}, "end is nan"),
        ({"start": 2, "end": 1}, "end must be after the start"),
        ({"start": 1e308}, r"the clip lasts 9\.4 s"),
        ({"start": 5}, "that was read is silent"),
    ],
)
def test_a_wrong_part_is_refused(save, limits, message):
    with pytest.raises(InputError, match=message):
        save(np.r_[SPEECH, silence(5)], **limits)


@pytest.mark.parametrize(
    ("samples", "found"),
    [
        (noise(5, 0, 0), "no speech"),
        (noise(5, 0, 1) * tone(1, 5, RATE, 1) ** 4, "no speech"),
        (over(hum(5, -10), *((at, 10 * BREATH) for at in range(5))), "no speech"),
        (SPEECH[: RATE // 2], "only 0.5 s of speech"),
        (over(noise(6, -20), (3, SPEECH[: RATE // 2])), "only 0.5 s of speech"),
    ],
    ids=["hiss", "gusts", "breaths over a hum", "half a second", "half a second in noise"],
)
def test_too_little_speech_gets_a_warning(save, samples, found):
    assert save(samples)[1][0].startswith(f"{found} was found")


def test_only_the_start_of_a_very_long_recording_is_read(store, monkeypatch):
    monkeypatch.setattr(excerpt, "MAX_SOURCE_SECONDS", 20)
    samples = over(silence(510), (0, SPEECH), (500, SPEECH))
    content = encode_whole(Speech(samples, RATE), "wav", None)
    tracemalloc.start()
    try:
        record, warnings = store.add(VoiceRecord("a"), content)
        assert tracemalloc.get_traced_memory()[1] < samples.nbytes
    finally:
        tracemalloc.stop()
    assert record.span[1] < 5 and "only the first 20 s of the recording are read" in warnings
    with pytest.raises(InputError, match="would make the transcript wrong"):
        store.add(VoiceRecord("a", WORDS), content)
    with pytest.raises(InputError, match="start is too late, since only the first 20 s"):
        store.add(VoiceRecord("a"), content, "the clip", Limits(start=200))


def test_a_voice_that_an_earlier_release_saved_keeps_its_silence(store):
    store._write(VoiceRecord("a"), "clip", float_wav(samples := over(silence(12), (4, SPEECH))))
    assert np.array_equal(store.load("a").samples, samples)


def test_a_version_2_voice_opens(store, tmp_path):
    shutil.copytree(ROOT / "tests/data/voices_2", store.folder)
    (tmp_path / "whole.wav").write_bytes(store.clip("part"))
    assert np.array_equal(store.load("part").samples, Voice.from_file(tmp_path / "whole.wav").samples[800:3200])


@pytest.mark.parametrize("span", [[0.4, 0.1], [0, 1e9], [0.1], "ab", 3])
def test_a_stored_span_that_is_wrong_is_reported(store, span):
    store.folder.mkdir()
    with (
        zipfile.ZipFile(ROOT / "tests/data/voices_2/part.voice") as good,
        zipfile.ZipFile(store.folder / "bad.voice", "w") as bad,
    ):
        bad.writestr("voice.json", json.dumps(json.loads(good.read("voice.json")) | {"span": span}))
        bad.writestr("clip", good.read("clip"))
    with pytest.raises(VoiceError, match="wrong field"):
        store.load("bad")
