"""The vocoder's convolution stack, which turns mel and excitation into samples."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, leaky_relu, pad

from speechrt.layers.conv_state import CausalConv, CentredPadding, ConvState
from speechrt.models.cosyvoice.config import VocoderConfig

#: CosyVoice3's network takes rows of up to T frames. With `margin` = fft_size / 2, its arguments are
#: mel [B, bins, T + lookahead], source [B, T * frame_samples + 2 * margin], frames [B], is_first [B] and the packed
#: tails [B, size]. It returns samples [B, T * frame_samples + margin] and the next tails. Source and samples both start
#: `margin` before the chunk. A row's last `margin` samples are valid only if the utterance ends there.
HiftNetwork = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
#: CosyVoice2's network has no state, and takes rows of one length: mel [B, bins, T] and
#: source [B, T * frame_samples + 2 * margin]. It returns a tuple that holds the samples [B, T * frame_samples].
CentredHiftNetwork = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class _Unit(nn.Module):
    """A snake activation, then a causal convolution."""

    def __init__(self, channels: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels))
        self.conv = CausalConv(channels, channels, kernel, dilation=dilation)

    def forward(self, x: Tensor, conv_state: ConvState, per_frame: int) -> Tensor:
        alpha = self.alpha[:, None]
        return self.conv.after(conv_state, x + torch.sin(x * alpha).square() * (1 / (alpha + 1e-9)), per_frame)


class _ResBlock(nn.Module):
    def __init__(self, channels: int, kernel: int, dilations: list[int]) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(_Unit(channels, kernel, dilation) for dilation in dilations)
        self.plain = nn.ModuleList(_Unit(channels, kernel, 1) for _ in dilations)

    def forward(self, x: Tensor, conv_state: ConvState, per_frame: int) -> Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(dilated(x, conv_state, per_frame), conv_state, per_frame)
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
        kernel = config.upsample_kernels[index]
        sizes = config.channels >> index, channels, kernel
        padding = (kernel - self.rate) // 2
        self.up = nn.Conv1d(*sizes) if config.is_causal else nn.ConvTranspose1d(*sizes, self.rate, padding)
        self.source = nn.Conv1d(config.fft_size + 2, channels, 1 if self.is_last else 2 * self.stride, self.stride)
        self.source_block = _ResBlock(channels, config.source_kernels[index], config.source_dilations[index])
        self.blocks = nn.ModuleList(
            _ResBlock(channels, kernel, dilations)
            for kernel, dilations in zip(config.block_kernels, config.block_dilations, strict=True)
        )

    def forward(self, x: Tensor, spectrum: Tensor, is_first: Tensor, conv_state: ConvState) -> Tensor:
        x = x[..., None].expand(-1, -1, -1, self.rate).flatten(2)
        x = self.up(conv_state.prepend(x, self.up.kernel_size[0] - 1 + self.is_last, self.per_frame))
        if self.is_last:
            # A centred spectrum has one more column than the mel gives. An utterance fills it by reflection; a later
            # chunk has just recomputed the previous one's last column, so both kinds of row have the same shape.
            x = torch.cat([torch.where(is_first[:, None, None], x[:, :, 2:3], x[:, :, :1]), x[:, :, 1:]], 2)
        return self._mix(x, conv_state.prepend(spectrum, self.stride - 1, self.per_frame * self.stride), conv_state)

    def centred(self, x: Tensor, spectrum: Tensor) -> Tensor:
        x = self.up(x)
        x = torch.cat([x[:, :, 1:2], x], 2) if self.is_last else x
        return self._mix(x, pad(spectrum, (self.stride // 2, self.stride // 2)), CentredPadding())

    def _mix(self, x: Tensor, spectrum: Tensor, conv_state: ConvState) -> Tensor:
        x = x + self.source_block(self.source(spectrum), conv_state, self.per_frame)
        return torch.stack([block(x, conv_state, self.per_frame) for block in self.blocks]).mean(0)


class _Generator(nn.Module):
    """The layers of both HiFT networks. The Fourier transforms are convolutions, so they stream and export too."""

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

    def _columns(self, x: Tensor, conv_state: ConvState) -> Tensor:
        """Returns the output's spectrum as real parts, imaginary parts and a channel of ones.

        The channel of ones overlap-adds the squared window, which differs at both ends of an utterance.
        """
        per_frame = self.config.frame_samples // self.config.hop
        log_magnitude, angle = self.last.after(conv_state, leaky_relu(x), per_frame).chunk(2, 1)
        magnitude, phase = log_magnitude.exp().clamp(max=100), angle.sin()
        return torch.cat([magnitude * phase.cos(), magnitude * phase.sin(), torch.ones_like(phase[:, :1])], 1)

    def _samples(self, columns: Tensor) -> Tensor:
        signal, envelope = conv1d(columns, self.synthesis).chunk(2, 1)
        samples = (signal / envelope.clamp(min=1e-6)).transpose(1, 2).flatten(1)
        return samples.clamp(-self.config.limit, self.config.limit)


class Hift(_Generator):
    """CosyVoice3's causal generator, as a `HiftNetwork`."""

    def forward(
        self, mel: Tensor, source: Tensor, frames: Tensor, is_first: Tensor, packed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        conv_state = ConvState(packed, frames)
        per_frame = config.frame_samples // config.hop
        spectrum = conv1d(source[:, None], self.analysis, stride=config.hop)
        x = self.first(mel)
        for level in self.levels:
            x = level(leaky_relu(x, config.slope), spectrum, is_first, conv_state)
        columns = self._columns(x, conv_state)
        is_real = torch.arange(columns.shape[2], device=mel.device) <= frames[:, None, None] * per_frame
        overlap = config.fft_size // config.hop
        columns = pad(torch.where(is_real, columns, 0), (0, overlap // 2 - 1))
        return self._samples(conv_state.prepend(columns, overlap - 1, per_frame)), conv_state.pack()


class CentredHift(_Generator):
    """CosyVoice2's generator, whose convolutions look to both sides, as a `CentredHiftNetwork`."""

    def forward(self, mel: Tensor, source: Tensor) -> tuple[Tensor]:
        config = self.config
        spectrum = conv1d(source[:, None], self.analysis, stride=config.hop)
        x = self.first(pad(mel, (config.lookahead_frames, config.lookahead_frames)))
        for level in self.levels:
            assert isinstance(level, _Level)
            x = level.centred(leaky_relu(x, config.slope), spectrum)
        side = config.fft_size // config.hop // 2 - 1
        return (self._samples(pad(self._columns(x, CentredPadding()), (side, side))),)


def reach_frames(config: VocoderConfig) -> int:
    """Returns the most frames to each side on which a sample of `CentredHift` depends."""
    frames = float(config.lookahead_frames + 1)
    for index in range(len(config.upsample_rates)):
        per_frame = math.prod(config.upsample_rates[: index + 1])
        kernels = [*config.block_kernels, config.source_kernels[index]]
        blocks = list(map(_block_steps, kernels, [*config.block_dilations, config.source_dilations[index]]))
        frames += (config.upsample_kernels[index] + max(blocks[:-1]) + blocks[-1]) / 2 / per_frame
    return math.ceil(frames)


def _block_steps(kernel: int, dilations: list[int]) -> int:
    return (kernel - 1) * (sum(dilations) + len(dilations))


def tail_size(config: VocoderConfig) -> int:
    """Returns the length of `Hift`'s packed state."""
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
    """Returns the convolution kernels for analysis and for synthesis.

    The first maps samples to real and imaginary parts. The second maps those, with a channel of ones, to `hop` samples
    and their envelope.
    """
    size, hop = config.fft_size, config.hop
    window = torch.hann_window(size, dtype=torch.float64)
    forward = torch.fft.rfft(torch.diag(window)).T
    bins = torch.eye(size // 2 + 1, dtype=torch.complex128)
    inverse = torch.fft.irfft(torch.cat([bins, 1j * bins]), size) * window

    def overlap_add(pieces: Tensor) -> Tensor:
        """Rearranges [channels, size] as [hop, channels, size / hop], so the newest column gives its first samples."""
        return pieces.unflatten(1, (-1, hop)).flip(1).permute(2, 0, 1)

    signal, envelope = pad(inverse, (0, 0, 0, 1)), pad(window[None] ** 2, (0, 0, len(inverse), 0))
    return torch.cat([forward.real, forward.imag])[:, None], torch.cat([overlap_add(signal), overlap_add(envelope)])
