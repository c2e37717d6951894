import random

import numpy as np
import pytest
import torch

from speechrt.models.cosyvoice.vocoder.causal import CausalVocoder
from speechrt.models.cosyvoice.vocoder.stage import VocoderStage
from speechrt.pipeline.messages import Audio, Begin, Failed, Mel, Opened
from tests.support import assert_close, drive


def mel(frames, seed):
    return torch.randn(frames, 80, generator=torch.Generator().manual_seed(seed)) - 3


@pytest.mark.parametrize("seed", range(3))
def test_any_chunking_in_a_ragged_batch_equals_the_whole(loader, seed):
    vocoder, choose = loader.vocoder(), random.Random(seed)
    mels = [mel(frames, seed) for frames in (1, 4, 9, 37, 61)]
    states, fed, pieces = [vocoder.new_state() for _ in mels], [0] * len(mels), [[] for _ in mels]
    running = list(range(len(mels)))
    while running:
        sizes = [choose.choice([0, 1, 3, 8, 30]) for _ in running]
        chunks = [mels[row][fed[row] : fed[row] + size] for row, size in zip(running, sizes, strict=True)]
        ends = [fed[row] + size > len(mels[row]) for row, size in zip(running, sizes, strict=True)]
        for row, chunk, wave in zip(
            running, chunks, vocoder.feed([states[r] for r in running], chunks, ends), strict=True
        ):
            fed[row] += len(chunk)
            pieces[row].append(wave)
        running = [row for row, end in zip(running, ends, strict=True) if not end]
    for whole, row in zip(mels, pieces, strict=True):
        (expected,) = vocoder.feed([vocoder.new_state()], [whole], [True])
        assert len(expected) == 480 * len(whole)
        assert_close(torch.cat(row), expected, 2e-5)


@pytest.mark.parametrize("frames", [20, 21, 23, 47])
def test_a_long_piece_is_decoded_in_bounded_calls_with_the_same_result(loader, monkeypatch, frames):
    whole, counts = loader.vocoder(), []
    (expected,) = whole.feed([whole.new_state()], [mel(frames, 0)], [True])
    monkeypatch.setattr("speechrt.models.cosyvoice.vocoder.causal.MAX_DECODE_FRAMES", 20)
    bounded = CausalVocoder(
        whole.excitation, lambda *inputs: counts.append(int(inputs[2].max())) or whole.hift(*inputs)
    )
    actual, _ = bounded.feed([bounded.new_state(), bounded.new_state()], [mel(frames, 0), mel(9, 1)], [True, False])
    assert max(counts) == 20 and sum(counts) == frames
    assert_close(actual, expected, 2e-5)


def test_a_late_chunk_is_the_same_work_as_an_early_one(loader):
    vocoder, sizes = loader.vocoder(), []

    def spy(*inputs):
        sizes.append([tensor.shape for tensor in inputs])
        return vocoder.hift(*inputs)

    watched = CausalVocoder(vocoder.excitation, spy)
    state = watched.new_state()
    for seed in range(6):
        watched.feed([state], [mel(20, seed)], [False])
    assert sizes[1:] == [sizes[1]] * 5


def test_mel_that_came_before_a_failure_still_becomes_audio(loader):
    pieces = [Mel("a", mel(20, seed).numpy(), np.zeros(10, np.int64), False) for seed in range(2)]
    messages = [Begin("a", None, stream=True), *pieces, Failed("a", "internal", "the flow failed")]
    out = drive(VocoderStage(loader.vocoder(), 24_000), messages)
    assert [type(message) for message in out] == [Opened, Audio, Audio, Failed]
