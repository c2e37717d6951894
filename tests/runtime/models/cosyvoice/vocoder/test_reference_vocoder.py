"""The vocoder, and tokens to audio, against upstream's recorded results, on torch and onnx."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from speechrt.layers.conv_state import CentredPadding, ConvState
from speechrt.models.cosyvoice.loader import model_loader
from speechrt.models.cosyvoice.vocoder import overlap
from speechrt.models.cosyvoice.vocoder.stage import VocoderStage
from speechrt.pipeline.messages import Audio
from tests.helpers.reference_flow import reference_voice
from tests.support import assert_close, drive, flow_messages, flow_stage, mel_of, only, run_flow


@pytest.fixture
def vocoder(reference_deployment, vectors):
    vocoder = model_loader(reference_deployment).vocoder()
    vocoder.excitation.noise = vectors["hift.noise_table"].to(reference_deployment.device)
    if not vocoder.config.is_causal:  # the vectors count the noise from the start of each call
        excite = vocoder.excitation.forward
        vocoder.excitation.forward = lambda f0, cycles, starts: excite(f0, cycles, 0 * starts)
    return vocoder


def test_f0_and_source(vocoder, vectors):
    device = vocoder.excitation.noise.device
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    sides, conv_state = ((0, 3), ConvState(None, zero)) if vocoder.config.is_causal else ((1, 1), CentredPadding())
    f0 = vocoder.excitation.f0(pad(vectors["flow.offline.mel"], sides).to(device), conv_state)
    assert_close(f0.cpu(), vectors["hift.f0"], 3e-3)
    source, _ = vocoder.excitation(f0, f0.new_zeros(1, 9).double(), zero)
    assert_close(source.cpu(), vectors["hift.source"][0], 5e-3)


@only("cosyvoice2")
@pytest.mark.parametrize("window", [500, 100])
def test_wave_from_the_recorded_source_in_windows(vocoder, vectors, monkeypatch, window):
    monkeypatch.setattr(overlap, "MAX_DECODE_FRAMES", window)
    inputs = (tensor.to(vocoder.device) for tensor in (vectors["flow.offline.mel"], vectors["hift.source"][0]))
    assert_close(vocoder.decode(*inputs).cpu(), vectors["hift.offline.wave"], 2e-5)


@only("cosyvoice3")
def test_wave_from_the_recorded_source(vocoder, vectors):
    tails = vocoder.new_state().carried.hift_tails[None]
    source = pad(vectors["hift.source"][0], (8, 8), mode="reflect")
    inputs = pad(vectors["flow.offline.mel"], (0, 4)), source, torch.tensor([220]), torch.tensor([True])
    samples, _ = vocoder.hift(*(tensor.to(tails.device) for tensor in inputs), tails)
    assert_close(samples[:, 8:].cpu(), vectors["hift.offline.wave"], 2e-5)


def test_wave_from_mel(vocoder, vectors):
    (wave,) = vocoder.feed([vocoder.new_state()], [vectors["flow.offline.mel"][0].T], [True])
    assert_close(wave.cpu(), vectors["hift.offline.wave"][0], 4e-3)


def test_chunked_wave(vocoder, vectors):
    state, mels = vocoder.new_state(), vectors["flow.offline.mel"][0].T.split([94, 100, 26])
    pieces = [vocoder.feed([state], [mel], [mel is mels[-1]])[0].cpu() for mel in mels]
    assert [len(piece) for piece in pieces] == vectors["hift.chunked.chunk_samples"].tolist()
    assert_close(torch.cat(pieces), vectors["hift.chunked.wave"][0], 4e-3)


def tokens_to_wave(deployment, vocoder, vectors, count=110, stream=False, speed=1.0):
    begin, *rest = flow_messages("a", reference_voice(vectors), vectors["flow.tokens"][0, :count], stream)
    mels = drive(flow_stage(model_loader(deployment)), [replace(begin, speed=speed), *rest])
    return np.concatenate(
        [m.speech.samples for m in drive(VocoderStage(vocoder, 24_000), mels) if isinstance(m, Audio)]
    )


def test_tokens_to_wave(reference_deployment, vocoder, vectors):
    assert_close(tokens_to_wave(reference_deployment, vocoder, vectors), vectors["e2e.offline.wave"][0], 2e-2)


def test_tokens_to_wave_at_another_speed(reference_deployment, vocoder, vectors):
    wave = tokens_to_wave(reference_deployment, vocoder, vectors, count=40, speed=1.25)
    assert_close(wave, vectors["e2e.speed_1p25.wave"][0], 2e-2)


@only("cosyvoice3")
def test_stream_equals_upstreams_until_its_full_attention_last_chunk(reference_deployment, vocoder, vectors):
    wave, expected = tokens_to_wave(reference_deployment, vocoder, vectors, stream=True), vectors["e2e.stream.wave"][0]
    shared = int(vectors["e2e.stream.chunk_samples"][:-1].sum())
    assert len(wave) == len(expected)
    assert_close(wave[:shared], expected[:shared], 2e-2)


@only("cosyvoice2")
def test_stream_equals_upstreams_where_it_is_cut_in_the_same_places(reference_deployment, vocoder, vectors):
    stage, state = flow_stage(model_loader(reference_deployment)), vocoder.new_state()
    mel = mel_of(run_flow(stage, "a", reference_voice(vectors), vectors["flow.tokens"][0]))
    wave = torch.cat([vocoder.feed([state], [piece], [False])[0].cpu() for piece in mel[:194].split([94, 100])])
    assert_close(wave, vectors["e2e.stream.wave"][0, : int(vectors["e2e.stream.chunk_samples"][:-1].sum())], 2e-2)
