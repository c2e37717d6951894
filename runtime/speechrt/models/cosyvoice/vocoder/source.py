"""The vocoder's source signal: harmonics of the mel's pitch, and noise. It runs in PyTorch on every backend."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from speechrt.layers.conv_state import CausalConv, ConvState
from speechrt.models.cosyvoice.config import VocoderConfig

F0_LOOKAHEAD_FRAMES = 3
_F0_LAYERS = 4
_NOISE_SAMPLES = 1 << 18  # the noise repeats after 11 s, which is too late to hear


class Excitation(nn.Module):
    """Predicts f0 from the mel, and makes the source signal from f0.

    The phase integrates f0, so chunks must round f0 exactly as the whole utterance does. It is therefore computed in
    float64.
    """

    noise: Tensor

    def __init__(self, config: VocoderConfig, sample_rate: int) -> None:
        super().__init__()
        self.config = config
        self.sample_rate = sample_rate
        self.ahead = nn.Conv1d(config.mel_bins, config.f0_channels, F0_LOOKAHEAD_FRAMES + 1 if config.is_causal else 3)
        self.behind = nn.ModuleList(CausalConv(config.f0_channels, config.f0_channels, 3) for _ in range(_F0_LAYERS))
        self.pitch = nn.Linear(config.f0_channels, 1)
        self.mix = nn.Linear(config.harmonics, 1)
        # The noise is uniform in [0, 1) or normal, as in training. Any [samples, harmonics] table may take its place.
        draw = torch.rand if config.is_causal else torch.randn
        noise = draw(_NOISE_SAMPLES, config.harmonics, generator=torch.Generator().manual_seed(0), device="cpu")
        self.register_buffer("noise", noise, persistent=False)

    def with_float64_f0(self) -> Excitation:
        for layer in (self.ahead, self.behind, self.pitch):
            layer.double()
        return self

    @property
    def tail_size(self) -> int:
        return _F0_LAYERS * 2 * self.config.f0_channels

    def f0(self, mel: Tensor, conv_state: ConvState) -> Tensor:
        """Returns the pitch [B, T] in Hz of mel [B, bins, T + F0_LOOKAHEAD_FRAMES].

        A vocoder that is not causal passes one more frame on each side in place of the look-ahead.
        """
        x = nn.functional.elu(self.ahead(mel.double()))
        for conv in self.behind:
            assert isinstance(conv, CausalConv)
            x = nn.functional.elu(conv.after(conv_state, x, 1))
        return self.pitch(x.transpose(1, 2))[..., 0].abs().float()

    def forward(self, f0: Tensor, cycles: Tensor, start_frames: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the source [B, T * frame_samples] for f0 [B, T], and `cycles` after each frame [B, T, harmonics].

        `cycles` [B, harmonics] is the float64 sum of the earlier frames' cycles per sample.
        """
        config = self.config
        harmonics = f0[..., None] * torch.arange(1, config.harmonics + 1, device=f0.device)
        cycles = cycles[:, None] + (harmonics / self.sample_rate % 1).double().cumsum(1)
        # The phase is rounded to float32 at the same points as in training. The causal vocoder holds it for a frame.
        phase = (cycles.float() * 2 * math.pi * config.frame_samples)[:, :, None]
        if not config.is_causal:
            phase = nn.functional.interpolate(phase[:, :, 0].mT, scale_factor=config.frame_samples, mode="linear")
            phase = phase.mT.unflatten(1, (-1, config.frame_samples))
        voiced = (f0 > config.voiced_above_hz)[..., None]
        tone = config.sine_amplitude * phase.sin() * voiced[:, :, None]
        loudness = torch.where(voiced, config.voiced_noise, config.sine_amplitude / 3)[:, :, None]

        samples = torch.arange(f0.shape[1] * config.frame_samples, device=f0.device)
        noise = self.noise[(start_frames[:, None] * config.frame_samples + samples) % len(self.noise)]
        source = self.mix(tone + loudness * noise.unflatten(1, (-1, config.frame_samples))).tanh()
        return source.flatten(1), cycles
