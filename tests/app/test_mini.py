"""Tests the speech of `mini` with a real Whisper, and that `speechrt eval` finds faults that are planted in it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from speechrt import InputError, ModelError, Speech, Voice
from speechrt.engine import EngineCore
from speechrt.formats.manifest import Manifest
from speechrt_app import demo, load
from speechrt_app.evaluation import recognizer
from speechrt_app.evaluation.similarity import SpeakerSimilarity
from speechrt_app.evaluation.wer import compare
from speechrt_app.lists import Item
from speechrt_app.loading import converted
from speechrt_build import linear_trials
from speechrt_convert.cosyvoice import read_config
from speechrt_convert.sources import SHIPPED
from tests.helpers.listening import configurations, load_whisper, write_list
from tests.support import assert_close, relative_error

VOICES = SHIPPED["mini"] / "voices"
# One word is two points here, so these are mostly digits. Whisper's guess at "the" or "gate" turns on any rounding.
LINES = [
    {"text": "Good morning, your flight number is seven three nine, six one five, thank you.", "voice": "linda"},
    {"text": "Hello, your code is five nine zero six, and we will call you again tomorrow.", "voice": "tom"},
    {"text": "Your ticket number is six seven one, nine five three, thank you.", "ref_audio": str(VOICES / "tom.wav")},
    {"text": "Welcome, your account number is 4 2 0 1, and this is your next message."},
]


@pytest.fixture(scope="module")
def whisper():
    return load_whisper()


@pytest.fixture(scope="module")
def mini():
    with load("mini", backend="torch", precision="fp32") as engine:
        yield engine


@pytest.fixture
def evaluate(speechrt, whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(recognizer, "Recognizer", lambda name: whisper)

    def run(lines, *flags):
        base = ("--model", "mini", "--backend", "torch", "--precision", "fp32")
        code, _, err = speechrt("eval", write_list(tmp_path / "list", *lines), *base, *flags)
        assert (code, err) == (0, "")
        return [outcome["summary"] for outcome in configurations(tmp_path / "eval")]

    return run


def found(summary):
    return {fault: count for fault, count in summary["faults"].items() if count}


def test_it_is_at_most_15_megabytes():
    assert sum(file.stat().st_size for file in SHIPPED["mini"].rglob("*") if file.is_file()) <= 15_000_000


@pytest.mark.slow
def test_the_demo_streams_its_sentence_through_triton(whisper, tmp_path):
    command = [sys.executable, "-m", "speechrt_app.demo", "--model", "mini", "--backend", "torch"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=300)
    assert "does not know" not in done.stderr
    clip = Voice.from_file(tmp_path / "demo.wav")
    (transcript,) = whisper.transcribe([Speech(clip.samples, clip.sample_rate)], "en")
    assert compare(demo.SENTENCE, transcript, "en", {}).rate <= 0.1, transcript


def test_streamed_onnx_and_mixed_are_within_two_points_of_fp32(evaluate):
    others = ("--vs", "--stream", "--backend", "onnx", "--vs", "--stream", "--precision", "mixed")
    whole, *streamed = evaluate(LINES, *others)
    assert whole["wer"] <= 10 and found(whole) == {}
    for summary in streamed:
        assert abs(summary["wer"] - whole["wer"]) <= 2 and found(summary) == {} and summary["seams"] > 10


@pytest.mark.slow
def test_int8_is_within_two_points_of_fp32(evaluate, monkeypatch):
    monkeypatch.setattr(linear_trials, "faster_sites", list)  # its linear layers are too small to be faster
    fp32, int8 = evaluate(LINES, "--vs", "--stream", "--precision", "int8")
    assert Manifest.find(converted("mini").path / "torch-int8").int8_sites
    assert abs(int8["wer"] - fp32["wer"]) <= 2 and found(int8) == {}


@pytest.mark.slow
def test_the_gpu_recipe_speaks_within_two_points_of_fp32(evaluate, request, tmp_path, monkeypatch):
    """The recipe runs through the kernels and the graphs, on the pretend device if there is no GPU."""
    (fp32,) = evaluate(LINES, "--stream")
    graphs = request.getfixturevalue("gpu")
    monkeypatch.setattr(read_config, "_EULER_STEPS", 10)
    monkeypatch.setenv("SPEECHRT_HOME", str(tmp_path / "home"))
    (tuned,) = evaluate(LINES, "--stream", "--precision", "mixed")
    assert abs(tuned["wer"] - fp32["wer"]) <= 2 and found(tuned) == {} and graphs.replayed > 500


def plant(monkeypatch, change=lambda chunks: chunks, **options):
    stream = EngineCore.submit
    monkeypatch.setattr(
        EngineCore, "submit", lambda core, request: change(list(stream(core, replace(request, **options))))
    )


def test_eval_catches_a_dropped_last_chunk(evaluate, monkeypatch):
    plant(monkeypatch, lambda chunks: chunks[:-1])
    ending_in_speech = [  # a last chunk may also be all silence
        {"text": "Good morning, your flight is ready now from gate seven three, thank you.", "voice": "linda"},
        {"text": "Please press five nine now, and we will call you again tomorrow.", "voice": "tom"},
    ]
    (summary,) = evaluate(ending_in_speech, "--stream")
    assert found(summary) == {"cut_short": 2} and summary["wer"] > 0


def test_eval_catches_a_click_at_each_seam(evaluate, monkeypatch):
    plant(monkeypatch, lambda chunks: [replace(c, samples=np.r_[c.samples[:1] + 0.5, c.samples[1:]]) for c in chunks])
    (summary,) = evaluate(LINES[:2], "--stream")
    assert found(summary) == {"clicks": 2} and summary["seam_clicks"] == summary["seams"] > 5


def test_eval_catches_a_swapped_voice(evaluate, monkeypatch):
    plant(monkeypatch, voice="tom")
    (summary,) = evaluate([LINES[0], LINES[1]], "--stream")
    assert found(summary) == {"wrong_voice": 1}


@pytest.mark.parametrize("mode", ["zero-shot", "cross-lingual", "instruct"])
@pytest.mark.parametrize(("name", "other"), [("linda", "tom"), ("tom", "linda")])
def test_the_clip_selects_the_voice_and_generation_stops(mini, mode, name, other):
    transcript = (VOICES / f"{name}.txt").read_text() if mode == "zero-shot" else None
    voice, instruct = Voice.from_file(VOICES / f"{name}.wav", transcript), "Be calm." if mode == "instruct" else None
    speech = mini.synthesize("Ticket nine, room two.", voice=voice, instruct=instruct, seed=0)
    assert not speech.truncated and 1 < speech.seconds < 4
    similarity_model = SpeakerSimilarity(converted("mini"), None)
    assert (
        similarity_model.of(speech, Item("", "", other)) < 0.3 and similarity_model.of(speech, Item("", "", name)) > 0.9
    )


def test_a_seed_repeats_the_samples_alone_and_the_speech_under_load(mini):
    def speak(seed):
        return Speech.join(
            mini.stream("Ticket nine, room two.", voice=("tom", "linda")[seed % 2], seed=seed, trace=True)
        )

    def spectrum(speech):
        window = torch.hann_window(1024)
        return torch.stft(torch.from_numpy(speech.samples), 1024, window=window, return_complex=True).abs()

    alone = [speak(seed) for seed in range(4)]
    assert np.array_equal(speak(0).samples, alone[0].samples)
    before = mini._core.gauges()["flow"]
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(speak, range(4)))
    after = mini._core.gauges()["flow"]
    assert after["rows"] - before["rows"] > after["steps"] - before["steps"]
    for actual, expected in zip(loaded, alone, strict=True):
        assert actual.speech_tokens.tolist() == expected.speech_tokens.tolist()
        assert_close(actual.mel, expected.mel, 2e-4)
        assert relative_error(spectrum(actual), spectrum(expected)) < 0.02


def test_a_clip_cut_at_its_last_sound_is_not_said_again(mini, whisper):
    clip = Voice.from_file(VOICES / "tom.wav", (VOICES / "tom.txt").read_text())
    cut = clip.samples[: np.flatnonzero(np.abs(clip.samples) > 0.05)[-1]]
    voices = [replace(clip, samples=np.pad(cut, (0, padding))) for padding in (0, 6000)]
    speech = Speech.join(mini.synthesize("Goodbye, flight seven.", voice=voice, seed=0) for voice in voices)
    words, prompt = (
        re.findall(r"\w+", text.lower()) for text in (*whisper.transcribe([speech], "en"), clip.transcript)
    )
    assert words.count("flight") == 2 and not set(words) & set(prompt)


@pytest.mark.slow
def test_whisper_reads_speech_of_over_30_seconds_to_its_end(mini, whisper):
    first, last = (mini.synthesize(line["text"], seed=0) for line in LINES[:2])
    speech = Speech.join([first, Speech(np.zeros(26 * 24_000, np.float32), 24_000), last])
    assert re.search("Good morning.*tomorrow", whisper.transcribe([speech], "en")[0])


def test_an_unusable_recogniser_or_language_is_named(whisper, tmp_path):
    with pytest.raises(InputError, match="does not know the language 'english'"):
        whisper.check_language("english")
    with pytest.raises(ModelError, match="give --asr"):
        recognizer.Recognizer(str(tmp_path))


def test_it_warns_of_words_that_it_does_not_know(mini, caplog):
    mini.synthesize("HELLO, gate 7!", seed=0)
    assert not caplog.records
    mini.synthesize("Hello Zebra, gate 12.", voice=Voice.from_file(VOICES / "tom.wav", "Good night."), seed=0)
    transcript, text = caplog.messages
    assert transcript.startswith("the transcript has words that this model does not know (night)")
    assert text.startswith("the text has words that this model does not know (zebra, twelve)")
