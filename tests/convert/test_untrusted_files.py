"""A model or voice that someone else made reads no other file."""

import json
import shutil
import zipfile

import onnx
import pytest
from onnx.external_data_helper import set_external_data

from speechrt import InputError, ModelError, Voice
from speechrt.models.cosyvoice.config import SPEAKER_ENCODER_FILE
from speechrt.models.cosyvoice.frontend.voice_encoder import SpeakerEncoder
from speechrt.voices.lookup import preset_voice
from speechrt.voices.store import MAX_CLIP_BYTES, VoiceRecord
from speechrt_app.loading import converted
from tests.helpers.records import edit_record


def test_a_converted_model_names_no_file_outside_itself(seeded_model, tmp_path):
    (tmp_path / "secret").write_text("1")
    config = shutil.copytree(seeded_model.path, tmp_path / "model") / "config.json"
    for name in ("../secret", str(tmp_path / "secret")):
        edit_record(config, files={name: 1})
        with pytest.raises(ModelError, match="is outside the folder"):
            converted(config.parent, out=tmp_path / "deep" / "out")


def test_a_transcript_may_link_only_to_where_its_clip_is(checkpoint, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for suffix, refused in ((".txt", True), (".wav", False)):
        file = checkpoint / f"voices/low{suffix}"
        file.symlink_to(file.rename(blobs / suffix))
        if refused:
            with pytest.raises(ModelError, match=r"low\.txt is a link to another folder"):
                converted(checkpoint, out=tmp_path / "out")
    assert (
        preset_voice(converted(checkpoint, out=tmp_path / "out"), "low").transcript
        == (blobs / ".txt").read_text().strip()
    )


def test_an_encoders_weights_cannot_lie_in_another_folder(seeded_model, tmp_path):
    network = onnx.load(seeded_model.path / SPEAKER_ENCODER_FILE)
    weight = max(network.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "secret").write_bytes(weight.raw_data)
    set_external_data(weight, "../secret")
    weight.ClearField("raw_data")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / SPEAKER_ENCODER_FILE).write_bytes(network.SerializeToString())
    with pytest.raises(ModelError):
        SpeakerEncoder(tmp_path / "model")


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile low.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nlow.wav\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_is_no_clip(checkpoint, monkeypatch, playlist):
    monkeypatch.chdir(checkpoint / "voices")
    (checkpoint / "voices/list.m3u8").write_text(playlist)
    with pytest.raises(InputError, match=r"cannot read list\.m3u8 as audio"):
        Voice.from_file("list.m3u8")


@pytest.mark.parametrize(
    ("fields", "clip"),
    [({}, bytes(MAX_CLIP_BYTES + 1)), ({"created_at": "x"}, b""), ({"transcript": []}, b"")],
    ids=range(3),
)
def test_a_made_up_voice_file_is_an_error_that_hides_no_other(store, seeded_model, fields, clip):
    store.add(VoiceRecord("good"), (seeded_model.path / "voices/low.wav").read_bytes())
    with zipfile.ZipFile(store.folder / "bad.voice", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("voice.json", json.dumps({"format": "speechrt-voice", "version": 1, "name": "bad"} | fields))
        archive.writestr("clip", clip)
    with pytest.raises(ModelError, match="save the voice again"):
        store.load("bad")
    assert [record.name for record in store.records()] == ["good"]
