"""Trains the speech tokenizer and the speaker encoder, two small networks behind the published ONNX interfaces."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, relu

from speechrt.audio.features import ENCODER_RATE, kaldi_fbank, whisper_log_mel
from speechrt.audio.resample import resample
from speechrt_convert.cosyvoice.converter import encoder_files
from speechrt_convert.cosyvoice.read_config import V3
from training import description
from training.data import features
from training.data.corpus import RATE, TOKEN_SAMPLES
from training.loop import Run

_WIDTH = 80
_CLIP_TOKENS, _CLIPS = 125, 16
_FRAMES_PER_TOKEN = 4
_SPEAKER_STEP_SHARE = 0.25


class SpeechTokenizer(nn.Module):
    """Dilated convolutions that give one speech token for every four log-mel frames."""

    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(128, _WIDTH, _FRAMES_PER_TOKEN, _FRAMES_PER_TOKEN)
        self.layers = nn.ModuleList(nn.Conv1d(_WIDTH, _WIDTH, 3, padding=d, dilation=d) for d in (1, 2, 4, 1, 6, 1))
        self.last = nn.Conv1d(_WIDTH, vocab, 1)

    def scores(self, log_mel: Tensor) -> Tensor:
        x = self.first(log_mel)
        for layer in self.layers:
            x = x + layer(relu(x))
        return self.last(x)

    def forward(self, log_mel: Tensor, length: Tensor) -> Tensor:
        return self.scores(log_mel[:, :, : length[0].long()]).argmax(1).int()


class SpeakerEncoder(nn.Module):
    """An MLP over filter-bank frames, averaged over time into a speaker embedding."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.frame = nn.Sequential(nn.Linear(80, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())
        self.last = nn.Linear(_WIDTH, dim)

    def forward(self, fbank: Tensor) -> Tensor:
        return self.last(self.frame(fbank / 4).mean(1))


def train(run: Run) -> dict[str, Tensor]:
    """Trains both networks. It writes their ONNX files into the checkpoint, and so returns no weights."""
    config = description.read(run.work)
    recordings = features.read(run.work)
    clips = [
        (voice, _augmented(samples), tokens)
        for voice, recording in enumerate(recordings)
        for samples, tokens in zip(
            recording.samples.split(_CLIP_TOKENS * TOKEN_SAMPLES)[:-1],
            recording.tokens.split(_CLIP_TOKENS),
            strict=False,
        )
    ]

    def feature(function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.stack([function(samples) for _, samples, _ in clips])

    log_mels, tokens = feature(whisper_log_mel).mT, torch.stack([tokens for _, _, tokens in clips])
    fbanks, speakers = feature(kaldi_fbank), features.speaker_vectors(config)[[voice for voice, _, _ in clips]]
    tokenizer, encoder = SpeechTokenizer(config.flow.vocab), SpeakerEncoder(config.flow.speaker_dim)

    def token_losses(random: Random) -> dict[str, Tensor]:
        rows = random.sample(range(len(clips)), min(_CLIPS, len(clips)))
        log_mel = log_mels[rows] + 0.1 * torch.randn(len(rows), 1, 1)
        return {"tokens": cross_entropy(tokenizer.scores(log_mel + 0.05 * torch.randn_like(log_mel)), tokens[rows])}

    def speaker_losses(random: Random) -> dict[str, Tensor]:
        rows = random.sample(range(len(clips)), min(_CLIPS, len(clips)))
        length = random.randint(80, 400)
        start = random.randrange(fbanks.shape[1] - length)
        fbank = fbanks[rows, start : start + length]
        fbank = fbank - fbank.mean(1, keepdim=True) + random.random() * torch.randn_like(fbank)
        return {"speaker": 1 - cosine_similarity(encoder(fbank), speakers[rows]).mean()}

    run.sub_run("tokenizer").fit(tokenizer, token_losses, 5e-3, adam_only=("last",))
    run.sub_run("speaker", _SPEAKER_STEP_SHARE).fit(encoder, speaker_losses, 5e-3, adam_only=("last",))

    tokenizer_file, speaker_file = (run.work / description.CHECKPOINT / name for name in encoder_files(V3))
    length = torch.tensor([log_mels.shape[2]], dtype=torch.int32)
    _export(tokenizer, {"feats": log_mels[:1], "feats_length": length}, {"feats": {2: "frames"}}, tokenizer_file)
    _export(encoder, {"input": fbanks[:1]}, {"input": {0: "batch", 1: "frames"}}, speaker_file)
    return {}


def _augmented(samples: Tensor) -> Tensor:
    """Returns the clip at 16 kHz, at a random level and with some hiss."""
    gain, hiss = torch.rand(2)
    narrow = resample(samples, RATE, ENCODER_RATE)
    return (narrow + 0.003 * hiss**4 * torch.randn_like(narrow)) * 10 ** (gain - 0.7)


def _export(network: nn.Module, inputs: dict[str, Tensor], axes: dict[str, dict[int, str]], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            network, tuple(inputs.values()), path, input_names=list(inputs), dynamic_axes=axes, dynamo=False
        )
