"""Turns mel into audio in pieces of any size, at a cost that does not grow with what came before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from speechrt.backends.cuda_graph import Concatenated, CudaGraphRunner, Outputs, bucket
from speechrt.layers.conv_state import ConvState
from speechrt.models.cosyvoice.config import VocoderConfig
from speechrt.models.cosyvoice.vocoder.hift import HiftNetwork, tail_size
from speechrt.models.cosyvoice.vocoder.source import F0_LOOKAHEAD_FRAMES, Excitation

#: One call of the network takes at most this many frames, which bounds its memory and a TensorRT plan's shapes.
MAX_DECODE_FRAMES = 500


class Vocoder(Protocol):
    """Turns pieces of mel into samples, for a batch of segments that each have a state.

    A state is a dataclass whose tensors are replaced and never written to, so a shallow copy preserves it.
    """

    config: VocoderConfig
    device: torch.device
    graphs: CudaGraphRunner
    #: Calls of these lengths in frames have graphs.
    graph_frames: list[int]

    def new_state(self) -> Any: ...

    def feed(self, states: Sequence[Any], mels: Sequence[Tensor], ends: Sequence[bool]) -> list[Tensor]: ...


class _Carried(NamedTuple):
    """What the networks carry from one call to the next, on the device."""

    f0_tails: Tensor
    cycles: Tensor
    source_tail: Tensor
    hift_tails: Tensor


@dataclass
class VocoderState:
    """One segment's progress. Its mel and samples are on the host."""

    mel: Tensor  # [frames, bins] received but not yet decoded
    samples: Tensor  # decoded but not yet returned
    carried: _Carried
    decoded_frames: int = 0
    returned_frames: int = 0


class _Row(NamedTuple):
    """One state's share of a call of the networks."""

    state: VocoderState
    frames: int
    ends: bool


class CausalVocoder:
    """CosyVoice3's `Vocoder`, whose audio does not depend on where the mel is cut.

    With graphs, the pitch, the excitation and the convolutions of up to two blocks are one replay.
    """

    def __init__(
        self, excitation: Excitation, hift: HiftNetwork, block_frames: int = 50, uses_graphs: bool = False
    ) -> None:
        self.excitation = excitation
        self.hift = hift
        self.config = config = excitation.config
        self.device = excitation.noise.device
        self._margin = config.fft_size // 2
        # The spectrum's last window reaches into the next frame, whose pitch looks ahead in turn.
        self._lookahead = max(config.lookahead_frames, F0_LOOKAHEAD_FRAMES + 1)
        # Holding back this many frames makes the pieces end where upstream's do.
        self._withheld_frames = F0_LOOKAHEAD_FRAMES + config.lookahead_frames + 1
        self.graphs = CudaGraphRunner("vocoder", self.device, uses_graphs)
        # A segment's last block brings the frames that were held back as look-ahead.
        self.graph_frames = sorted({block_frames, block_frames + self._lookahead, 2 * block_frames})
        with self.device:
            self._silence = _Carried(
                f0_tails=torch.zeros(excitation.tail_size, dtype=torch.float64),
                cycles=torch.zeros(config.harmonics, dtype=torch.float64),
                source_tail=torch.zeros(self._margin),
                hift_tails=torch.zeros(tail_size(config)),
            )

    def new_state(self) -> VocoderState:
        return VocoderState(torch.zeros(0, self.config.mel_bins), torch.zeros(0), self._silence)

    @torch.inference_mode()
    def feed(self, states: Sequence[VocoderState], mels: Sequence[Tensor], ends: Sequence[bool]) -> list[Tensor]:
        """Adds mel [frames, bins] to each state, and returns its new samples. A state that ends cannot be fed again."""
        for state, mel in zip(states, mels, strict=True):
            state.mel = torch.cat([state.mel, mel])
        while rows := self._ready_rows(states, ends):
            self._decode(rows)
        return [self._take(state, end) for state, end in zip(states, ends, strict=True)]

    def _ready_rows(self, states: Sequence[VocoderState], ends: Sequence[bool]) -> list[_Row]:
        """Returns the next call's rows. Until its segment ends, a state holds back the frames of its look-ahead."""
        rows = []
        for state, end in zip(states, ends, strict=True):
            ready = len(state.mel) - (0 if end else self._lookahead)
            if ready > 0:
                rows.append(_Row(state, min(ready, MAX_DECODE_FRAMES), end and ready <= MAX_DECODE_FRAMES))
        return rows

    def _decode(self, rows: list[_Row]) -> None:
        longest = max(row.frames for row in rows)
        run, batch = self.graphs.run_eagerly, rows
        if self.graphs.is_on and longest <= self.graph_frames[-1]:
            run, batch = self.graphs.run, self.graphs.pad(rows, _Row(self.new_state(), frames=1, ends=False))
            longest = bucket(longest, self.graph_frames)
        mel = torch.stack([pad(state.mel.T, (0, longest + self._lookahead - len(state.mel))) for state, _, _ in batch])
        extents = torch.tensor([(count, state.decoded_frames, end) for state, count, end in batch]).T.contiguous()
        carried = map(Concatenated, zip(*(row.state.carried for row in batch), strict=True))
        samples, *next_carried = run(self._step, mel, extents, *carried)
        next_carried = [tensor.clone() for tensor in next_carried]
        samples = samples.cpu()

        for index, (state, count, end) in enumerate(rows):
            first = 0 if state.decoded_frames else self._margin
            last = count * self.config.frame_samples + (self._margin if end else 0)
            state.samples = torch.cat([state.samples, samples[index, first:last]])
            state.mel = state.mel[count:]
            state.decoded_frames += count
            state.carried = _Carried(*(tensor[index] for tensor in next_carried))

    def _step(self, mel: Tensor, extents: Tensor, *joined: Tensor) -> Outputs:
        """Returns the samples, and then the fields of the next `_Carried`. This is the function that a graph captures.

        `extents` [3, rows] has each row's number of frames, its first frame, and whether its segment ends.
        """
        longest = mel.shape[2] - self._lookahead
        carried = _Carried(*(tensor.view(len(mel), -1) for tensor in joined))
        frames, starts, ends = extents.unbind()
        is_first = starts == 0

        conv_state = ConvState(carried.f0_tails, frames)
        f0 = self.excitation.f0(mel[:, :, : longest + 1 + F0_LOOKAHEAD_FRAMES], conv_state)
        source, cycles = self.excitation(f0, carried.cycles, starts)
        cycles = cycles.gather(1, (frames - 1)[:, None, None].expand(-1, 1, self.config.harmonics))[:, 0]
        source, source_tail = self._with_margins(source, carried.source_tail, frames, is_first, ends.bool())
        mel = mel[:, :, : longest + self.config.lookahead_frames]
        samples, hift_tails = self.hift(mel, source, frames, is_first, carried.hift_tails)
        return samples, conv_state.pack(), cycles, source_tail, hift_tails

    def _with_margins(
        self, source: Tensor, tail: Tensor, frames: Tensor, is_first: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds half a window on both sides: the neighbouring samples, or a reflection at the utterance's ends.

        The source comes with one frame too many. The second result is the next call's `tail`.
        """
        margin, size = self._margin, self.config.frame_samples
        before = torch.where(is_first[:, None], source[:, 1 : margin + 1].flip(1), tail)
        padded = torch.cat([before, source[:, : source.shape[1] - size + margin]], 1)
        lengths = frames[:, None] * size
        steps = torch.arange(margin, device=source.device)
        after = lengths + steps
        reflected = source.gather(1, torch.where(ends[:, None], (lengths - 2 - steps).clamp(min=0), after))
        return padded.scatter_(1, after + margin, reflected), padded.gather(1, after)

    def _take(self, state: VocoderState, end: bool) -> Tensor:
        """Removes and returns the samples that the state may give out."""
        received = state.decoded_frames + len(state.mel)
        withheld = 0 if end else max(self._withheld_frames, self._lookahead + 1)
        frames = max(0, received - withheld - state.returned_frames)
        state.returned_frames += frames
        taken, state.samples = state.samples.tensor_split([frames * self.config.frame_samples])
        return taken
