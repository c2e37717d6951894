"""Damage to any stored file is found, and is repaired wherever the source is at hand."""

import os
import shutil
import time
import zlib

import pytest

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.errors import VoiceError
from speechrt.formats import checksums
from speechrt.formats.model_folder import ModelFolder
from speechrt.formats.records import read_record, write_record
from speechrt.voices.lookup import preset_voice
from speechrt_app.loading import converted
from speechrt_build.builder import build
from speechrt_build.cosyvoice.family import CosyVoiceBuild
from speechrt_build.recipe import Recipe
from speechrt_convert.drafting import converted_draft
from tests.helpers.records import edit_record, flip_bit
from tests.support import needs_no_gpu

pytestmark = pytest.mark.usefixtures("few_steps")


@pytest.fixture
def model(quick_checkpoint, tmp_path):
    return converted(quick_checkpoint, out=tmp_path / "out")


@pytest.fixture
def convert(speechrt, quick_checkpoint, model):
    return lambda *flags: speechrt("convert", "--model", quick_checkpoint, "--out", model.path, *flags)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-2])


def test_every_converted_file_is_checked(model, speechrt):
    files = {name: content for name, content in contents(model.path).items() if content}
    assert len(files) == 11
    for name, intact in files.items():
        for damage in (flip_bit, cut_short):
            damage(model.path / name)
            code, _, error = speechrt("build", "--model", model.path)
            assert code == 2 and f"{name} is missing, unreadable or damaged; copy" in error and error.count("\n") == 1
            (model.path / name).write_bytes(intact)


def test_a_flipped_bit_is_found_anywhere_in_a_record(tmp_path):
    write_record(path := tmp_path / "record.json", "name", 3, {"rate": 24_000, "checksums": {"a": "0f"}})
    for position in range(path.stat().st_size):
        assert read_record(path, "name", 3, dict)["rate"] == 24_000
        flip_bit(path, position)
        assert read_record(path, "name", 3, dict) is None, position
        flip_bit(path, position)


@pytest.mark.parametrize(
    "names",
    [
        ["vocoder.safetensors", "huggingface/model.safetensors"],
        ["tokenizer.json", "tensorrt-llm/speechrt.json"],
        ["config.json"],
        ["voices/low.wav"],
    ],
)
def test_convert_repairs_a_model_and_its_exports(model, convert, names):
    convert()
    intact = contents(model.path)
    for name in names:
        flip_bit(model.path / name)
    assert convert()[0] == 0 and contents(model.path) == intact


def test_a_preset_may_be_removed_but_may_not_lose_its_transcript(model, tmp_path):
    (model.path / "voices/low.txt").unlink()
    with pytest.raises(ModelError, match=r"low\.txt is missing"):
        converted(model.path)
    (model.path / "voices/low.wav").unlink()
    assert converted(model.path, out=tmp_path / "copy").voice_names() == ["high"]


def test_a_preset_that_breaks_after_the_start_is_named_only_in_private(model):
    (model.path / "voices/low.wav").write_bytes(b"RIFF")
    with pytest.raises(VoiceError, match=r"low\.wav cannot be used") as failure:
        preset_voice(model, "low")
    assert "low" not in failure.value.public


@pytest.mark.parametrize("name", ["draft.json", "draft.safetensors"])
def test_a_damaged_draft_is_converted_again(model, name):
    folder = converted_draft("random:dspark", model)
    intact = contents(folder)
    flip_bit(folder / name)
    with pytest.raises(ModelError, match="is damaged; give --draft"):
        converted_draft(folder, model)
    assert contents(converted_draft("random:dspark", model)) == intact


@needs_no_gpu
def test_damaged_engines_are_refused_and_built_again(model, monkeypatch):
    compile_engines = CosyVoiceBuild.compile

    def with_a_file(self, folder):
        """The `torch` backend stores no engine, and the others take long to build."""
        (folder / "engine").write_bytes(b"intact")
        return compile_engines(self, folder)

    monkeypatch.setattr(CosyVoiceBuild, "compile", with_a_file)
    recipe = Recipe("torch", "fp32", "torch")
    folder = build(model, recipe)
    for name in ("engine", "manifest.json"):
        flip_bit(folder / name)
        with pytest.raises(ModelError, match=r"damaged.*speechrt build"):
            Deployment.open(folder)
        assert Deployment.open(build(model, recipe)) and (folder / "engine").read_bytes() == b"intact"


def test_an_earlier_folder_gets_checksums_only_if_it_is_intact(model, convert, monkeypatch, tmp_path, caplog):
    edit_record(model.path / "config.json", without=["checksums"], version=2)
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda path, mode: False)
        assert converted(model.path).checksums == {}

    intact = shutil.copytree(model.path, tmp_path / "intact")
    converted(intact)
    assert ModelFolder.open(intact).checksums == {name: model.checksums[name] for name in model.files}

    flip_bit(model.path / "vocoder.safetensors")
    assert converted(model.path).checksums == {} and "may be damaged" in caplog.text
    assert "is damaged, so the model is converted again" in convert("--export")[2]
    assert ModelFolder.open(model.path) == model


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    pieces = [os.urandom(1 << 20) * 64, b"the rest"]
    (path := tmp_path / "file").write_bytes(b"".join(pieces))
    time.sleep(2 * checksums._SETTLING_SECONDS)
    crcs = b"".join(zlib.crc32(piece).to_bytes(4, "little") for piece in pieces)
    assert (intact := checksums.checksum(path)) == f"{zlib.crc32(crcs):08x}"
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_piece_crc")
        assert checksums.checksum(path) == intact
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    flip_bit(path, -1)
    os.utime(path, ns=times)
    assert checksums.checksum(path) != intact
