"""The guided Euler solve of new frames on top of cached ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechrt.cosyvoice.config import MAX_SEGMENT_FRAMES
from speechrt.cosyvoice.dit import EstimatorInputs, EstimatorNetwork, Timing
from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS, BlockTable, FlowCache, PagedHistory

# The length is part of the model's definition: a shorter draw gives other values.
_NOISE_FRAMES = 15_000


@dataclass(frozen=True)
class Span:
    """Frames that directly follow those in `table`."""

    table: BlockTable
    context: Tensor  # [frames, 3 * mel_bins]
    #: A frame sees its own block and earlier ones; otherwise it sees every frame.
    chunked: bool
    #: Add the whole blocks to `table`, as far as the pool has room.
    keep: bool


def time_steps(steps: int) -> Tensor:
    """[steps + 1] times from 0 to 1."""
    return 1 - torch.cos(torch.linspace(0, 1, steps + 1) * 0.5 * torch.pi)


def fixed_noise(mel_bins: int) -> Tensor:
    """[frames, mel_bins]. Every segment starts from the same noise, which is what makes frames cacheable."""
    noise = torch.randn(mel_bins, _NOISE_FRAMES, generator=torch.Generator().manual_seed(0))
    return noise.T[:MAX_SEGMENT_FRAMES].contiguous()


class FlowSolver:
    def __init__(self, estimator: EstimatorNetwork, timing: Timing, cache: FlowCache) -> None:
        self.cache = cache
        self.config = cache.config
        self.estimator = estimator
        self._device = cache.device
        times = time_steps(self.config.steps)
        self._step_sizes = times.diff().tolist()
        self._modulation = timing(times[:-1]).to(self._device)
        self._frequencies = timing.frequencies.to(self._device, copy=True)
        self._noise = fixed_noise(self.config.mel_bins).to(self._device)
        tails = (self.config.steps, GUIDANCE_ROWS, self.config.position_kernel - 1, 2 * self.config.dim)
        self._no_tails = torch.zeros(tails, device=self._device)

    @torch.inference_mode()
    def solve(self, spans: Sequence[Span]) -> list[Tensor]:
        """The mel [frames, mel_bins] of each span."""
        size = self.config.block_frames
        fresh = [self.cache.allocate(len(span.context) // size if span.keep else 0) for span in spans]
        try:
            mel, tails = self._integrate(spans, fresh)
        except BaseException:
            self.cache.pool.release(block for blocks in fresh for block in blocks)
            raise
        for span, blocks, span_tails in zip(spans, fresh, tails.split(GUIDANCE_ROWS, 1), strict=True):
            span.table.blocks += blocks
            span.table.tails = span_tails.clone()
        return [row[: len(span.context)] for row, span in zip(mel, spans, strict=True)]

    def change(self, step: int, velocity: Tensor) -> Tensor:
        """What one Euler step adds to each span's mel, from the velocities of its two rows."""
        guidance = self.config.guidance
        return self._step_sizes[step] * ((1 + guidance) * velocity[0::2] - guidance * velocity[1::2])

    def _integrate(self, spans: Sequence[Span], fresh: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Rows come in pairs: each span's conditional row, then its unconditional one."""
        size = self.config.block_frames
        context = pad_sequence([span.context for span in spans], batch_first=True)
        context = torch.stack([context, torch.zeros_like(context)], 1).flatten(0, 1)
        history = PagedHistory(self.cache, [span.table.blocks for span in spans], fresh, context.shape[1])

        starts = self._per_row([len(span.table.blocks) * size for span in spans])
        frames = torch.arange(context.shape[1], device=self._device)
        angles = (starts + frames)[:, :, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        mask = self._mask(spans, starts, frames, history.past_frames)

        tails = torch.cat([self._no_tails if s.table.tails is None else s.table.tails for s in spans], 1)
        kept = self._per_row([len(blocks) * size for blocks in fresh])
        tail_frames = (kept + torch.arange(tails.shape[2], device=self._device))[:, :, None].expand_as(tails[0])

        x = self._noise[(starts[::GUIDANCE_ROWS] + frames).clamp(max=len(self._noise) - 1)]
        for step in range(self.config.steps):
            history.step = step
            both = x.repeat_interleave(GUIDANCE_ROWS, 0)
            inputs = EstimatorInputs(both, context, self._modulation[step], cos, sin, mask, tails[step])
            velocity, signals = self.estimator(inputs, history)
            tails[step] = torch.cat([tails[step], signals], 1).gather(1, tail_frames)
            x = x + self.change(step, velocity)
        return x, tails

    def _mask(self, spans: Sequence[Span], starts: Tensor, frames: Tensor, past_frames: int) -> Tensor:
        lengths = self._per_row([len(span.context) for span in spans])
        reach = self._per_row([self.config.block_frames if span.chunked else len(span.context) for span in spans])
        visible = torch.minimum((frames // reach + 1) * reach, lengths)
        sees_past = torch.arange(past_frames, device=self._device) < starts
        return torch.cat([sees_past[:, None].expand(-1, len(frames), -1), frames < visible[:, :, None]], 2)

    def _per_row(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._device).repeat_interleave(GUIDANCE_ROWS)[:, None]
