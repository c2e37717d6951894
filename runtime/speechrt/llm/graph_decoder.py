"""Decoding from CUDA graphs. A graph holds the network and the sampler, so a step's token stays on the device."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from speechrt.backends.cuda_graph import CudaGraphRunner, Outputs, bucket
from speechrt.kv_cache.slot_graphs import SlotBatch, SlotGraphs
from speechrt.llm.model_runner import SlotModelRunner
from speechrt.llm.sampler import RasSampler, noise_size
from speechrt.llm.sequence import TokenSequence
from speechrt.pipeline.batching import similar_lengths

#: The number of decode steps between two waits for the device. Steps past a sequence's end are wasted, and a new
#: request has to wait for the burst to finish.
BURST = 4
#: The batch sizes and prompt lengths that have prefill graphs. A longer prompt is prefilled in chunks.
PREFILL_ROWS, PREFILL_TOKENS = (1, 2, 4, 8), (32, 64, 128, 192, 256, 384, 512)
_MAX_PREFILL_TOKENS = 2048


@dataclass
class _SequenceState:
    """The tokens that a sequence has generated, and those of them that `next_tokens` has yet to return."""

    generated: list[int] = field(default_factory=list)
    unread: deque[int] = field(default_factory=deque)


class GraphDecoder:
    """A `TokenDecoder` that replays prefill and decode graphs, `BURST` decode steps at a time.

    Its eager twin is `EagerDecoder`. A sequence's bursts count from its first token, so the randomness that it uses up
    never depends on the batch.
    """

    def __init__(
        self, model_runner: SlotModelRunner, sampler: RasSampler, table: Tensor, graphs: CudaGraphRunner
    ) -> None:
        """`table` has the embedding of every id that can be sampled."""
        self.device, self.graphs = model_runner.device, graphs
        self._slot_graphs = SlotGraphs(model_runner.slots, graphs, model_runner.has_free_length)
        self.max_batch = self._slot_graphs.max_batch
        #: Verification sets this, to see the logits from which each token was drawn.
        self.on_logits: Callable[[Sequence[TokenSequence], Tensor], None] | None = None
        self._model_runner, self._slots, self._sampler = model_runner, model_runner.slots, sampler
        self._table = table.to(self.device)
        self._prefill_lengths = self._slot_graphs.lengths
        #: A decode step adds this to a row's counters.
        self._one_step = torch.tensor([1, -1], device=self.device)
        self._sequences: dict[str, _SequenceState] = {}

    @torch.inference_mode()
    def next_tokens(self, batch: Sequence[TokenSequence]) -> dict[str, int]:
        if new := [row for row in batch if row.name not in self._sequences]:
            self._sequences |= {row.name: _SequenceState() for row in new}
            self._prefill(new)
        elif not any(self._sequences[row.name].unread for row in batch):
            self._burst(batch)
        unread = {row.name: self._sequences[row.name].unread for row in batch}
        return {name: tokens.popleft() for name, tokens in unread.items() if tokens}

    def drop(self, name: str, keep: int = 0) -> None:
        self._sequences.pop(name, None)
        self._model_runner.truncate(name, keep)

    @torch.inference_mode()
    def warm_up(self, max_batch: int) -> None:
        """Captures every graph on dummy sequences, the largest first, so that the others fit into its memory."""
        if not self.graphs.is_on:
            return
        for count, tokens in reversed(self.prefill_shapes(max_batch)):
            self.next_tokens(self._dummy_sequences(count, tokens))
            self._drop_all()
        rows = self._dummy_sequences(self.graphs.padded_size(max_batch), PREFILL_TOKENS[0])
        self.next_tokens(rows)
        for size in self.graphs.batch_sizes(max_batch):
            placed, _ = self._place(rows[:size], 0)
            for length in reversed(self._slot_graphs.lengths):
                self._capture_decode(placed, length)
        self._drop_all()

    def close(self) -> None:
        self.graphs.close()

    def prefill_shapes(self, max_batch: int) -> list[tuple[int, int]]:
        """Returns the batch size and prompt length of each prefill graph, the smallest first."""
        most_rows = min(self.max_batch, bucket(min(max_batch, PREFILL_ROWS[-1]), PREFILL_ROWS))
        shapes = [(rows, tokens) for rows in PREFILL_ROWS if rows <= most_rows for tokens in PREFILL_TOKENS]
        return sorted((shape for shape in shapes if shape[0] * shape[1] <= _MAX_PREFILL_TOKENS), key=math.prod)

    def _dummy_sequences(self, count: int, tokens: int) -> list[TokenSequence]:
        prompts = torch.randint(self._sampler.first_stop, (count, tokens), generator=torch.Generator().manual_seed(0))
        generator = torch.Generator(self.device)
        return [
            TokenSequence(f"warm-up {row}", ids, min_tokens=8, max_tokens=8, temperature=1.0, generator=generator)
            for row, ids in enumerate(prompts.tolist())
        ]

    def _drop_all(self) -> None:
        for name in list(self._sequences):
            self.drop(name)

    def _capture_decode(self, rows: Sequence[TokenSequence], length: int) -> None:
        self._decode(rows, len(rows), length, steps=1)

    def _prefill(self, batch: Sequence[TokenSequence]) -> None:
        """Prefills the prompts, and samples each sequence's first token."""
        if not self.graphs.is_on:
            first_slot = len(self._sequences) - len(batch) if self._slots.count is None else 0
            logits = self._model_runner.extend({row.name: self._uncached_prompt(row) for row in batch}, first_slot)
            for row, token in zip(batch, self._sampler(batch, [[]] * len(batch), logits).tolist(), strict=True):
                self._append(row, [token])
            return
        for row in batch:
            while len(self._uncached_prompt(row)) > PREFILL_TOKENS[-1]:
                self._prefill_chunk([row], is_last_chunk=False)

        def padded_tokens(row: TokenSequence) -> int:
            return bucket(len(self._uncached_prompt(row)), PREFILL_TOKENS)

        for group in similar_lengths(batch, padded_tokens, sys.maxsize):
            tokens = padded_tokens(group[-1])
            most_rows = max(rows for rows, width in self.prefill_shapes(self.max_batch) if width == tokens)
            for first in range(0, len(group), most_rows):
                self._prefill_chunk(group[first : first + most_rows], is_last_chunk=True)

    def _uncached_prompt(self, row: TokenSequence) -> list[int]:
        return row.prompt_ids[self._slots.lengths.get(row.name, 0) :]

    def _prefill_chunk(self, batch: Sequence[TokenSequence], is_last_chunk: bool) -> None:
        """Replays one prefill graph. Only a prompt's last chunk uses up any of its sequence's randomness."""
        size = bucket(len(batch), PREFILL_ROWS)
        rows, _ = self._place(batch, 0, size)
        chunks = [self._uncached_prompt(row)[: PREFILL_TOKENS[-1]] for row in rows]
        width = bucket(max(map(len, chunks)), PREFILL_TOKENS)
        self._slots.reserve(0, max(self._slots.length_in(slot) + len(chunk) for slot, chunk in enumerate(chunks)))
        padded_length = max(map(self._slots.length_in, range(size))) + width
        length = bucket(min(padded_length, self._prefill_lengths[-1]), self._prefill_lengths)

        padded = chunks + [[0]] * (size - len(rows))
        embeds = self._model_runner.embed(torch.tensor([chunk + [0] * (width - len(chunk)) for chunk in padded]))
        last = torch.tensor([len(chunk) - 1 for chunk in padded])
        noise = self._new_noise(size)
        self._fill_noise(rows if is_last_chunk else [], noise)
        logits, tokens = self.graphs.run(self._prefill_step, length, embeds, last, noise, *self._state(rows, size))
        for row, chunk in zip(rows, chunks, strict=True):
            self._slots.lengths[row.name] += len(chunk)
        if is_last_chunk:
            if self.on_logits:
                self.on_logits(rows, logits)
            for row, token in zip(rows, tokens.tolist(), strict=False):
                self._append(row, [token])

    def _burst(self, batch: Sequence[TokenSequence]) -> None:
        rows, placed = self._place(batch, BURST)
        sampled = self._decode(rows, placed.size, placed.length, steps=BURST).tolist()
        for row, tokens in zip(rows, sampled, strict=False):
            self._advance(row, tokens)

    def _place(
        self, batch: Sequence[TokenSequence], new_tokens: int, size: int | None = None
    ) -> tuple[list[TokenSequence], SlotBatch]:
        """Returns the batch in the order of its slots, and the shape of its graph."""
        by_name = {row.name: row for row in batch}
        placed = self._slot_graphs.place(list(by_name), new_tokens, size)
        return [by_name[name] for name in placed.names], placed

    def _advance(self, row: TokenSequence, tokens: list[int]) -> None:
        """Records the tokens of decode steps. Each step has put one token into the cache and sampled the next."""
        self._slots.lengths[row.name] += len(tokens)
        self._append(row, tokens)

    def _append(self, row: TokenSequence, tokens: list[int]) -> None:
        self._sequences[row.name].generated += tokens
        self._sequences[row.name].unread += tokens

    def _state(self, rows: Sequence[TokenSequence], size: int, with_seen: bool = False) -> Outputs:
        """Returns a step's inputs on the host: the temperatures, the recent tokens, the counters and the ids seen.

        A row's counters are its position, and how many tokens it must still generate before a stop id. The ids seen are
        included only under a penalty or `with_seen`. A padding row writes past the length of whichever idle sequence
        has its slot.
        """
        padding = size - len(rows)
        generated = [self._sequences[row.name].generated for row in rows]
        remaining = [row.min_tokens - len(tokens) for row, tokens in zip(rows, generated, strict=True)] + [0] * padding
        recent = [[*row.earlier, *tokens] for row, tokens in zip(rows, generated, strict=True)] + [[]] * padding
        state = (
            torch.tensor([float(row.temperature) for row in rows] + [0.0] * padding),
            torch.tensor([self._sampler.window(tokens) for tokens in recent]),
            torch.tensor([[self._slots.length_in(slot), count] for slot, count in enumerate(remaining)]),
        )
        if self._sampler.config.penalty is None and not with_seen:
            return state
        return *state, pad(self._sampler.seen(rows, generated, len(self._table)), (0, 0, 0, padding))

    def _new_noise(self, size: int) -> Tensor:
        return self._table.new_ones(size, noise_size(len(self._table), self._sampler.config))

    @staticmethod
    def _fill_noise(rows: Sequence[TokenSequence], noise: Tensor) -> None:
        """Fills each row of `noise` from its sequence's generator, outside the graph, which cannot hold one."""
        for row, row_noise in zip(rows, noise, strict=False):
            row_noise.exponential_(generator=row.generator)

    def _decode(self, rows: Sequence[TokenSequence], size: int, length: int, steps: int) -> Tensor:
        """Returns the tokens [size, steps] of that many decode steps."""
        temperature, *state = self._state(rows, size)
        noise = self._new_noise(size)
        sampled = []
        for _ in range(steps):
            self._fill_noise(rows, noise)
            logits, *state = self.graphs.run(self._decode_step, length, noise, temperature, *state)
            sampled.append(state[0][:, -1].clone())
            if self.on_logits:
                self.on_logits(rows, logits)
        return torch.stack(sampled, 1)

    def _prefill_step(self, length: int, embeds: Tensor, last: Tensor, noise: Tensor, *state: Tensor) -> Outputs:
        temperature, recent, counters, *seen = state
        positions = counters[:, :1] + torch.arange(embeds.shape[1], device=self.device)
        logits = self._model_runner.network(embeds, positions, last, self._slots.view(len(embeds), length))
        return logits, self._sampler.on_device(logits, counters[:, 1] > 0, temperature, recent, noise, *seen)

    def _decode_step(self, length: int, noise: Tensor, *state: Tensor) -> Outputs:
        """Decodes the last recent token. Returns the logits, and the next step's state without the temperatures."""
        temperature, recent, counters, *seen = state
        embeds = embedding(recent[:, -1:].clamp(min=0), self._table)
        logits = self._model_runner.network(embeds, counters[:, :1], None, self._slots.view(len(recent), length))
        tokens = self._sampler.on_device(logits, counters[:, 1] > 0, temperature, recent, noise, *seen)[:, None]
        seen = [marks.scatter(1, tokens.clamp(min=0), True) for marks in seen]
        return logits, torch.cat([recent[:, 1:], tokens], 1), counters + self._one_step, *seen
