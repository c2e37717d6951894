"""The vocoder's convolution stack: mel and excitation to samples."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, leaky_relu, pad

from speechrt.layers.conv_state import CausalConv, CentredPadding, ConvState
from speechrt.models.cosyvoice.config import VocoderConfig

#: For rows of up to T frames, with `margin` = fft_size / 2:
#: (mel [B, bins, T + lookahead], source [B, T * frame_samples + 2 * margin], frames [B], is_first [B], tails [B, size])
#: -> (samples [B, T * frame_samples + margin], tails). Source and samples both start `margin` before the chunk.
#: A row's last `margin` samples hold only if the utterance ends there.
HiftNetwork = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
#: CosyVoice2's, which has no state and takes rows of one length:
#: (mel [B, bins, T], source [B, T * frame_samples + 2 * margin]) -> (samples [B, T * frame_samples],)
CentredHiftNetwork = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class _Unit(nn.Module):
    """A snake activation, then a causal convolution."""

    def __init__(self, channels: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels))
        self.conv = CausalConv(channels, channels, kernel, dilation=dilation)

    def forward(self, x: Tensor, tails: ConvState, per_frame: int) -> Tensor:
        alpha = self.alpha[:, None]
        return self.conv.after(tails, x + torch.sin(x * alpha).square() * (1 / (alpha + 1e-9)), per_frame)


class _ResBlock(nn.Module):
    def __init__(self, channels: int, kernel: int, dilations: list[int]) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(_Unit(channels, kernel, dilation) for dilation in dilations)
        self.plain = nn.ModuleList(_Unit(channels, kernel, 1) for _ in dilations)

    def forward(self, x: Tensor, tails: ConvState, per_frame: int) -> Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(dilated(x, tails, per_frame), tails, per_frame)
        return x


class _Level(nn.Module):
    """One upsampling, with the excitation's spectrum mixed in at the new rate."""

    def __init__(self, config: VocoderConfig, index: int) -> None:
        super().__init__()
        channels = config.channels >> (index + 1)
        self.rate = config.upsample_rates[index]
        self.per_frame = math.prod(config.upsample_rates[: index + 1])
        self.stride = math.prod(config.upsample_rates[index + 1 :])
        self.is_last = index == len(config.upsample_rates) - 1
        sizes = config.channels >> index, channels, config.upsample_kernels[index]
        self.up = (
            nn.Conv1d(*sizes)
            if config.is_causal
            else nn.ConvTranspose1d(*sizes, self.rate, (sizes[2] - self.rate) // 2)
        )
        self.source = nn.Conv1d(config.fft_size + 2, channels, 1 if self.is_last else 2 * self.stride, self.stride)
        self.source_block = _ResBlock(channels, config.source_kernels[index], config.source_dilations[index])
        self.blocks = nn.ModuleList(
            _ResBlock(channels, kernel, dilations)
            for kernel, dilations in zip(config.block_kernels, config.block_dilations, strict=True)
        )

    def forward(self, x: Tensor, spectrum: Tensor, is_first: Tensor, tails: ConvState) -> Tensor:
        x = x[..., None].expand(-1, -1, -1, self.rate).flatten(2)
        x = self.up(tails.prepend(x, self.up.kernel_size[0] - 1 + self.is_last, self.per_frame))
        if self.is_last:
            # A centred spectrum has one more column than the mel gives. An utterance fills it by reflection; a later
            # chunk has just recomputed the previous one's last column, so both kinds of row have the same shape.
            x = torch.cat([torch.where(is_first[:, None, None], x[:, :, 2:3], x[:, :, :1]), x[:, :, 1:]], 2)
        return self._mix(x, tails.prepend(spectrum, self.stride - 1, self.per_frame * self.stride), tails)

    def centred(self, x: Tensor, spectrum: Tensor) -> Tensor:
        x = self.up(x)
        x = torch.cat([x[:, :, 1:2], x], 2) if self.is_last else x
        return self._mix(x, pad(spectrum, (self.stride // 2, self.stride // 2)), CentredPadding())

    def _mix(self, x: Tensor, spectrum: Tensor, tails: ConvState) -> Tensor:
        x = x + self.source_block(self.source(spectrum), tails, self.per_frame)
        return torch.stack([block(x, tails, self.per_frame) for block in self.blocks]).mean(0)


class _Generator(nn.Module):
    """Both Fourier transforms are convolutions, so they stream and export like the rest."""

    analysis: Tensor
    synthesis: Tensor

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config
        self.first = nn.Conv1d(config.mel_bins, config.channels, config.lookahead_frames * (2 - config.is_causal) + 1)
        self.levels = nn.ModuleList(_Level(config, index) for index in range(len(config.upsample_rates)))
        self.last = CausalConv(config.channels >> len(self.levels), config.fft_size + 2, 7)
        with torch.device("cpu"):
            for name, kernel in zip(("analysis", "synthesis"), _fourier_kernels(config), strict=True):
                self.register_buffer(name, kernel.float(), persistent=False)

    def _columns(self, x: Tensor, tails: ConvState) -> Tensor:
        """The channel of ones overlap-adds the squared window, which differs at both ends of an utterance."""
        per_frame = self.config.frame_samples // self.config.hop
        log_magnitude, angle = self.last.after(tails, leaky_relu(x), per_frame).chunk(2, 1)
        magnitude, phase = log_magnitude.exp().clamp(max=100), angle.sin()
        return torch.cat([magnitude * phase.cos(), magnitude * phase.sin(), torch.ones_like(phase[:, :1])], 1)

    def _samples(self, columns: Tensor) -> Tensor:
        signal, envelope = conv1d(columns, self.synthesis).chunk(2, 1)
        samples = (signal / envelope.clamp(min=1e-6)).transpose(1, 2).flatten(1)
        return samples.clamp(-self.config.limit, self.config.limit)


class Hift(_Generator):
    """A `HiftNetwork`."""

    def forward(
        self, mel: Tensor, source: Tensor, frames: Tensor, is_first: Tensor, packed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        config, tails = self.config, ConvState(packed, frames)
        per_frame = config.frame_samples // config.hop
        spectrum = conv1d(source[:, None], self.analysis, stride=config.hop)
        x = self.first(mel)
        for level in self.levels:
            x = level(leaky_relu(x, config.slope), spectrum, is_first, tails)
        columns = self._columns(x, tails)
        is_real = torch.arange(columns.shape[2], device=mel.device) <= frames[:, None, None] * per_frame
        overlap = config.fft_size // config.hop
        columns = tails.prepend(pad(torch.where(is_real, columns, 0), (0, overlap // 2 - 1)), overlap - 1, per_frame)
        return self._samples(columns), tails.pack()


class CentredHift(_Generator):
    """A `CentredHiftNetwork`."""

    def forward(self, mel: Tensor, source: Tensor) -> tuple[Tensor]:
        config, half = self.config, self.config.fft_size // self.config.hop // 2
        spectrum = conv1d(source[:, None], self.analysis, stride=config.hop)
        x = self.first(pad(mel, (config.lookahead_frames, config.lookahead_frames)))
        for level in self.levels:
            assert isinstance(level, _Level)
            x = level.centred(leaky_relu(x, config.slope), spectrum)
        return (self._samples(pad(self._columns(x, CentredPadding()), (half - 1, half - 1))),)


def reach_frames(config: VocoderConfig) -> int:
    """How far to each side a sample of `CentredHift` looks, at most."""
    frames, per_frame = float(config.lookahead_frames + 1), 1
    for index, rate in enumerate(config.upsample_rates):
        per_frame *= rate
        kernels = [*config.block_kernels, config.source_kernels[index]]
        blocks = list(map(_block_steps, kernels, [*config.block_dilations, config.source_dilations[index]]))
        frames += (config.upsample_kernels[index] + max(blocks[:-1]) + blocks[-1]) / 2 / per_frame
    return math.ceil(frames)


def _block_steps(kernel: int, dilations: list[int]) -> int:
    return (kernel - 1) * (sum(dilations) + len(dilations))


def tail_size(config: VocoderConfig) -> int:
    """The length of `Hift`'s packed state."""
    size = 0
    for index, kernel in enumerate(config.upsample_kernels):
        is_last = index == len(config.upsample_rates) - 1
        steps = _block_steps(config.source_kernels[index], config.source_dilations[index])
        steps += sum(map(_block_steps, config.block_kernels, config.block_dilations))
        size += (config.channels >> index) * (kernel - 1 + is_last) + (config.channels >> (index + 1)) * steps
        size += (config.fft_size + 2) * (math.prod(config.upsample_rates[index + 1 :]) - 1)
    last = (config.channels >> len(config.upsample_rates)) * 6
    return size + last + (config.fft_size + 3) * (config.fft_size // config.hop - 1)


def _fourier_kernels(config: VocoderConfig) -> tuple[Tensor, Tensor]:
    """Samples to real and imaginary parts; and those, with a channel of ones, to `hop` samples and their envelope."""
    size, hop = config.fft_size, config.hop
    window = torch.hann_window(size, dtype=torch.float64)
    forward = torch.fft.rfft(torch.diag(window)).T
    bins = torch.eye(size // 2 + 1, dtype=torch.complex128)
    inverse = torch.fft.irfft(torch.cat([bins, 1j * bins]), size) * window

    def overlap_add(pieces: Tensor) -> Tensor:
        """[channels, size] -> [hop, channels, size / hop]: the newest column gives its first samples."""
        return pieces.unflatten(1, (-1, hop)).flip(1).permute(2, 0, 1)

    signal, envelope = pad(inverse, (0, 0, 0, 1)), pad(window[None] ** 2, (0, 0, len(inverse), 0))
    return torch.cat([forward.real, forward.imag])[:, None], torch.cat([overlap_add(signal), overlap_add(envelope)])
