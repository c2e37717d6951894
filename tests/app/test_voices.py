import os

import pytest
import torch

from speechrt import InputError, Voice
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend, encoder_name
from speechrt.pipeline.messages import Start
from speechrt.request import Request
from speechrt.voices.lookup import VoiceLookup
from tests.support import SEEDED, drive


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
    ],
)
def test_a_bad_speaker_file_runs_nothing_and_saves_nothing(speechrt, store, tmp_path, content, message):
    torch.save(content, "spk2info.pt")
    code, _, errors = speechrt("voices", "import", "spk2info.pt", "--model", SEEDED)
    assert code == 2 and message in errors and not store.names() and not (tmp_path / "ran").exists()
