"""Whole generations compared step by step with the recorded output of the makers' code."""

import pytest
import torch
from safetensors.torch import load_file

from speechrt import Speech, Voice
from speechrt.models.vibevoice.model import VibeVoiceModel
from speechrt_app import load
from speechrt_app.loading import converted
from tests.helpers.makers import LONG_TEXT, STRIDE, STYLE, TEXT, TRANSCRIPT, clip
from tests.support import CPU, ROOT, VIBE, VOX, assert_close

EXPECTED = load_file(ROOT / "tests/data/makers.safetensors")
BARE, TRANSCRIBED = Voice(clip(), 24_000), Voice(clip(), 24_000, TRANSCRIPT)


@pytest.fixture(scope="module", params=["torch", "onnx"])
def vox(request):
    with load(VOX, backend=request.param) as engine:
        yield engine


def check(engine, name, text, **options):
    options |= {"seed": 0, "normalize": False, "trace": True}
    for speech in (engine.synthesize(text, **options), Speech.join(engine.stream(text, **options))):
        assert_close(speech.mel.T, EXPECTED[f"{name}.latents"], 1e-4)
        assert_close(speech.samples[::STRIDE], EXPECTED[f"{name}.audio"], 2e-5)
        assert not speech.truncated


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("text", {}),
        ("text", {"voice": TRANSCRIBED, "mode": "text"}),
        ("text+style", {"instruct": f"({STYLE})"}),
        ("reference", {"voice": BARE}),
        ("reference+style", {"voice": TRANSCRIBED, "instruct": STYLE}),
        ("continuation", {"voice": TRANSCRIBED, "mode": "continuation"}),
        ("reference_continuation", {"voice": TRANSCRIBED}),
    ],
)
def test_voxcpm2(vox, name, options):
    assert vox.sample_rate == 48_000
    check(vox, f"voxcpm2.{name}", TEXT, **options)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("short", "Hi.", {}),
        ("long", LONG_TEXT, {}),
        ("long", LONG_TEXT, {"backend": "onnx"}),
        ("long+steps", LONG_TEXT, {"steps": 16}),
    ],
)
def test_vibevoice(preset, name, text, options):
    """In the recording, the makers' code could not stop before the last window, just as this runtime cannot."""
    with load(VIBE, **{"backend": "torch"} | options) as engine:
        check(engine, f"vibevoice.{name}", text, voice=preset)


def test_with_no_preset_the_unguided_row_has_read_the_makers_blank():
    with torch.inference_mode():
        assert_close(VibeVoiceModel(converted(VIBE), CPU)._no_voice["state"], EXPECTED["vibevoice.blank"], 1e-5)
