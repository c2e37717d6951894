"""The guided Euler solve of new frames on top of cached ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from speechrt.backends.graphs import ROW_BUCKETS, Graphed, Outputs, Recorder, bucket, buckets_down_from
from speechrt.cosyvoice.config import MAX_SEGMENT_FRAMES
from speechrt.cosyvoice.estimator import EstimatorInputs, EstimatorNetwork, Timing
from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS, BlockTable, FlowCache
from speechrt.cosyvoice.paged_history import PagedHistory, Pages, attention_mask, per_row

# The length is part of the model's definition: a shorter draw gives other values.
_NOISE_FRAMES = 15_000
#: Blocks of history that a graph reads. A stream that needs one of the wider ones has had time to get ahead.
_WIDTH_BUCKETS, _WARM_WIDTH = (4, 6, 8, 12, 16, 24, 32), 12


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
    def __init__(
        self,
        estimator: EstimatorNetwork,
        timing: Timing,
        cache: FlowCache,
        recorder: Callable[[], Recorder | None] = lambda: None,
        history: type[PagedHistory] = PagedHistory,
    ) -> None:
        """With a `recorder`, all steps of a stream's next block are one graph."""
        self.cache = cache
        self.config = cache.config
        self.estimator = estimator
        self._device = cache.device
        times = time_steps(self.config.steps)
        self._step_sizes = times.diff().tolist()
        self._modulation = timing(times[:-1]).to(self._device)
        self._frequencies = timing.frequencies.to(self._device, copy=True)
        self._noise = fixed_noise(self.config.mel_bins).to(self._device)
        tails = (self.config.steps, GUIDANCE_ROWS, self.config.position_kernel - 1, self.config.signal_width)
        self._no_tails = torch.zeros(tails, device=self._device)
        self._idle = Span(BlockTable(), torch.zeros(1, 3 * self.config.mel_bins, device=self._device), True, False)
        self._graphs = Graphed("flow", recorder)
        self._recordable = estimator
        self._history, self._widths = history, _WIDTH_BUCKETS[-1:] if history.has_free_width else _WIDTH_BUCKETS

    @property
    def is_graphed(self) -> bool:
        """For spans of up to one block. Whoever has put another estimator in place wants its Python to run."""
        return self._graphs.is_on and self.estimator is self._recordable

    @torch.inference_mode()
    def solve(self, spans: Sequence[Span]) -> list[Tensor]:
        """The mel [frames, mel_bins] of each span. If it raises, the spans are as they were."""
        size = self.config.block_frames
        fresh = [self.cache.allocate(len(span.context) // size if span.keep else 0) for span in spans]
        frames, width = max(len(span.context) for span in spans), max(len(span.table.blocks) for span in spans)
        try:
            if self.is_graphed and frames <= size and width <= self._widths[-1]:
                mel, tails = self._replay(spans, fresh, bucket(len(spans), ROW_BUCKETS), bucket(width, self._widths))
            else:
                pages = Pages.of(self.cache, [span.table.blocks for span in spans], fresh, frames)
                mel, tails = self._integrate(*self._inputs(spans, fresh, frames), *pages)
            own_tails = [span_tails.clone() for span_tails in tails.split(GUIDANCE_ROWS, 1)[: len(spans)]]
        except BaseException:
            self.cache.pool.release(block for blocks in fresh for block in blocks)
            raise
        for span, blocks, span_tails in zip(spans, fresh, own_tails, strict=True):
            span.table.blocks += blocks
            span.table.tails = span_tails
        return [row[: len(span.context)] for row, span in zip(mel, spans, strict=False)]

    @torch.inference_mode()
    def warm_up(self, max_batch: int) -> None:
        """The largest graph first, so that the others fit into its memory."""
        if self._graphs.is_on:
            for count in buckets_down_from(max_batch, ROW_BUCKETS):
                for width in buckets_down_from(_WARM_WIDTH, self._widths):
                    self._replay([], [], count, width)
        elif self._device.type == "cuda":
            self.solve([replace(self._idle, table=BlockTable())])

    def change(self, step: int, velocity: Tensor) -> Tensor:
        """What one Euler step adds to each span's mel, from the velocities of its two rows."""
        guidance = self.config.guidance
        return self._step_sizes[step] * ((1 + guidance) * velocity[0::2] - guidance * velocity[1::2])

    def _replay(self, spans: Sequence[Span], fresh: list[list[int]], count: int, width: int) -> Outputs:
        """As `count` spans of one block, after `width` blocks."""
        size, spare = self.config.block_frames, count - len(spans)
        spans, fresh = [*spans, *[self._idle] * spare], fresh + [[]] * spare
        written = [blocks or [self.cache.scratch_block] for blocks in fresh]
        pages = Pages.of(self.cache, [span.table.blocks for span in spans], written, size, width)
        return self._graphs.run(self._integrate, *self._inputs(spans, fresh, size), *pages)

    def _inputs(self, spans: Sequence[Span], fresh: list[list[int]], frames: int) -> tuple[Tensor, Tensor, Tensor]:
        size = self.config.block_frames
        counts = [
            (len(s.table.blocks) * size, len(s.context), size if s.chunked else len(s.context), len(blocks) * size)
            for s, blocks in zip(spans, fresh, strict=True)
        ]
        return (
            torch.stack([pad(span.context, (0, 0, 0, frames - len(span.context))) for span in spans]),
            torch.tensor(counts, device=self._device),
            torch.cat([self._no_tails if s.table.tails is None else s.table.tails for s in spans], 1),
        )

    def _integrate(self, context: Tensor, counts: Tensor, tails: Tensor, *pages: Tensor) -> Outputs:
        history = self._history(self.cache, Pages(*pages), counts, context.shape[1])
        context = torch.stack([context, torch.zeros_like(context)], 1).flatten(0, 1)
        starts, _, _, kept = per_row(counts).T[:, :, None].unbind()
        frames = torch.arange(context.shape[1], device=self._device)
        angles = (starts + frames)[:, :, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        mask = attention_mask(counts, history.past_frames, len(frames))
        tail_frames = (kept + torch.arange(tails.shape[2], device=self._device))[:, :, None].expand_as(tails[0])

        x = self._noise[(starts[::GUIDANCE_ROWS] + frames).clamp(max=len(self._noise) - 1)]
        next_tails = torch.empty_like(tails)
        for step in range(self.config.steps):
            history.step = step
            inputs = EstimatorInputs(per_row(x), context, self._modulation[step], cos, sin, mask, tails[step])
            velocity, signals = self.estimator(inputs, history)
            next_tails[step] = torch.cat([tails[step], signals], 1).gather(1, tail_frames)
            x = x + self.change(step, velocity)
        return x, next_tails
