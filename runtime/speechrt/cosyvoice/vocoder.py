"""Mel to audio in pieces of any size, at a cost that does not grow with what came before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from speechrt.cosyvoice.config import VocoderConfig
from speechrt.cosyvoice.excitation import F0_LOOKAHEAD_FRAMES, Excitation
from speechrt.cosyvoice.hift import HiftNetwork, tail_size
from speechrt.tails import Tails

#: Of one call of the network. It bounds a TensorRT plan's shapes, and memory on every backend.
MAX_DECODE_FRAMES = 500


class AnyVocoder(Protocol):
    """A state is a dataclass whose tensors are replaced, never written to."""

    config: VocoderConfig
    device: torch.device

    def new_state(self) -> Any: ...

    def feed(self, states: Sequence[Any], mels: Sequence[Tensor], ends: Sequence[bool]) -> list[Tensor]: ...


@dataclass
class VocoderState:
    mel: Tensor  # [frames, bins] received but not yet decoded
    f0_tails: Tensor
    cycles: Tensor
    source_tail: Tensor
    hift_tails: Tensor
    samples: Tensor  # decoded but not yet returned
    decoded_frames: int = 0
    returned_frames: int = 0


class Vocoder:
    def __init__(self, excitation: Excitation, hift: HiftNetwork) -> None:
        self.excitation = excitation
        self.hift = hift
        self.config = config = excitation.config
        self.device = excitation.noise.device
        self._margin = config.fft_size // 2
        # The spectrum's last window reaches into the next frame, whose pitch looks ahead in turn.
        self._lookahead = max(config.lookahead_frames, F0_LOOKAHEAD_FRAMES + 1)
        # Pieces end where upstream's do.
        self._withheld_frames = F0_LOOKAHEAD_FRAMES + config.lookahead_frames + 1

    def new_state(self) -> VocoderState:
        with self.device:
            return VocoderState(
                mel=torch.zeros(0, self.config.mel_bins),
                f0_tails=torch.zeros(self.excitation.tail_size, dtype=torch.float64),
                cycles=torch.zeros(self.config.harmonics, dtype=torch.float64),
                source_tail=torch.zeros(self._margin),
                hift_tails=torch.zeros(tail_size(self.config)),
                samples=torch.zeros(0),
            )

    @torch.inference_mode()
    def feed(self, states: Sequence[VocoderState], mels: Sequence[Tensor], ends: Sequence[bool]) -> list[Tensor]:
        """Add mel [frames, bins] to each state and return its new samples. A state that ends is spent."""
        for state, mel in zip(states, mels, strict=True):
            state.mel = torch.cat([state.mel, mel.to(self.device)])
        rows = list(zip(states, ends, strict=True))
        while rows := [(state, end) for state, end in rows if len(state.mel) > (0 if end else self._lookahead)]:
            ready = [len(state.mel) - (0 if end else self._lookahead) for state, end in rows]
            self._decode(
                [state for state, _ in rows],
                [min(count, MAX_DECODE_FRAMES) for count in ready],
                [end and count <= MAX_DECODE_FRAMES for (_, end), count in zip(rows, ready, strict=True)],
            )
        return [self._take(state, end) for state, end in zip(states, ends, strict=True)]

    def _decode(self, states: list[VocoderState], counts: list[int], ends: list[bool]) -> None:
        longest, margin = max(counts), self._margin
        mel = torch.stack([pad(s.mel.T, (0, longest + self._lookahead - len(s.mel))) for s in states])
        frames = torch.tensor(counts, device=self.device)
        starts = torch.tensor([state.decoded_frames for state in states], device=self.device)

        f0_tails = Tails(torch.stack([state.f0_tails for state in states]), frames)
        f0 = self.excitation.f0(mel[:, :, : longest + 1 + F0_LOOKAHEAD_FRAMES], f0_tails)
        source, cycles = self.excitation(f0, torch.stack([state.cycles for state in states]), starts)
        sources = [self._with_margins(*row) for row in zip(states, source, counts, ends, strict=True)]
        samples, hift_tails = self.hift(
            mel[:, :, : longest + self.config.lookahead_frames],
            pad_sequence(sources, batch_first=True),
            frames,
            starts == 0,
            torch.stack([state.hift_tails for state in states]),
        )

        for row, (state, count, packed) in enumerate(zip(states, counts, f0_tails.pack(), strict=True)):
            length = count * self.config.frame_samples
            first, last = 0 if state.decoded_frames else margin, length + (margin if ends[row] else 0)
            state.samples = torch.cat([state.samples, samples[row, first:last]])
            state.mel, state.decoded_frames = state.mel[count:], state.decoded_frames + count
            state.f0_tails, state.cycles, state.hift_tails = packed, cycles[row, count - 1], hift_tails[row]
            state.source_tail = sources[row][length : length + margin]

    def _with_margins(self, state: VocoderState, source: Tensor, count: int, end: bool) -> Tensor:
        """Half a window on both sides: the neighbouring samples, or a reflection at the utterance's ends."""
        length, margin = count * self.config.frame_samples, self._margin
        before = state.source_tail if state.decoded_frames else source[1 : margin + 1].flip(0)
        after = source[length - margin - 1 : length - 1].flip(0) if end else source[length : length + margin]
        return torch.cat([before, source[:length], after])

    def _take(self, state: VocoderState, end: bool) -> Tensor:
        received = state.decoded_frames + len(state.mel)
        withheld = 0 if end else max(self._withheld_frames, self._lookahead + 1)
        frames = max(0, received - withheld - state.returned_frames)
        state.returned_frames += frames
        taken, state.samples = state.samples.tensor_split([frames * self.config.frame_samples])
        return taken
