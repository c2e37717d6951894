"""Decoding that stays on the device: a graph holds the network and the sampler, and feeds its own next step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from speechrt.backends.graphs import ROW_BUCKETS, Graphed, Outputs, Recorder, bucket, buckets_down_from
from speechrt.decoding import Decoding, RasPick
from speechrt.kv_slots import LENGTH_STEP
from speechrt.sampling import draw_noise
from speechrt.slotted_llm import SlottedLlm

#: Steps between two waits for the device. Those past a sequence's end are wasted, and a new request waits them out.
BURST = 4
_WARM_LENGTH = 1024


@dataclass
class _Sequence:
    generated: list[int]
    unread: deque[int] = field(default_factory=deque)


class GraphedDecoder:
    """A `Decoder`, whose twin is `SteppedDecoder`.

    A sequence's bursts count from its own first token, so the randomness that it uses up never depends on the batch.
    """

    def __init__(
        self, backend: SlottedLlm, pick: RasPick, table: Tensor, recorder: Callable[[], Recorder | None]
    ) -> None:
        """`table` has the embedding of every id that can be picked."""
        self.capabilities, self.device = backend.capabilities, backend.device
        self._backend, self._slots, self._pick = backend, backend.slots, pick
        self._table = table.to(self.device)
        self._graphs = Graphed("LLM", recorder)
        self._recorded_storage = self._slots.storage
        self._sequences: dict[str, _Sequence] = {}

    @torch.inference_mode()
    def next_tokens(self, batch: Sequence[Decoding]) -> dict[str, int]:
        running = [row for row in batch if row.name in self._sequences]
        if new := [row for row in batch if row.name not in self._sequences]:
            logits = self._backend.extend(
                {row.name: row.prompt_ids[self._slots.lengths.get(row.name, 0) :] for row in new}, len(running)
            )
            for row, token in zip(new, self._pick(new, [[]] * len(new), logits).tolist(), strict=True):
                self._sequences[row.name] = _Sequence([token], deque([token]))
        elif not any(self._sequences[row.name].unread for row in batch):
            self._burst(batch)
        return {row.name: unread.popleft() for row in batch if (unread := self._sequences[row.name].unread)}

    def drop(self, name: str, keep: int = 0) -> None:
        self._sequences.pop(name, None)
        self._backend.truncate(name, keep)

    @torch.inference_mode()
    def warm_up(self, max_batch: int) -> None:
        """The largest first, so that the others fit into its memory."""
        if not self._graphs.is_on:
            return
        self._slots.reserve(bucket(max_batch, ROW_BUCKETS), _WARM_LENGTH)
        for rows in buckets_down_from(max_batch, ROW_BUCKETS):
            for length in range(_WARM_LENGTH, 0, -LENGTH_STEP):
                self._warm(rows, length)

    def close(self) -> None:
        self._graphs.forget()

    def _warm(self, size: int, length: int) -> None:
        self._run([], size, length, 1)

    def _burst(self, batch: Sequence[Decoding]) -> None:
        rows, length = self._place(batch, size := self._bucket(len(batch)), BURST)
        for row, tokens in zip(rows, self._run(rows, size, length, BURST).tolist(), strict=False):
            self._take(row, tokens)

    def _bucket(self, rows: int) -> int:
        return bucket(rows, ROW_BUCKETS) if self._graphs.is_on else rows

    def _place(self, batch: Sequence[Decoding], size: int, tokens: int) -> tuple[list[Decoding], int]:
        """The batch in the order of the first `size` slots, and a length that has room for more tokens in each."""
        by_name = {row.name: row for row in batch}
        rows = [by_name[name] for name in self._slots.place(list(by_name), 0)]
        self._slots.reserve(size, 0)
        step = LENGTH_STEP if self._graphs.is_on else 1
        length = -(-(max(map(self._slots.length_in, range(size))) + tokens) // step) * step
        self._slots.reserve(size, length)
        return rows, length

    def _take(self, row: Decoding, tokens: list[int]) -> None:
        self._slots.lengths[row.name] += len(tokens)
        self._sequences[row.name].generated += tokens
        self._sequences[row.name].unread += tokens

    def _state(self, rows: Sequence[Decoding], size: int) -> Outputs:
        """What `_step` takes first. A padding row writes past the length of whichever idle sequence has its slot."""
        if self._recorded_storage is not self._slots.storage:
            self._recorded_storage = self._slots.storage
            self._graphs.forget()
        spare, generated = size - len(rows), [self._sequences[row.name].generated for row in rows]
        owed = [row.min_tokens - len(tokens) for row, tokens in zip(rows, generated, strict=True)] + [0] * spare
        recent = [[*row.earlier, *tokens] for row, tokens in zip(rows, generated, strict=True)] + [[]] * spare
        return (
            torch.tensor([self._pick.window(tokens) for tokens in recent], device=self.device),
            *torch.tensor([list(map(self._slots.length_in, range(size))), owed], device=self.device),
            torch.tensor([float(row.temperature) for row in rows] + [0.0] * spare, device=self.device),
        )

    def _run(self, rows: Sequence[Decoding], size: int, length: int, steps: int) -> Tensor:
        """Tokens [size, steps]."""
        spare, ras, vocab = size - len(rows), self._pick.config, len(self._table)
        state = self._state(rows, size)
        state, temperature = state[:-1], state[-1]
        picked = []
        for _ in range(steps):
            draws = [draw_noise(row.generator, vocab, ras)[None] for row in rows]
            noise = torch.cat([self._table.new_empty(0, ras.top_k + vocab), *draws])
            state = self._graphs.run(self._step, *state, temperature, pad(noise, (0, 0, 0, spare), value=1), length)
            picked.append(state[0][:, -1])
        return torch.stack(picked, 1)

    def _step(
        self, recent: Tensor, positions: Tensor, owed: Tensor, temperature: Tensor, noise: Tensor, length: int
    ) -> Outputs:
        """`recent` ends with the token to read, and `owed` counts those still due before a stop id."""
        embeds = embedding(recent[:, -1:].clamp(min=0), self._table)
        cache = self._slots.storage[:, : len(recent), :, :length]
        logits = self._backend.network(embeds, positions[:, None], torch.zeros_like(positions), cache)
        tokens = self._pick.on_device(logits, owed > 0, temperature, recent, noise)
        return torch.cat([recent[:, 1:], tokens[:, None]], 1), positions + 1, owed - 1
