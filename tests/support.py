"""Helpers that tests of several packages share."""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from speechrt.models.cosyvoice.flow.stage import FlowStage
from speechrt.models.cosyvoice.frontend.prompt import Prompt
from speechrt.models.cosyvoice.voice import VoicePrompt
from speechrt.pipeline.messages import Begin, Done, Mel, Tokens
from speechrt_app.loading import converted
from speechrt_convert.cosyvoice.seeded import TINY

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT.parent / "shared" / "reference"
SEEDED, SEEDED_V2 = "random:cosyvoice3-tiny", "random:cosyvoice2-tiny"
VOX, VIBE = LATENT = "random:voxcpm2-tiny", "random:vibevoice-tiny"
#: Euler steps, where a test is not about the flow's numbers.
FEW_STEPS = 2
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
#: Set by `make trials`.
FULL = bool(os.environ.get("SPEECHRT_FULL_TRIALS"))
MODES = ["zero_shot", "cross_lingual", "instruct"]

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")

# No size is that of the reference or the published model, and heads * head_dim is not the estimator's width.
ODD = replace(
    TINY,
    speech_tokens=2500,
    llm_hidden=72,
    llm_layers=3,
    llm_heads=6,
    llm_kv_heads=3,
    llm_intermediate=100,
    lookahead_channels=24,
    dit_dim=48,
    dit_depth=4,
    dit_heads=3,
    dit_head_dim=12,
    block_tokens=10,
    hift_channels=48,
    f0_channels=20,
)
# Short blocks make the probes quick, and TensorRT-LLM has kernels for these heads.
QUICK = replace(TINY, llm_hidden=128, llm_heads=2, llm_kv_heads=1, dit_depth=3, block_tokens=10)


def scaled(checkpoint, factors):
    """Scales layers of the estimator, as a whole or row by row, and converts the checkpoint."""
    tensors = torch.load(checkpoint / "flow.pt")
    for layer, factor in factors.items():
        tensors[f"decoder.estimator.{layer}.weight"] *= torch.as_tensor(factor).reshape(-1, 1)
        tensors[f"decoder.estimator.{layer}.bias"] *= factor
    torch.save(tensors, checkpoint / "flow.pt")
    return converted(checkpoint, out=checkpoint.with_name(f"{checkpoint.name} out"))


def slow(*values):
    """A case that repeats a quicker one on another model, and is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_without_gpu(*values):
    """A case that takes long on the pretend device."""
    return pytest.param(*values) if torch.cuda.is_available() else slow(*values)


def only(family):
    """Limits a test on the reference data to one family."""
    return pytest.mark.parametrize("reference", [family], indirect=True)


def recorded_prompt(vectors, mode):
    return Prompt(
        *(vectors[f"llm.{mode}.{n}"][0].tolist() for n in ("prompt_text_ids", "text_ids", "prompt_speech_tokens"))
    )


def assert_close(actual, expected, tolerance):
    """The largest absolute difference, which is how the reference states its tolerances."""
    torch.testing.assert_close(
        *(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in (actual, expected)), atol=tolerance, rtol=0
    )


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def program(name):
    stop = pytest.fail if os.environ.get("SPEECHRT_REQUIRE_REFERENCE") else pytest.skip
    return shutil.which(name) or stop(f"{name} is not installed")


def made_up_voice(config, count, seed=0):
    random = np.random.default_rng(seed)
    mel = random.normal(-4, 1, (count * config.frames_per_token, config.mel_bins)).astype(np.float32)
    speaker = random.normal(size=config.speaker_dim).astype(np.float32)
    return VoicePrompt(random.integers(config.vocab, size=count), mel, speaker).as_conditioning(f"{count} {seed}")


def flow_stage(loader, cache_bytes=1 << 28):
    return FlowStage(loader.flow_encoder(), loader.flow_solver(cache_bytes), loader.config.tokens_per_second)


def drive(stage, messages):
    """Give a stage messages, and run it until it has nothing to do."""
    out = stage.receive(messages)
    while stage.has_work():
        out += stage.step()
    return out


def flow_messages(name, voice, tokens, stream=True, piece=25):
    tokens = np.asarray(tokens, np.int64)
    pieces = [Tokens(name, tokens[start : start + piece], False) for start in range(0, len(tokens), piece)]
    return [Begin(name, voice, stream), *pieces, Tokens(name, tokens[:0], True), Done(name)]


def run_flow(stage, name, voice, tokens, **how):
    """Each message is worked off before the next comes, as when the LLM is the slower stage."""
    return [out for message in flow_messages(name, voice, tokens, **how) for out in drive(stage, [message])]


def tokens_of(messages, name="a"):
    return [token for m in messages if isinstance(m, Tokens) and m.request_id == name for token in m.tokens.tolist()]


def mel_of(messages, name=None):
    chunks = [m.mel for m in messages if isinstance(m, Mel) and name in (None, m.request_id)]
    return torch.from_numpy(np.concatenate(chunks))
