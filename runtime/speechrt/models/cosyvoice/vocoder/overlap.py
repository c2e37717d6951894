"""Streams a vocoder that is not causal: each piece repeats the end of the one before, and the two are cross-faded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from speechrt.backends.cuda_graph import Concatenated, CudaGraphRunner
from speechrt.backends.devices import upload
from speechrt.layers.conv_state import CentredPadding
from speechrt.models.cosyvoice.vocoder.causal import MAX_DECODE_FRAMES
from speechrt.models.cosyvoice.vocoder.hift import CentredHiftNetwork, reach_frames
from speechrt.models.cosyvoice.vocoder.source import Excitation

OVERLAP_FRAMES = 8


@dataclass
class OverlapState:
    """One segment's progress. Its tensors are on the device."""

    mel: Tensor  # [frames, bins]: the overlap, then what is not yet decoded
    #: The source and the samples are those of the overlap. Both are empty before the first piece.
    source: Tensor
    samples: Tensor
    returned_frames: int = 0


class OverlapVocoder:
    """CosyVoice2's `Vocoder`, whose audio depends on where the mel is cut. It batches only rows of equal length."""

    def __init__(
        self, excitation: Excitation, hift: CentredHiftNetwork, block_frames: int, uses_graphs: bool = False
    ) -> None:
        self.excitation = excitation
        self.hift = hift
        self.config = excitation.config
        self.device = excitation.noise.device
        self._overlap = OVERLAP_FRAMES * self.config.frame_samples
        self._fade = torch.hamming_window(2 * self._overlap, periodic=False, device=self.device).view(2, -1)
        self.graphs = CudaGraphRunner("vocoder", self.device, uses_graphs)
        self.graph_frames = [OVERLAP_FRAMES + block_frames]

    def new_state(self) -> OverlapState:
        with self.device:
            return OverlapState(torch.zeros(0, self.config.mel_bins), torch.zeros(0), torch.zeros(0))

    @torch.inference_mode()
    def feed(self, states: Sequence[OverlapState], mels: Sequence[Tensor], ends: Sequence[bool]) -> list[Tensor]:
        waves = [state.samples[:0] for state in states]
        by_length = defaultdict(list)
        for row, (state, mel) in enumerate(zip(states, mels, strict=True)):
            state.mel = torch.cat([state.mel, upload(mel, self.device)])
            if len(state.mel) >= (1 if ends[row] else 2 * OVERLAP_FRAMES):
                by_length[len(state.mel)].append(row)
        for rows in by_length.values():
            mel = torch.stack([states[row].mel.T for row in rows])
            sources = self._source(mel, [states[row] for row in rows])
            for row, source, samples in zip(rows, sources, self.decode(mel, sources), strict=True):
                waves[row] = self._join(states[row], source, samples, ends[row])
        return list(torch.cat(waves).cpu().split([len(wave) for wave in waves]))

    def decode(self, mel: Tensor, source: Tensor) -> Tensor:
        """Returns the samples for a batch of mel and source.

        A long mel is decoded in windows. Each has all the frames on which its samples depend, so the result is the
        same.
        """
        frames = mel.shape[2]
        size, margin = self.config.frame_samples, self.config.fft_size // 2
        source = pad(source, (margin, margin), mode="reflect")
        if frames in self.graph_frames and self.graphs.is_on:
            padded = (Concatenated(self.graphs.pad(signal.split(1), signal[:1])) for signal in (mel, source))
            return self.graphs.run(self.hift, *padded)[0][: len(mel)].clone()
        reach = reach_frames(self.config) if frames > MAX_DECODE_FRAMES else 0
        step = MAX_DECODE_FRAMES - 2 * reach
        pieces = []
        for start in range(0, frames, step):
            first, last = max(0, start - reach), min(frames, start + step + reach)
            (samples,) = self.hift(mel[:, :, first:last], source[:, first * size : last * size + 2 * margin])
            pieces.append(samples[:, (start - first) * size : (start + step - first) * size])
        return torch.cat(pieces, 1)

    def _source(self, mel: Tensor, states: list[OverlapState]) -> Tensor:
        """Returns the source, which keeps the overlap's. Its phase starts again with each piece, as upstream's does."""
        f0 = self.excitation.f0(pad(mel, (1, 1)), CentredPadding())
        starts = upload(torch.tensor([state.returned_frames for state in states]), self.device)
        source, _ = self.excitation(f0, f0.new_zeros(len(f0), self.config.harmonics, dtype=torch.float64), starts)
        for row, state in zip(source, states, strict=True):
            row[: len(state.source)] = state.source
        return source

    def _join(self, state: OverlapState, source: Tensor, samples: Tensor, end: bool) -> Tensor:
        overlap = self._overlap
        if len(state.samples):
            samples = torch.cat([samples[:overlap] * self._fade[0] + state.samples * self._fade[1], samples[overlap:]])
        state.returned_frames += len(state.mel) - OVERLAP_FRAMES
        state.mel, state.source, state.samples = state.mel[-OVERLAP_FRAMES:], source[-overlap:], samples[-overlap:]
        return samples if end else samples[:-overlap]
