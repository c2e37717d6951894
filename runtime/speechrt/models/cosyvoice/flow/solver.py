"""The guided Euler solve of new frames on top of cached ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import ROW_BUCKETS, Concatenated, CudaGraphRunner, Outputs, bucket, buckets_down_from
from speechrt.models.cosyvoice.config import MAX_SEGMENT_FRAMES
from speechrt.models.cosyvoice.flow.cache import BlockTable, FlowCache
from speechrt.models.cosyvoice.flow.estimator import EstimatorInputs, EstimatorNetwork, TimeEmbedding
from speechrt.models.cosyvoice.flow.paged_attention import PagedAttention, block_table, per_row

# The length is part of the model's definition: a shorter draw gives other values.
_NOISE_FRAMES = 15_000
#: Spans of up to this many blocks share a graph. That covers every chunk of a stream, its first included.
BATCHED_BLOCKS = 2
#: A longer span, such as a new voice's prompt, has a graph to itself, of one of these lengths in blocks.
_LONG_SPAN_BLOCKS = (3, 4, 6, 8, 12, 16, 24, 32)
#: The blocks of history that a graph gathers when the attention kernel is not in use. Warm-up captures the first three.
_GATHERED_WIDTHS = (4, 8, 16, 32, 64)
#: The most blocks of history that one call copies, over all its spans.
MAX_GATHERED_BLOCKS = 256


@dataclass(frozen=True)
class Span:
    """Frames that directly follow those in `table`."""

    table: BlockTable
    context: Tensor  # [frames, 3 * mel_bins]
    #: A frame sees its own block and earlier ones; otherwise it sees every frame.
    chunked: bool
    #: Add the whole blocks to `table`, as far as the pool has room, and up to `most_kept`.
    keep: bool
    most_kept: int = MAX_SEGMENT_FRAMES


def time_steps(steps: int) -> Tensor:
    """[steps + 1] times from 0 to 1."""
    return 1 - torch.cos(torch.linspace(0, 1, steps + 1) * 0.5 * torch.pi)


def fixed_noise(mel_bins: int) -> Tensor:
    """[frames, mel_bins]. Every segment starts from the same noise, which is what makes frames cacheable."""
    noise = torch.randn(mel_bins, _NOISE_FRAMES, generator=torch.Generator().manual_seed(0))
    return noise.T[:MAX_SEGMENT_FRAMES].contiguous()


class FlowSolver:
    """Solves a batch of spans. With graphs, all Euler steps of a batch are one replay."""

    def __init__(
        self,
        estimator: EstimatorNetwork,
        time_embedding: TimeEmbedding,
        cache: FlowCache,
        uses_graphs: bool = False,
        history: type[PagedAttention] = PagedAttention,
        tails_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.cache, self.estimator = cache, estimator
        self.config = config = cache.config
        self.graphs = CudaGraphRunner("flow", cache.device, uses_graphs)
        self._device, self._history, self._recordable = cache.device, history, estimator
        times = time_steps(config.steps)
        self._step_sizes = times.diff().tolist()
        self._modulation = time_embedding(times[:-1]).to(self._device)
        self._frequencies = time_embedding.frequencies.to(self._device, copy=True)
        self._noise = fixed_noise(config.mel_bins).to(self._device)
        tails = (config.steps, config.guidance_rows, config.position_kernel - 1, config.signal_width)
        self._no_tails = torch.zeros(tails, dtype=tails_dtype, device=self._device)
        self._no_context = torch.zeros(MAX_SEGMENT_FRAMES, 3 * config.mel_bins, device=self._device)
        widest = -(-MAX_SEGMENT_FRAMES // config.block_frames)
        self._widths = [*(() if history.has_free_width else _GATHERED_WIDTHS), widest]
        self._span_blocks = (*range(1, BATCHED_BLOCKS + 1), *(_LONG_SPAN_BLOCKS if history.has_free_width else ()))
        #: Solves that did not come from a graph.
        self.eager_solves = 0

    @property
    def is_graphed(self) -> bool:
        """False while a build has put another estimator in place, since a replay would skip that one's Python."""
        return self.graphs.is_on and self.estimator is self._recordable

    def most_spans(self, past_blocks: int) -> int:
        """Gives the spans that one call may take, if the longest history has that many blocks."""
        gathers_all = self._history is PagedAttention
        return max(1, MAX_GATHERED_BLOCKS // max(1, past_blocks)) if gathers_all else ROW_BUCKETS[-1]

    def graph_shapes(self, max_batch: int) -> list[tuple[int, int]]:
        """Gives the spans and the blocks of each graph, the largest first."""
        batches = buckets_down_from(max_batch, ROW_BUCKETS)
        shapes = [(n, blocks) for blocks in self._span_blocks for n in (batches if blocks <= BATCHED_BLOCKS else [1])]
        return sorted(shapes, key=math.prod, reverse=True)

    @torch.inference_mode()
    def solve(self, spans: Sequence[Span]) -> list[Tensor]:
        """Gives the mel [frames, mel_bins] of each span, on the host. If it raises, the spans are as they were."""
        size = self.config.block_frames
        fresh = [self.cache.allocate(min(len(s.context) // size, s.most_kept) if s.keep else 0) for s in spans]
        try:
            mel, all_tails = self._run(spans, fresh)
            tails = [span_tails.clone() for span_tails in all_tails.split(self.config.guidance_rows, 1)[: len(spans)]]
            mel = mel.cpu()
        except BaseException:
            self.cache.pool.release(block for blocks in fresh for block in blocks)
            raise
        for span, blocks, span_tails in zip(spans, fresh, tails, strict=True):
            span.table.blocks += blocks
            span.table.tails = span_tails
        return [row[: len(span.context)] for row, span in zip(mel, spans, strict=False)]

    @torch.inference_mode()
    def warm_up(self, max_batch: int) -> None:
        """Captures the graphs on made-up spans, which follow a block that is really cached."""
        if self._device.type != "cuda":
            return
        size, generator, seed = self.config.block_frames, torch.Generator(self._device), BlockTable()

        def made_up(table: BlockTable, blocks: int, keep: bool = False) -> Span:
            context = self._no_context.new_empty(blocks * size, self._no_context.shape[1])
            return Span(table, context.normal_(generator=generator), chunked=True, keep=keep)

        self.solve([made_up(seed, 1, keep=True)])
        for count, blocks in self.graph_shapes(max_batch) if self.graphs.is_on else ():
            for width in reversed(self._widths[:3]):
                past = seed.blocks * (1 if self._history.has_free_width else width)
                self.solve([made_up(replace(seed, blocks=list(past)), blocks) for _ in range(count)])
        self.cache.pool.release(seed.blocks)

    def change(self, step: int, velocity: Tensor) -> Tensor:
        """Gives what one Euler step adds to each span's mel, from the velocities of its rows."""
        if guidance := self.config.guidance:
            velocity = (1 + guidance) * velocity[0::2] - guidance * velocity[1::2]
        return self._step_sizes[step] * velocity

    def _run(self, spans: Sequence[Span], fresh: list[list[int]]) -> Outputs:
        """Pads the batch to the shape of a graph, if there is one for it."""
        size, count = self.config.block_frames, len(spans)
        frames, width = max(len(span.context) for span in spans), max(1, *(len(span.table.blocks) for span in spans))
        blocks = -(-frames // size)
        most_blocks = self._span_blocks[-1] if count == 1 else BATCHED_BLOCKS
        if self.is_graphed and blocks <= most_blocks and width <= self._widths[-1]:
            run, writes = self.graphs.run, True
            spans = self.graphs.pad(spans, Span(BlockTable(), self._no_context[:1], chunked=True, keep=False))
            fresh = self.graphs.pad(fresh, [])
            width = bucket(width, self._widths)
            blocks = bucket(blocks, self._span_blocks)
            frames = blocks * size
        else:
            run, writes = self.graphs.run_eagerly, any(fresh)
            self.eager_solves += 1
        counts = [
            (len(s.table.blocks) * size, len(s.context), size if s.chunked else len(s.context), len(new) * size)
            for s, new in zip(spans, fresh, strict=True)
        ]
        return run(
            self._integrate,
            Concatenated(
                [part for span in spans for part in (span.context, self._no_context[: frames - len(span.context)])]
            ),
            Concatenated([self._no_tails if span.table.tails is None else span.table.tails for span in spans], axis=1),
            block_table([span.table.blocks + new for span, new in zip(spans, fresh, strict=True)], width + blocks),
            torch.tensor(counts),
            writes,
        )

    def _integrate(self, context: Tensor, tails: Tensor, table: Tensor, counts: Tensor, writes: bool) -> Outputs:
        rows, context = self.config.guidance_rows, context.unflatten(0, (len(counts), -1))
        history = self._history(self.cache, table, counts, context.shape[1], tails, writes)
        if rows > 1:
            context = torch.stack([context, torch.zeros_like(context)], 1).flatten(0, 1)
        positions = history.row_counts[:, :1] + torch.arange(context.shape[1], device=self._device)
        angles = positions[:, :, None] * self._frequencies
        cos, sin, mask = angles.cos(), angles.sin(), history.mask()

        x = self._noise[positions[::rows].clamp(max=len(self._noise) - 1)]
        for step in range(self.config.steps):
            history.step = step
            inputs = EstimatorInputs(per_row(x, rows), context, self._modulation[step], cos, sin, mask, tails[step])
            velocity, signals = self.estimator(inputs, history)
            if signals is not None:
                history.carry_all(signals)
            x = x + self.change(step, velocity)
        return x, history.next_tails
