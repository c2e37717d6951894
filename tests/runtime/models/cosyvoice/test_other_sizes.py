"""A model of other widths, depths and head counts against upstream, with no need for the reference data.

tests/data/other_sizes.safetensors holds inputs, and what the classes of FunAudioLLM/CosyVoice ace7c47 gave for them
after strictly loading `write_checkpoint(folder, ODD)`: CPU, FP32, torch 2.13.0, transformers 4.51.3. The vocoder's
noise was replaced by `noise`, repeated, and `wave` is from the first 10 frames of `mel.whole`.
"""

import pytest
from safetensors.torch import load_file

from speechrt.models.cosyvoice.frontend.prompt import Prompt
from speechrt.models.cosyvoice.loader import model_loader
from speechrt_app.loading import LoadOptions, deploy
from tests.helpers.reference_flow import reference_voice
from tests.support import ROOT, assert_close, flow_stage, mel_of, run_flow

RECORDED = load_file(ROOT / "tests/data/other_sizes.safetensors")


@pytest.fixture(scope="module", params=["torch", "onnx"])
def odd(request, odd_model):
    return model_loader(deploy(LoadOptions(odd_model.path, backend=request.param, precision="fp32")))


def test_llm(odd):
    prompt = Prompt([], RECORDED["text_ids"].tolist(), RECORDED["prompt.tokens"].tolist())
    backend = odd.llm()
    (logits,) = backend.extend({"a": prompt.prefill_ids(odd.config.llm)})
    assert_close(logits.log_softmax(0).cpu(), RECORDED["logp"], 5e-4)
    for token in RECORDED["greedy"].tolist():
        assert logits.argmax() == token
        (logits,) = backend.extend({"a": [token]})


@pytest.mark.parametrize(("stream", "name"), [(False, "mel.whole"), (True, "mel.chunk_masked")])
def test_flow(odd, stream, name):
    voice = reference_voice({key: tensor[None] for key, tensor in RECORDED.items()})
    assert_close(
        mel_of(run_flow(flow_stage(odd), "a", voice, RECORDED["tokens"], stream=stream)).T, RECORDED[name], 2e-4
    )


def test_vocoder(odd):
    vocoder = odd.vocoder()
    vocoder.excitation.noise = RECORDED["noise"].to(odd.device)
    (wave,) = vocoder.feed([vocoder.new_state()], [RECORDED["mel.whole"].T[:10]], [True])
    assert_close(wave.cpu(), RECORDED["wave"], 4e-3)
