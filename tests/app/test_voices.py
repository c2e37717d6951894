import os
import re

import numpy as np
import pytest
import torch

from speechrt import InputError, Voice
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend, encoder_name
from speechrt.pipeline.messages import Start
from speechrt.request import Request
from speechrt.voices.lookup import VoiceLookup
from speechrt_app.evaluation import recognizer
from speechrt_convert.sources import SHIPPED
from tests.helpers.audio import float_wav, tone
from tests.helpers.listening import WHISPER, load_whisper
from tests.support import SEEDED, drive

LINDA, TOM = (Voice.from_file(SHIPPED["mini"] / f"voices/{name}.wav").samples for name in ("linda", "tom"))


def test_add_list_export_replace_and_remove(speechrt, store, seeded_model, tmp_path):
    clip = seeded_model.path / "voices/low.wav"
    code, _, warnings = speechrt("voices", "add", "Anna B", clip, "--ref-text", "Hum.")
    assert code == 0 and "the transcript is too short" in warnings
    assert speechrt("voices")[1] == speechrt("voices", "list")[1] == "Anna B\tHum.\n"
    assert "add --replace" in speechrt("voices", "add", "Anna B", clip)[2]
    assert speechrt("voices", "add", "Anna B", clip, "--replace")[0] == 0
    speechrt("voices", "export", "Anna B", "-o", "again.wav")
    assert (tmp_path / "again.wav").read_bytes() == clip.read_bytes()
    assert [speechrt("voices", "remove", "Anna B")[0] for _ in range(2)] == [0, 2]


def test_a_saved_voice_survives_a_change_of_model(speechrt, store, seeded_model, odd_model, tmp_path):
    clip = seeded_model.path / "voices/low.wav"
    speechrt("voices", "add", "mine", clip)
    for model in (SEEDED, odd_model.path):
        for name, voice in (("saved.wav", ("--voice", "mine")), ("inline.wav", ("--ref-audio", clip))):
            assert speechrt("say", "Hi.", "--model", model, "--seed", 0, *voice, "-o", name)[0] == 0
        assert (tmp_path / "saved.wav").read_bytes() == (tmp_path / "inline.wav").read_bytes()


def test_start_and_end_choose_a_part_and_a_batch_notices_another_part(speechrt, store, tmp_path):
    (tmp_path / "long.wav").write_bytes(float_wav(np.tile(LINDA, 16)))
    (tmp_path / "rows.csv").write_text("id,text,voice\na,Hi.,me")
    add = "voices", "add", "me", "long.wav", "--replace", "--ref-text", "Hello."
    assert "choose a part with --start and --end" in speechrt(*add)[2]
    said = []
    for end, span in (("1:03.5", (60, 63.5)), ("62", (60, 62))):
        assert speechrt(*add, "--start", "1:00", "--end", end)[0] == 0 and store.record("me").span == span
        assert speechrt("batch", "rows.csv", "--out", "out", "--model", SEEDED)[0] == 0
        said.append((tmp_path / "out/a.wav").read_bytes())
    assert said[0] != said[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--start", "1:75"], "is not a time"),
        (["--start", "3", "--end", "2"], "--end must be after"),
        (["--transcribe", "--ref-text", "Hum."], "not allowed with"),
        (["--language", "de"], "are for --transcribe"),
        (["--transcribe"], "no words were heard"),
    ],
)
def test_add_refuses_flags_that_cannot_be_followed(speechrt, store, parrot, tmp_path, flags, message):
    (tmp_path / "hum.wav").write_bytes(float_wav(tone(100, 4)))
    code, _, errors = speechrt("voices", "add", "me", "hum.wav", *flags)
    assert code == 2 and message in errors and not store.names()


def test_the_transcript_is_that_of_the_part_that_is_used(speechrt, store, tmp_path, monkeypatch):
    whisper = load_whisper()
    monkeypatch.setattr(recognizer, "Recognizer", {WHISPER: whisper}.get)
    (tmp_path / "long.wav").write_bytes(float_wav(np.r_[TOM[:24_000], np.zeros(40 * 24_000), LINDA]))
    code, out, warnings = speechrt("voices", "add", "me", "long.wav", "--transcribe", "--asr", WHISPER)
    transcript = store.load("me").transcript
    assert code == 0 and transcript in out and "best stretch" in warnings and "transcript" not in warnings
    assert re.sub(r"[^a-z ]", "", transcript.lower()) == "good morning we are ready now please hold"


@pytest.fixture
def stage(store, seeded_model, loader):
    return CosyVoiceFrontend(seeded_model)


def test_upstreams_speakers_are_imported_and_build_the_clips_prompt(
    speechrt, stage, store, seeded_model, odd_model, loader
):
    voice = Voice.from_file(seeded_model.path / "voices/low.wav", "A low hüm.")
    encoded = stage._encoder.encode(voice)
    tokens, mel, speaker = (
        torch.from_numpy(x)[None]
        for x in (encoded.tensors["tokens"], encoded.tensors["mel"], encoded.tensors["speaker"])
    )
    text = stage._tokenizer.encode("You are a helpful assistant.<|endofprompt|>A low hüm.", markup=True)
    zero_shot = {"prompt_text": torch.tensor([text]).int(), "flow_prompt_speech_token": tokens.int()}
    zero_shot |= {"prompt_speech_feat": mel, "flow_embedding": speaker}
    torch.save({"anna": zero_shot, "中文女": {"embedding": speaker}}, "spk2info.pt")
    assert speechrt("voices", "import", "spk2info.pt", "--model", SEEDED)[0] == 0

    saved, inline, tuned = (
        drive(stage, [Start(str(n), Request("Hi.", given))]) for n, given in enumerate(("anna", voice, "中文女"))
    )
    assert (
        saved[1].prompt_ids.tolist() == inline[1].prompt_ids.tolist()
        and (saved[0].voice.tensors["mel"] == encoded.tensors["mel"]).all()
    )
    assert (
        len(tuned[0].voice.tensors["tokens"]) == 0
        and (tuned[0].voice.tensors["speaker"] == encoded.tensors["speaker"]).all()
    )
    with pytest.raises(InputError, match="imported for another model"):
        VoiceLookup(odd_model, None, encoder_name(odd_model)).find(Request("Hi.", "anna"))


def prompt_with_mel(value):
    mel = torch.zeros(1, 4, 80)
    mel[0, 2, 7] = value
    return {"embedding": torch.ones(192), "speech_token": torch.tensor([1, 2]), "speech_feat": mel}


def test_a_speaker_just_within_the_bound_is_imported_unchanged(speechrt, store):
    torch.save({"a": prompt_with_mel(-9999)}, "spk2info.pt")
    assert speechrt("voices", "import", "spk2info.pt", "--model", SEEDED)[0] == 0
    assert store.load("a").conditioning.tensors["mel"].min() == -9999


class Program:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": {"embedding": Program()}}, "plain tensors"),
        ({"weight": torch.ones(3)}, "not an intact spk2info.pt"),
        ({"good": {"embedding": torch.ones(192)}, "bad": {"embedding": torch.ones(3)}}, "'bad' has no speaker vector"),
        ({"a": {"embedding": torch.ones(192), "speech_token": torch.tensor([9999])}}, "not this model's"),
        ({"a": {"embedding": torch.full((192,), -1e4)}}, "absurd numbers"),
        ({"a": {"embedding": torch.full((192,), torch.nan)}}, "holds NaN"),
        ({"a": prompt_with_mel(3e38)}, "absurd numbers"),
    ],
)
def test_a_bad_speaker_file_runs_nothing_and_saves_nothing(speechrt, store, tmp_path, content, message):
    torch.save(content, "spk2info.pt")
    code, _, errors = speechrt("voices", "import", "spk2info.pt", "--model", SEEDED)
    assert code == 2 and message in errors and not store.names() and not (tmp_path / "ran").exists()
