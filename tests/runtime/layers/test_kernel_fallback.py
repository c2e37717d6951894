"""Tests that a kernel which is wrong or does not compile is found at load, and that its twin replaces it."""

import importlib

import numpy as np
import pytest

from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.llm.stage import LlmStage
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.vocoder.stage import VocoderStage
from speechrt.pipeline.messages import Audio, Begin, Done, Prefill
from speechrt.speech import Speech
from tests.gpu.small_limits import use_small_limits
from tests.pretend_cuda.tensors import mapped
from tests.support import CPU, CUDA, assert_close, drive, flow_stage, made_up_voice


def spoken(loader):
    stages = LlmStage(loader.decoder(), loader.config), flow_stage(loader), VocoderStage(loader.vocoder(), 24_000)
    messages = [Begin("a", made_up_voice(loader.config.flow, 8), True), Prefill("a", np.arange(9), 16, 16), Done("a")]
    for stage in stages:
        messages = drive(stage, messages)
    return Speech.join(message.speech for message in messages if isinstance(message, Audio)).samples


def is_wrong(launcher):
    return lambda *args: mapped(lambda result: result.mul_(1.001), launcher(*args))


def does_not_compile(launcher):
    def call(*args):
        raise RuntimeError("Failed to find C compiler")

    return call


def forgets_its_cache(launcher):
    return lambda qk, values, rotary, pool, *rest: launcher(qk, values, rotary, [x.clone() for x in pool], *rest)


def forgets_its_tail(launcher):
    def call(x, activation, dtype, carry, zeros):
        elsewhere = carry and carry._replace(next_tail=carry.next_tail.clone())
        return *launcher(x, activation, dtype, elsewhere, zeros)[:2], carry and carry.next_tail

    return call


@pytest.mark.parametrize(
    "faults",
    [
        {"norm.add_norm": is_wrong, "attention.slot_attention": is_wrong, "convolution.conv_input": is_wrong},
        {"gating.swiglu": does_not_compile, "attention.paged_attention": is_wrong},
        {"attention.paged_attention": forgets_its_cache, "convolution.conv_input": forgets_its_tail},
    ],
    ids=["wrong", "does not compile", "loses state"],
)
def test_the_audio_is_right_and_each_fault_has_its_warning(odd_model, pretend_gpu, caplog, faults):
    with pytest.MonkeyPatch.context() as patch:
        use_small_limits(patch)
        for name, fault in faults.items():
            module, launcher = name.split(".")
            module = importlib.import_module(f"speechrt.layers.kernels.{module}")
            patch.setattr(module, launcher, fault(getattr(module, launcher)))
        actual = spoken(ModelLoader(odd_model, CUDA, options=RunOptions(steps=1)))
    assert_close(actual, spoken(ModelLoader(odd_model, CPU, options=RunOptions(steps=1))), 1e-3)
    assert caplog.text.count("gives way to its slower twin") == len(faults) and "without CUDA graphs" not in caplog.text
