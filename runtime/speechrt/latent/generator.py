"""Segments to latents. Requests join and leave the batch at every step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from speechrt.backends.graphs import ROW_BUCKETS, Graphed, Outputs, Recorder, bucket, buckets_down_from
from speechrt.batching import similar_lengths, together_or_alone
from speechrt.kv_slots import LENGTH_STEP, KvSlots
from speechrt.latent.loop import DECODER, Loop, Row
from speechrt.llm_backend import MAX_BATCH_TOKENS
from speechrt.messages import Begin, Credit, Latents, Message, Segment
from speechrt.request import Conditioning
from speechrt.scheduling import LEAD_SECONDS
from speechrt.stage import Stage, non_finite

MAX_BATCH = 32
_WARM_LENGTH = 2 * LENGTH_STEP
#: Of the cache, for a second of speech with its text and its share of the padding.
_POSITIONS_PER_SECOND = 32


@dataclass
class _Request:
    begin: Begin
    random: torch.Generator
    row: Row
    segments: deque[Segment] = field(default_factory=deque)
    #: Steps of this turn, and those that the listener cannot have had yet.
    steps: int = 0
    held: int = 0
    is_first_segment: bool = True
    sent: int = 0
    played: int = 0

    @property
    def id(self) -> str:
        return self.begin.request_id


class GeneratorStage(Stage[_Request]):
    name = "generator"

    def __init__(self, loop: Loop, recorder: Callable[[], Recorder | None], cache_bytes: int) -> None:
        super().__init__(MAX_BATCH)
        self._loop, self._graphs = loop, Graphed("generator", recorder)
        self._slots = KvSlots(*loop.geometry.cache, loop.device)
        self._recorded_storage = self._slots.storage
        layers, heads, head_dim = loop.geometry.cache
        self._cache_seconds = cache_bytes / (8 * layers * heads * head_dim * _POSITIONS_PER_SECOND)
        for name in set(loop.NETWORKS) - {DECODER}:
            loop.network(name)

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        # On the host, so that a seed gives the same noise on any device.
        state = _Request(message, torch.Generator().manual_seed(message.seed), Row(message.voice))
        return state, [replace(message, voice=Conditioning.of("", {}))]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Segment):
            state.segments.append(message)
        elif isinstance(message, Credit):
            state.played = max(state.played, message.played_tokens)

    def can_run(self, state: _Request) -> bool:
        return bool(state.segments) and state.sent - state.played < LEAD_SECONDS * self._loop.geometry.per_second

    def is_drained(self, state: _Request) -> bool:
        return not state.segments

    @torch.inference_mode()
    def release(self, state: _Request) -> None:
        self._slots.truncate(state.id, 0)

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"cache_seconds": self._cache_seconds}

    @torch.inference_mode()
    def warm_up(self) -> None:
        """The largest graph first, so that the others fit into its memory."""
        if self._graphs.is_on:
            self._slots.reserve(bucket(self.max_batch, ROW_BUCKETS), _WARM_LENGTH)
            for size in buckets_down_from(self.max_batch, ROW_BUCKETS):
                for length in range(_WARM_LENGTH, 0, -LENGTH_STEP):
                    self._replay([], [], size, length)

    def close(self) -> None:
        self._graphs.forget()

    @torch.inference_mode()
    def run(self, batch: list[_Request]) -> list[Message]:
        failures: dict[str, Exception] = {}
        starting = [request for request in batch if not request.steps]
        for group in similar_lengths(starting, lambda own: len(own.segments[0].prompt_ids), MAX_BATCH_TOKENS):
            results = zip(group, together_or_alone(self._read, group), strict=True)
            failures |= {request.id: error for request, error in results if error}
        width, ready = self._loop.geometry.width, [request for request in batch if request.id not in failures]
        rows = [(own, torch.randn(width, generator=own.random) * own.begin.temperature) for own in ready]
        out: list[Message] = [self.failure(*failure) for failure in failures.items()]
        return out + list(map(self._advance, ready, together_or_alone(self._step, rows) if rows else []))

    def _read(self, requests: list[_Request]) -> list[None]:
        """On copies of the rows, so that a failure leaves them as they were."""
        rows = {own.id: replace(own.row, ids=own.segments[0].prompt_ids.tolist()) for own in requests}
        self._loop.read([rows[name] for name in self._slots.place(list(rows), 0)], self._slots)
        for request in requests:
            request.row = rows[request.id]
            self._slots.lengths[request.id] = request.row.lengths[0]
        return [None] * len(requests)

    def _step(self, rows: list[tuple[_Request, Tensor]]) -> list[tuple[Tensor, bool]]:
        by_name = {request.id: (request.row, noise) for request, noise in rows}
        names, is_graphed = self._slots.place(list(by_name), 0), self._graphs.is_on
        size, unit = (bucket(len(names), ROW_BUCKETS), LENGTH_STEP) if is_graphed else (len(names), 1)
        self._slots.reserve(size, 0)
        length = (max(map(self._slots.length_in, range(size))) // unit + 1) * unit
        self._slots.reserve(size, length)
        placed, noises = zip(*map(by_name.__getitem__, names), strict=True)
        latents, states, stops = self._replay(list(placed), list(noises), size, length)
        results = dict(zip(names, zip(latents.cpu(), stops.tolist(), strict=True), strict=False))
        for name, row, state in zip(names, placed, states, strict=False):
            row.state, row.lengths = state, [own + 1 for own in row.lengths]
            self._slots.lengths[name] += 1
        self.count_batch(len(rows))
        return [results[request.id] for request, _ in rows]

    def _replay(self, rows: list[Row], noises: list[Tensor], size: int, length: int) -> Outputs:
        """A padding row writes past the length of whichever idle sequence has its slot."""
        if self._recorded_storage is not self._slots.storage:
            self._recorded_storage = self._slots.storage
            self._graphs.forget()
        device, idle, spare = self._loop.device, self._loop.idle(), range(len(rows), size)
        rows += [replace(idle, lengths=[self._slots.length_in(slot)] * len(idle.lengths)) for slot in spare]
        noise = torch.stack(noises + [torch.zeros(self._loop.geometry.width)] * len(spare)).to(device)
        state = torch.stack([row.state for row in rows if row.state is not None])
        positions = torch.tensor([row.lengths for row in rows], device=device)
        return self._graphs.run(self._on_cache, length, state, noise, positions)

    def _on_cache(self, length: int, state: Tensor, noise: Tensor, positions: Tensor) -> Outputs:
        return self._loop.step(state, noise, positions, self._slots.storage[:, : len(state), :, :length])

    def _advance(self, request: _Request, result: tuple[Tensor, bool] | Exception) -> Message:
        if isinstance(result, Exception):
            return self.failure(request.id, result)
        (latents, would_stop), row, segment = result, request.row, request.segments[0]
        if not latents.isfinite().all():
            return non_finite(request.id, "the generator's output")
        if request.is_first_segment:
            row.first_latents.append(latents)
        sent, row.primers = latents[None] if row.primers is None else torch.cat([row.primers, latents[None]]), None
        request.steps, request.held = request.steps + 1, request.held + 1
        stops = would_stop and request.steps >= segment.min_tokens and not segment.pauses
        is_full = request.steps >= segment.max_tokens
        if stops or is_full:
            request.steps = 0
            request.segments.popleft()
        if ends := stops or (is_full and not segment.pauses):
            self.release(request)
            request.row, request.is_first_segment = Row(row.voice, first_latents=row.first_latents), False
        if ends or request.begin.stream:
            request.sent, request.held = request.sent + request.held, 0
        return Latents(request.id, sent.numpy(), ends, ends and not stops)
