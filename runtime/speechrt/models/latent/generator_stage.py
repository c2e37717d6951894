"""Segments to latents. Requests join and leave the batch at every step."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import Concatenated, CudaGraphRunner, Outputs
from speechrt.kv_cache.memory_plan import MemoryPlan
from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.kv_cache.slot_graphs import SlotGraphs
from speechrt.llm.model_runner import MAX_BATCH_TOKENS
from speechrt.models.latent.model import DECODER, LatentModel, SequenceState
from speechrt.pipeline.batching import similar_lengths, together_or_alone
from speechrt.pipeline.messages import Begin, Credit, Latents, Message, Prefill
from speechrt.pipeline.scheduler import LEAD_SECONDS
from speechrt.pipeline.stage import Stage, non_finite
from speechrt.request import Conditioning

MAX_BATCH = 32
#: Of the cache, for a second of speech with its text and its share of the padding.
_POSITIONS_PER_SECOND = 32


@dataclass
class _Request:
    begin: Begin
    random: torch.Generator
    row: SequenceState
    segments: deque[Prefill] = field(default_factory=deque)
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

    def __init__(self, latent_model: LatentModel, memory: MemoryPlan, uses_graphs: bool = False) -> None:
        for name in set(latent_model.NETWORKS) - {DECODER}:
            latent_model.network(name)
        # A graph holds the address of the slots, so they must not grow.
        self._latent_model, self.graphs = (
            latent_model,
            CudaGraphRunner("generator", latent_model.device, uses_graphs and bool(memory.kv_slots)),
        )
        self._slots = SlotCache(shape := latent_model.slot_shape, latent_model.device, memory.kv_slots)
        self._slot_graphs = SlotGraphs(self._slots, self.graphs, latent_model.has_free_length)
        super().__init__(min(MAX_BATCH, self._slot_graphs.max_batch))
        self._cache_seconds = memory.cache_bytes / shape.nbytes * shape.positions / _POSITIONS_PER_SECOND
        self._idle = latent_model.idle()

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        # On the host, so that a seed gives the same noise on any device.
        state = _Request(message, torch.Generator().manual_seed(message.seed), SequenceState(message.voice))
        return state, [replace(message, voice=Conditioning())]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Prefill):
            state.segments.append(message)
        elif isinstance(message, Credit):
            state.played = max(state.played, message.played_tokens)

    def can_run(self, state: _Request) -> bool:
        return (
            bool(state.segments) and state.sent - state.played < LEAD_SECONDS * self._latent_model.step_shape.per_second
        )

    def is_drained(self, state: _Request) -> bool:
        return not state.segments

    @torch.inference_mode()
    def release(self, state: _Request) -> None:
        self._slots.truncate(state.id, 0)

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"cache_seconds": self._cache_seconds}

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Captures every graph on made-up states, the largest first, so that the others fit into its memory."""
        assert self._idle.state is not None
        generator, lengths = torch.Generator().manual_seed(0), [1] * len(self._idle.lengths)
        for size in self.graphs.batch_sizes(self.max_batch):
            states = torch.randn(size, *self._idle.state.shape, generator=generator).to(self._latent_model.device)
            rows = [replace(self._idle, state=state, lengths=lengths) for state in states]
            noises = torch.randn(size, self._latent_model.step_shape.width, generator=generator)
            for length in reversed(self._slot_graphs.lengths):
                self._replay(rows, list(noises), size, length)

    def close(self) -> None:
        self.graphs.close()

    @torch.inference_mode()
    def run(self, batch: list[_Request]) -> list[Message]:
        failures: dict[str, Exception] = {}
        starting = [request for request in batch if not request.steps]
        for group in similar_lengths(starting, lambda own: len(own.segments[0].prompt_ids), MAX_BATCH_TOKENS):
            results = zip(group, together_or_alone(self._read, group), strict=True)
            failures |= {request.id: error for request, error in results if error}
        width, ready = self._latent_model.step_shape.width, [request for request in batch if request.id not in failures]
        rows = [(own, torch.randn(width, generator=own.random) * own.begin.temperature) for own in ready]
        out: list[Message] = [self.failure(*failure) for failure in failures.items()]
        return out + list(map(self._advance, ready, together_or_alone(self._step, rows) if rows else []))

    def _read(self, requests: list[_Request]) -> list[None]:
        """On copies of the rows, so that a failure leaves them as they were."""
        rows = {own.id: replace(own.row, ids=own.segments[0].prompt_ids.tolist()) for own in requests}
        self._latent_model.prefill([rows[name] for name in self._slots.place(list(rows), 0)], self._slots)
        for request in requests:
            request.row = rows[request.id]
            self._slots.lengths[request.id] = request.row.lengths[0]
        return [None] * len(requests)

    def _step(self, rows: list[tuple[_Request, Tensor]]) -> list[tuple[Tensor, bool]]:
        by_name = {request.id: (request.row, noise) for request, noise in rows}
        names, size, length = self._slot_graphs.place(list(by_name), new_tokens=1)
        placed, noises = zip(*map(by_name.__getitem__, names), strict=True)
        latents, states, stops = self._replay(list(placed), list(noises), size, length)
        results = dict(zip(names, zip(latents.cpu(), stops.tolist(), strict=True), strict=False))
        for name, row, state in zip(names, placed, states.clone(), strict=False):
            row.state, row.lengths = state, [own + 1 for own in row.lengths]
            self._slots.lengths[name] += 1
        self.count_batch(len(rows))
        return [results[request.id] for request, _ in rows]

    def _replay(self, rows: list[SequenceState], noises: list[Tensor], size: int, length: int) -> Outputs:
        """A padding row writes past the length of whichever idle sequence has its slot."""
        idle, padding = self._idle, range(len(rows), size)
        rows = rows + [replace(idle, lengths=[self._slots.length_in(slot)] * len(idle.lengths)) for slot in padding]
        noise = torch.stack(noises + [torch.zeros(self._latent_model.step_shape.width)] * len(padding))
        states = Concatenated([row.state[None] for row in rows if row.state is not None])
        return self.graphs.run(self._on_cache, length, states, noise, torch.tensor([row.lengths for row in rows]))

    def _on_cache(self, length: int, state: Tensor, noise: Tensor, positions: Tensor) -> Outputs:
        return self._latent_model.decode(state, noise, positions, self._slots.view(len(state), length))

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
            request.row, request.is_first_segment = SequenceState(row.voice, first_latents=row.first_latents), False
        if ends or request.begin.stream:
            request.sent, request.held = request.sent + request.held, 0
        return Latents(request.id, sent.numpy(), ends, ends and not stops)
