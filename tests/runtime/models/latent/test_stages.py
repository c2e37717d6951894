import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from speechrt import InputError, Speech, Voice
from speechrt.kv_cache.memory_plan import MemoryPlan
from speechrt.layers.kernels.selection import kernels_for
from speechrt.models.context import RunOptions
from speechrt.models.latent.decoder_stage import DecoderStage
from speechrt.models.latent.generator_stage import GeneratorStage
from speechrt.models.latent.model import DECODER, HEAD
from speechrt.models.spec import model_family
from speechrt.pipeline.messages import AppendText, Audio, Cancel, Credit, Done, EndText, Failed, Latents, Prefill, Start
from speechrt.request import Request
from speechrt_app import load
from speechrt_app.loading import converted
from tests.helpers.audio import tone
from tests.helpers.latent_families import LATENT_CODE
from tests.helpers.makers import LONG_TEXT, clip
from tests.support import CPU, CUDA, LATENT, VIBE, VOX, assert_close, drive

CLIP = Voice(clip(), 24_000, "A hum.")
each_family = pytest.mark.parametrize("name", LATENT)


class Stages:
    def __init__(self, name, device=CPU, slots=None):
        model = converted(name)
        family = model_family(model.family)
        model_class = LATENT_CODE[model.family].model_class
        self.latent_model = model_class(model, device, RunOptions(steps=3), kernels=kernels_for(device))
        self.frontend = family.frontend(model)
        self.generator = GeneratorStage(self.latent_model, MemoryPlan(0, slots), uses_graphs=True)
        self.decoder = DecoderStage(self.latent_model, uses_graphs=True)

    def prompts(self, key, text="Hello.", **options):
        return drive(self.frontend, [Start(key, Request(text, **{"normalize": False, "seed": 0} | options))])

    def say(self, key, *text, **options):
        return speech_of(drive(self.decoder, drive(self.generator, self.prompts(key, *text, **options))), key)


class Operators(TorchDispatchMode):
    """Notes each operator that runs, with the shape of its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, getattr(result, "shape", None)))
        return result


def speech_of(messages, key):
    return Speech.join(m.speech for m in messages if isinstance(m, Audio) and m.request_id == key)


@each_family
@pytest.mark.parametrize("is_graphed", [False, True])
def test_eight_requests_that_join_and_leave_each_equal_their_solo_result(
    request, monkeypatch, name, is_graphed, preset
):
    alone, graphs, out = Stages(name), request.getfixturevalue("gpu") if is_graphed else None, []
    monkeypatch.setattr("speechrt.models.latent.decoder_stage.MAX_BATCH", 16)
    stages = Stages(name, CUDA, slots=12) if is_graphed else Stages(name)
    voice = CLIP if name == VOX else preset
    asked = {
        str(n): {
            "text": LONG_TEXT[: 3 + 2 * n],
            "voice": voice if n % 3 else None,
            "seed": n,
            "stream": n != 5,
            "exact_tokens": 17 - n,
        }
        for n in range(8)
    }

    def step(messages):
        out.extend(drive(stages.decoder, stages.generator.receive(messages) + stages.generator.step()))

    step(stages.prompts("leaves", exact_tokens=30))
    for first, second in zip(list(asked)[::2], list(asked)[1::2], strict=True):
        step(stages.prompts(first, **asked[first]) + stages.prompts(second, **asked[second]))
    step([Cancel("leaves")])
    while stages.generator.has_work():
        step([])
    for key, options in asked.items():
        assert_close(speech_of(out, key).samples, alone.say(key, **options).samples, 2e-5)
    assert stages.generator.stats.largest_batch >= 8 and stages.decoder.stats.largest_batch >= 7
    assert not stages.generator._slots.lengths and not stages.decoder.gauges()["requests"]
    assert not is_graphed or graphs.replayed > graphs.captured > 0


@each_family
@torch.inference_mode()
def test_chunked_decoding_equals_whole_decoding_and_the_100th_step_does_what_the_5th_does(name):
    latent_model = Stages(name).latent_model
    decoder, tails, pieces, work = latent_model.network(DECODER), torch.zeros(1, latent_model.tail_size), [], []
    latents = torch.randn(1, 100, latent_model.step_shape.width, generator=torch.Generator().manual_seed(0))
    for piece in latents.split([1] * 5 + [2, 7, 30, 55, 1], 1):
        steps = torch.tensor([piece.shape[1]])
        with Operators() as operators:
            audio, tails = decoder(piece, steps, tails)
        pieces.append(audio)
        work.append(operators.calls)
    assert_close(torch.cat(pieces, 1), decoder(latents, torch.tensor([100]), None)[0], 1e-5)
    assert work[4] == work[-1] != work[-2]


@each_family
def test_a_failed_batch_fails_only_the_request_at_fault(name, monkeypatch):
    stages = Stages(name)
    expected = stages.say("solo", exact_tokens=8)
    head = stages.latent_model.network(HEAD)
    prefill = stages.latent_model.prefill

    def fails_without_noise(noise, *rest):
        if (noise == 0).all(1).any():
            raise MemoryError
        return head(noise, *rest).where(noise.abs().amax(1, keepdim=True) < 6, torch.nan)

    def fails_once_it_has_written(rows, slots):
        prefill(rows, slots)
        assert len(rows) == 1

    stages.latent_model.loaded[HEAD], stages.latent_model.prefill = fails_without_noise, fails_once_it_has_written
    asked = [
        m
        for key, heat in (("oom", 0), ("good", 1), ("nan", 10))
        for m in stages.prompts(key, exact_tokens=8, temperature=heat)
    ]
    out = drive(stages.decoder, drive(stages.generator, asked))
    reasons = {m.request_id: m.reason for m in out if isinstance(m, Failed)}
    assert reasons.keys() == {"oom", "nan"} and "out of memory" in reasons["oom"] and "NaN" in reasons["nan"]
    assert_close(speech_of(out, "good").samples, expected.samples, 2e-5)
    assert_close(stages.say("later", exact_tokens=8).samples, expected.samples, 2e-5)


def test_a_stream_waits_for_its_listener_and_a_whole_segment_does_not():
    stages = Stages(VIBE)
    out = drive(
        stages.generator, stages.prompts("a", stream=True, exact_tokens=230) + stages.prompts("b", exact_tokens=230)
    )
    assert [sum(isinstance(m, Latents) and m.request_id == key for m in out) for key in "ab"] == [225, 230]
    *_, last, done = drive(stages.generator, [Credit("a", 10)])
    assert last.truncated and isinstance(done, Done)


def test_live_text_is_read_a_window_at_a_time_and_sounds_as_the_whole_text(preset):
    stages = Stages(VIBE)
    expected = stages.say("whole", LONG_TEXT, voice=preset)
    out = drive(stages.generator, stages.prompts("a", "", voice=preset, stream=True, live=True, granularity="token"))
    for letter in LONG_TEXT:
        out += drive(stages.generator, drive(stages.frontend, [AppendText("a", letter)]))
    assert sum(isinstance(message, Latents) for message in out) == 30  # "all." may still go on
    out += drive(stages.generator, drive(stages.frontend, [EndText("a")]))
    assert_close(speech_of(drive(stages.decoder, out), "a").samples, expected.samples, 1e-5)


def test_with_no_voice_later_segments_take_the_first_as_their_reference(monkeypatch):
    stages, seen = Stages(VOX), []
    lay_out = stages.latent_model._lay_out
    monkeypatch.setattr(stages.latent_model, "_lay_out", lambda row: seen.append(lay_out(row)) or seen[-1])
    latents = stages.say("a", "One.\n\nTwo.\n\nThree.", normalize=True, exact_tokens=5, trace=True).mel.T
    assert [ids[:8].tolist().count(-1) for ids, _ in seen] == [0, 5, 5]
    assert all(np.array_equal(patches[1:6], latents[:5]) for _, patches in seen[1:])


@pytest.mark.parametrize("stream", [False, True])
def test_speed_sets_the_length(stream):
    assert Stages(VIBE).say("a", exact_tokens=15, speed=1.25, stream=stream).seconds == 1.6


def test_control_tokens_in_a_text_are_text():
    (segment,) = (m for m in Stages(VOX).prompts("a", "<|control_101|>a", markup=True) if isinstance(m, Prefill))
    assert segment.prompt_ids.tolist().count(101) == 1


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (VIBE, {"voice": CLIP}, "cannot clone a clip"),
        (VIBE, {"instruct": "Slowly."}, "VibeVoice takes no instruction"),
        (VIBE, {"mode": "text"}, "no such mode; use preset"),
        (VIBE, {"text": "a" * 3000}, "shorten it"),
        (VOX, {"text": "a" * 5000}, "shorten it"),
        (VOX, {"voice": "en-Ann"}, "imported for another model"),
        (VOX, {"mode": "reference"}, "reference mode needs the voice"),
        (VOX, {"mode": "continuation", "voice": Voice(clip(), 24_000)}, "needs the transcript"),
        (VOX, {"mode": "continuation", "voice": CLIP, "instruct": "Slowly."}, "continuation mode takes no instruction"),
        (VOX, {"live": True, "granularity": "token"}, "use sentence or clause"),
        (VOX, {"text": "", "source": Speech(tone(100, 1), 24_000)}, "cannot convert"),
    ],
)
def test_an_unsupported_request_is_named(name, options, cause, preset):
    failed = Stages(name).prompts("a", **options)[-1]
    assert failed.kind == "input" and cause in failed.reason


@pytest.mark.parametrize("options", [{"draft": "mini"}, {"top_k": 5}, {"steps": 1}])
def test_an_unsupported_setting_is_named(options):
    with pytest.raises(InputError, match=r"^VoxCPM2 (draws no tokens|skips its first step)"):
        load(VOX, backend="torch", **options)
