import os
import shutil
import time
import zipfile

import numpy as np
import pytest

from speechrt import InputError, ModelError, Speech, Voice
from speechrt.errors import VoiceError
from speechrt.speech_writer import encode_whole
from speechrt.voices.advice import warnings_about
from speechrt.voices.store import VoiceRecord
from speechrt_convert.sources import SHIPPED
from tests.helpers.audio import float_wav, tone
from tests.helpers.records import flip_bit
from tests.support import ROOT

LINDA = Voice.from_file(path := SHIPPED["mini"] / "voices/linda.wav", path.with_suffix(".txt").read_text())


def clip(seconds, name="wav", hz=200):
    return encode_whole(Speech(tone(hz, seconds, 8000), 8000), name, None)


@pytest.mark.parametrize("name", ["anna", "../../x", "..", "a/b", "a%2Fb", "<b>小明</b>", ".voice", "a.b"])
def test_any_name_stays_inside_the_store_and_keeps_the_original_clip(store, name):
    store.add(VoiceRecord(name, " Words. "), content := clip(1, "mp3"))
    assert store.names() == [name] and store.clip(name) == content and store.load(name).transcript == "Words."
    assert (
        len([file for file in store.folder.parent.rglob("*") if file.is_file()])
        == len(list(store.folder.iterdir()))
        == 1
    )
    assert store.remove(name) and not store.remove(name) and store.load(name) is None


def test_a_name_is_the_same_however_it_was_typed(store):
    store.add(VoiceRecord("Zoe\u0308 "), clip(1))
    assert store.names() == ["Zoë"] and "Zoe\u0308" in store and "\0" not in store


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", clip(31), "longer than 30 s"),
        ("a", clip(120, "mp3"), "longer than 30 s"),
        ("a", clip(40, hz=0), "is silent"),
        ("a", clip(1, hz=0), "is silent"),
        ("a", b"", "cannot read the clip as audio"),
        ("a", clip(1)[:300], "lasts only"),
        ("a\nb", clip(1), "one line"),
        ("x" * 81, clip(1), "1 to 80 bytes"),
    ],
    ids=range(8),
)
def test_a_refused_clip_leaves_the_earlier_voice(store, name, content, message):
    store.add(VoiceRecord("a"), earlier := clip(0.3))
    with pytest.raises(InputError, match=message):
        store.add(VoiceRecord(name, "Words."), content)
    assert store.clip("a") == earlier and len(list(store.folder.iterdir())) == 1


def test_a_full_disk_leaves_the_earlier_voice_and_a_replaced_one_is_read_anew(store, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    store.add(VoiceRecord("a"), clip(1))
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="No space left"):
        patch.setattr("os.fsync", fail)
        store.add(VoiceRecord("a"), clip(2))
    assert len(store.load("a").samples) == 8000
    store.add(VoiceRecord("a"), clip(29.9))
    assert len(store.load("a").samples) == 239_200 and len(list(store.folder.iterdir())) == 1


def test_a_damaged_or_newer_file_is_named_and_hides_no_other(store, caplog):
    store.add(VoiceRecord("good"), clip(1))
    (store.folder / "cut.voice").write_bytes((store.folder / "good.voice").read_bytes()[:500])
    with zipfile.ZipFile(store.folder / "new.voice", "w") as archive:
        archive.writestr("voice.json", '{"format": "speechrt-voice", "version": 3}')
    assert [record.name for record in store.records()] == ["good"] and len(caplog.records) == 2
    for name, message in (("cut", "is damaged"), ("new", "upgrade speechrt")):
        with pytest.raises(ModelError, match=message):
            store.load(name)


@pytest.mark.parametrize("damage", ["a flipped bit", "another clip"])
def test_a_voice_with_a_damaged_clip_is_not_listed(store, damage):
    for name in ("good", "bad"):
        store.add(VoiceRecord(name), clip(1))
    assert store.usable_names() == ["bad", "good"]
    time.sleep(0.02)  # A file's times advance in ticks.
    if damage == "a flipped bit":
        flip_bit(store.folder / "bad.voice")
    else:
        with (
            zipfile.ZipFile(store.folder / "good.voice") as good,
            zipfile.ZipFile(store.folder / "bad.voice", "w") as bad,
        ):
            bad.writestr("voice.json", good.read("voice.json"))
            bad.writestr("clip", clip(0.5))
    assert store.usable_names() == ["good"]
    for read in (store.load, store.clip):
        with pytest.raises(VoiceError, match=r"bad\.voice is damaged"):
            read("bad")
    assert store.remove("bad")


def test_a_folder_that_cannot_be_written_is_named_only_in_private(store, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(VoiceError, match=str(store.folder)) as failure:
        store.add(VoiceRecord("anna"), clip(1))
    assert failure.value.public.startswith("cannot save the voice") and "/" not in failure.value.public


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("value", [3e38, -1e6, 33])
def test_an_absurd_sample_is_refused(store, value, channels):
    samples = np.tile(tone(200, 1)[:, None], channels)
    samples[100] = value
    with pytest.raises(InputError, match=r"times full scale|infinite"):
        store.add(VoiceRecord("a"), float_wav(samples))
    assert store.names() == []


def test_a_clip_a_little_over_full_scale_keeps_its_samples(store):
    store.add(VoiceRecord("a"), float_wav(samples := 4 * LINDA.samples / np.abs(LINDA.samples).max()))
    assert np.array_equal(store.load("a").samples, samples)


@pytest.mark.parametrize("samples", [np.r_[3e38, LINDA.samples[1:]], 32_768 * LINDA.samples], ids=["spike", "unscaled"])
def test_an_absurd_clip_that_an_earlier_release_saved_is_turned_down(store, samples):
    store._write(VoiceRecord("a"), "clip", float_wav(samples))
    loaded = store.load("a").samples
    assert np.abs(loaded).max() == 1 and np.corrcoef(loaded[1:], LINDA.samples[1:])[0, 1] > 0.99


def test_version_1_voices_open(store):
    shutil.copytree(ROOT / "tests/data/voices_1", store.folder)
    recorded, imported = store.load("recorded"), store.load("imported")
    assert (recorded.transcript, len(recorded.samples), store.record("recorded").consent) == ("Hum.", 2400, "yes")
    assert (imported.conditioning.tensors["tokens"].tolist(), imported.conditioning.tensors["mel"].shape) == (
        [1, 2],
        (4, 80),
    )


@pytest.mark.parametrize(
    ("samples", "transcript", "warning"),
    [
        (LINDA.samples, LINDA.transcript, None),
        (LINDA.samples / 30, LINDA.transcript, None),
        (np.pad(LINDA.samples, 200_000), LINDA.transcript, None),
        (LINDA.samples, "今天天气很好，我们一起去公园散步。", None),
        (np.clip(8 * LINDA.samples, -1, 1), None, "clipped"),
        (LINDA.samples, "Hello.", "too short"),
        (LINDA.samples, LINDA.transcript * 4, "too long"),
        (np.append(LINDA.samples, tone(200, 0.1)), LINDA.transcript, "ends in mid-sound"),
    ],
    ids=range(8),
)
def test_warnings(samples, transcript, warning):
    found = warnings_about(Voice(samples, LINDA.sample_rate, transcript))
    assert [warning in message for message in found] == [True] * bool(warning), found
