import shutil
import zipfile

import numpy as np
import pytest

from speechrt import InputError, ModelError, Speech, Voice
from speechrt.speech_writer import encode_whole
from speechrt.voices.advice import warnings_about
from speechrt.voices.store import VoiceRecord
from speechrt_convert.sources import SHIPPED
from tests.helpers.audio import tone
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
        ("a", clip(1, hz=0), "is silent"),
        ("a", b"", "cannot read the clip as audio"),
        ("a", clip(1)[:300], "lasts only"),
        ("a\nb", clip(1), "one line"),
        ("x" * 81, clip(1), "1 to 80 bytes"),
    ],
    ids=range(7),
)
def test_a_refused_clip_leaves_the_earlier_voice(store, name, content, message):
    store.add(VoiceRecord("a"), earlier := clip(0.3))
    with pytest.raises(InputError, match=message):
        store.add(VoiceRecord(name), content)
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
        archive.writestr("voice.json", '{"format": "speechrt-voice", "version": 2}')
    assert [record.name for record in store.records()] == ["good"] and len(caplog.records) == 2
    for name, message in (("cut", "is damaged"), ("new", "upgrade speechrt")):
        with pytest.raises(ModelError, match=message):
            store.load(name)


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
