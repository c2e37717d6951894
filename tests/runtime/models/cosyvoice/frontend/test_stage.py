import numpy as np
import pytest

from speechrt import Speech, Voice
from speechrt.models.cosyvoice.bench import bench_request
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend
from speechrt.models.cosyvoice.frontend.voice_encoder import VoiceEncoder
from speechrt.pipeline.messages import AppendText, Done, EndText, Prefill, Start
from speechrt.request import Request
from speechrt.voices.store import VoiceRecord
from speechrt_app.bench import Workload
from tests.support import drive

MARKER = "<|endofprompt|>"


@pytest.fixture
def stage(seeded_model, loader):
    return CosyVoiceFrontend(seeded_model)


def clip(seed, transcript=None):
    return Voice(np.random.default_rng(seed).normal(0, 0.1, 16_000).astype(np.float32), 16_000, transcript)


def texts(stage, out):
    """Returns the text of each segment's prefill."""
    shift = stage._config.llm.speech_vocab
    prefills = [m.prompt_ids[m.prompt_ids >= shift] - shift for m in out if isinstance(m, Prefill)]
    return [stage._tokenizer._tokenizer.decode(ids.tolist(), skip_special_tokens=False) for ids in prefills]


@pytest.mark.parametrize(("markup", "markers"), [(False, 1), (True, 2)])
def test_control_tokens_are_plain_text_unless_markup_is_on(stage, loader, markup, markers):
    request = Request(f"a{MARKER}b", clip(0, f"c{MARKER}d"), markup=markup, normalize=False)
    _, segment, _ = drive(stage, [Start("a", request)])
    llm = loader.config.llm
    assert (segment.prompt_ids == llm.speech_vocab + llm.end_of_prompt_id).sum() == markers


def test_an_instruction_replaces_a_saved_transcript(stage, loader):
    out = drive(stage, [Start("a", Request("Hello.", "low", instruct="Whisper."))])
    assert texts(stage, out) == [f"You are a helpful assistant. Whisper.{MARKER}Hello."]
    assert out[1].prompt_ids[-1] == loader.config.llm.task_id


def test_a_named_voice_and_the_same_clip_build_one_prompt(stage, seeded_model):
    named = drive(stage, [Start("a", Request("Hello.", "low"))])
    inline = drive(
        stage, [Start("b", Request("Hello.", Voice.from_file(seeded_model.path / "voices/low.wav", "A low hum.")))]
    )
    assert named[1].prompt_ids.tolist() == inline[1].prompt_ids.tolist()


def test_every_cross_lingual_segment_gets_the_prefix_and_is_normalised(stage):
    out = drive(stage, [Start("a", Request("I have 2 cats.\n\nSay [AA1] now", clip(0)))])
    assert texts(stage, out) == [
        f"You are a helpful assistant.{MARKER}{t}" for t in ("I have two cats.", "Say [AA1] now.")
    ]


def test_live_text_is_spoken_by_the_sentence(stage):
    def spoken(*messages):
        return [text.rpartition(MARKER)[2] for text in texts(stage, drive(stage, messages))]

    assert spoken(Start("a", Request("", clip(0), live=True)), AppendText("a", "It is 3"), AppendText("a", ".")) == []
    assert spoken(AppendText("a", "5. And")) == ["It is three point five."]
    assert spoken(AppendText("a", " more"), EndText("a")) == ["And more."]
    assert stage.gauges()["requests"] == 0


def test_markdown_is_not_read_unless_normalising_is_off(stage):
    text = "## Hi\n\n```\nx = 1\n```\n\nA **big** [breath] day 🎉"
    cleaned, verbatim = (
        texts(stage, drive(stage, [Start(str(on), Request(text, clip(0), normalize=on))])) for on in (True, False)
    )
    assert [prompt.rpartition(MARKER)[2] for prompt in cleaned + verbatim] == ["Hi.", "A big [breath] day.", text]


@pytest.mark.parametrize("instruct", [None, "Whisper."])
@pytest.mark.parametrize("transcript", [None, "A low hum."])
def test_a_saved_voice_and_the_same_clip_build_one_prompt(store, seeded_model, loader, transcript, instruct):
    path = seeded_model.path / "voices/low.wav"
    store.add(VoiceRecord("mine", transcript), path.read_bytes())
    stage = CosyVoiceFrontend(seeded_model)
    saved, inline = (
        drive(stage, [Start(name, Request("Hello.", voice, instruct))])
        for name, voice in (("a", "mine"), ("b", Voice.from_file(path, transcript)))
    )
    assert saved[0].voice is inline[0].voice and saved[1].prompt_ids.tolist() == inline[1].prompt_ids.tolist()


def test_a_long_recording_is_converted_in_pieces_that_end_in_its_pauses(stage):
    samples = np.random.default_rng(0).normal(0, 0.1, 50 * 8000).astype(np.float32)
    samples[22 * 8000 : 22 * 8000 + 800] = 0
    _, first, second, done = drive(stage, [Start("a", Request("", source=Speech(samples, 8000)))])
    assert len(first.tokens) == pytest.approx(22.05 * 25, abs=1) and len(second.tokens) == pytest.approx(
        27.95 * 25, abs=1
    )
    assert first.ends_segment and isinstance(done, Done)


def test_the_benchmarks_prompt_does_not_grow_with_its_segments(stage, seeded_model):
    requests = (Workload(segments=count).in_segments(bench_request(seeded_model, 1, 1, 0)) for count in (1, 30))
    one, many = (texts(stage, drive(stage, [Start(str(n), request)])) for n, request in enumerate(requests))
    assert many == one * 30


def test_a_live_request_may_end_without_text(stage):
    assert isinstance(drive(stage, [Start("a", Request("", live=True)), EndText("a")])[-1], Done)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request("word " * 250, normalize=False), "fit in one segment"),
        (Request("Hello.", "../low"), "no voice called '../low'; use one of high, low"),
        (Request("```\ncode\n```"), "nothing to say"),
        (Request("Hello.", instruct="x" * 2000), "instruction is over"),
        (Request(f"You are a helpful assistant.{MARKER}", markup=True), "nothing to say"),
    ],
)
def test_refusals(stage, request_, message):
    failed = drive(stage, [Start("a", request_)])[-1]
    assert failed.kind == "input" and message in failed.reason


def test_voices_are_cached_by_their_sound_within_a_budget(seeded_model, loader):
    size = VoiceEncoder(seeded_model.path, loader.config).encode(clip(0)).nbytes
    encoder = VoiceEncoder(seeded_model.path, loader.config, budget_bytes=2 * size)
    first, second = encoder.encode(clip(0, "same")), encoder.encode(clip(1, "same"))
    assert first.key != second.key
    assert encoder.encode(clip(0, "same")) is first
    encoder.encode(clip(2))
    assert encoder.cached_bytes == 2 * size
    assert encoder.encode(clip(0)) is first
    assert encoder.encode(clip(1)) is not second


def test_a_transcripts_system_prefix_is_dropped_with_a_warning(stage, caplog):
    plain, prefixed = (
        drive(stage, [Start(prefix, Request("Hello.", clip(0, prefix + "A hum.")))])[1].prompt_ids.tolist()
        for prefix in (" ", f"You are a helpful assistant.{MARKER}")
    )
    assert plain == prefixed and caplog.text.count("system prefix") == 1


def test_the_transcript_gives_the_language_of_a_text_that_shows_none(stage):
    out = [drive(stage, [Start(words, Request("Page 5", clip(0, words)))]) for words in ("This is me.", "Ich bin es.")]
    assert [texts(stage, one)[0].rpartition(".")[0][-6:] for one in out] == ["e five", "Page 5"]


@pytest.mark.parametrize("text", ["7" * 40_000, "<think>" + "x " * 20_000, "No. " * 10_000])
def test_a_long_text_is_read_in_steps_between_which_others_go(stage, text):
    stage.receive([Start("long", Request(text)), Start("short", Request("Hello."))])
    assert Done in [type(message) for _ in range(2) for message in stage.step() if message.request_id == "short"]
    assert stage.holds("long")
