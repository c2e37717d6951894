"""The stage that generates latents from prompts."""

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
from speechrt.pipeline.messages import Begin, Credit, Latents, Message, Prefill, Silence
from speechrt.pipeline.scheduler import LEAD_SECONDS
from speechrt.pipeline.stage import Stage, non_finite
from speechrt.request import Conditioning

MAX_BATCH = 32
#: A second of speech takes about this many positions of the KV cache, with its text and its share of the padding.
_POSITIONS_PER_SECOND = 32


@dataclass
class _Request:
    begin: Begin
    random: torch.Generator
    sequence: SequenceState
    segments: deque[Prefill] = field(default_factory=deque)
    is_first_segment: bool = True
    #: This many steps have run since the current `Prefill` was read.
    turn_steps: int = 0
    #: The decoder holds back these steps until their segment ends, so they are no lead over the listener.
    held_steps: int = 0
    sent_steps: int = 0
    played_steps: int = 0

    @property
    def id(self) -> str:
        return self.begin.request_id

    def noise(self, width: int) -> Tensor:
        return torch.randn(width, generator=self.random) * self.begin.temperature


class GeneratorStage(Stage[_Request]):
    """Runs the LLM and its diffusion head with continuous batching: requests join and leave at every step."""

    name = "generator"

    def __init__(self, latent_model: LatentModel, memory: MemoryPlan, uses_graphs: bool = False) -> None:
        for name in set(latent_model.NETWORKS) - {DECODER}:
            latent_model.network(name)
        self._latent_model = latent_model
        self._step_shape = latent_model.step_shape
        # A graph holds the address of the slots, so graphs need a fixed number of them.
        self.graphs = CudaGraphRunner("generator", latent_model.device, uses_graphs and bool(memory.kv_slots))
        shape = latent_model.slot_shape
        self._slots = SlotCache(shape, latent_model.device, memory.kv_slots)
        self._slot_graphs = SlotGraphs(self._slots, self.graphs, latent_model.has_free_length)
        super().__init__(min(MAX_BATCH, self._slot_graphs.max_batch))
        self._cache_seconds = memory.cache_bytes / shape.nbytes * shape.positions / _POSITIONS_PER_SECOND
        self._idle = latent_model.idle()

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        # Noise is drawn on the host, so that a seed gives the same noise on any device.
        state = _Request(message, torch.Generator().manual_seed(message.seed), SequenceState(message.voice))
        return state, [replace(message, voice=Conditioning())]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Prefill):
            state.segments.append(message)
        elif isinstance(message, Credit):
            state.played_steps = max(state.played_steps, message.played_tokens)

    def can_run(self, state: _Request) -> bool:
        return bool(state.segments) and not self._is_far_ahead(state)

    def is_drained(self, state: _Request) -> bool:
        return not state.segments

    def pass_silence(self, state: _Request, silence: Silence) -> Silence | None:
        if self._is_far_ahead(state):
            return None
        state.sent_steps += silence.num_tokens
        return silence

    @torch.inference_mode()
    def release(self, state: _Request) -> None:
        self._slots.truncate(state.id, 0)

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"cache_seconds": self._cache_seconds}

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Captures every graph on made-up states, the largest first, so that the others fit into its memory."""
        assert self._idle.state is not None
        generator = torch.Generator().manual_seed(0)
        for size in self.graphs.batch_sizes(self.max_batch):
            states = torch.randn(size, *self._idle.state.shape, generator=generator).to(self._latent_model.device)
            rows = [replace(self._idle, state=state, lengths=[1] * len(self._idle.lengths)) for state in states]
            noises = torch.randn(size, self._step_shape.width, generator=generator)
            for length in reversed(self._slot_graphs.lengths):
                self._replay(rows, list(noises), size, length)

    def close(self) -> None:
        self.graphs.close()

    @torch.inference_mode()
    def run(self, batch: list[_Request]) -> list[Message]:
        failures: dict[str, Exception] = {}
        starting = [request for request in batch if not request.turn_steps]
        for group in similar_lengths(starting, lambda request: len(request.segments[0].prompt_ids), MAX_BATCH_TOKENS):
            results = zip(group, together_or_alone(self._prefill, group), strict=True)
            failures |= {request.id: error for request, error in results if error}
        ready = [request for request in batch if request.id not in failures]
        # The noise is drawn outside the call, so that a retry uses the same.
        rows = [(request, request.noise(self._step_shape.width)) for request in ready]
        out: list[Message] = [self.failure(*failure) for failure in failures.items()]
        return out + list(map(self._advance, ready, together_or_alone(self._decode, rows) if rows else []))

    def _is_far_ahead(self, request: _Request) -> bool:
        return request.sent_steps - request.played_steps >= LEAD_SECONDS * self._step_shape.per_second

    def _prefill(self, requests: list[_Request]) -> list[None]:
        """Reads each request's next prompt. It works on copies of the sequences, so a failure leaves them unchanged."""
        sequences = {
            request.id: replace(request.sequence, ids=request.segments[0].prompt_ids.tolist()) for request in requests
        }
        self._latent_model.prefill([sequences[name] for name in self._slots.place(list(sequences), 0)], self._slots)
        for request in requests:
            request.sequence = sequences[request.id]
            self._slots.lengths[request.id] = request.sequence.lengths[0]
        return [None] * len(requests)

    def _decode(self, rows: list[tuple[_Request, Tensor]]) -> list[tuple[Tensor, bool]]:
        """Runs one step, and returns each request's latents and whether the model would stop there."""
        by_name = {request.id: (request.sequence, noise) for request, noise in rows}
        names, size, length = self._slot_graphs.place(list(by_name), new_tokens=1)
        sequences, noises = zip(*(by_name[name] for name in names), strict=True)
        latents, states, stops = self._replay(list(sequences), list(noises), size, length)
        results = dict(zip(names, zip(latents.cpu(), stops.tolist(), strict=True), strict=False))
        for name, sequence, state in zip(names, sequences, states.clone(), strict=False):
            sequence.state = state
            sequence.lengths = [count + 1 for count in sequence.lengths]
            self._slots.lengths[name] += 1
        self.count_batch(len(rows))
        return [results[request.id] for request, _ in rows]

    def _replay(self, rows: list[SequenceState], noises: list[Tensor], size: int, length: int) -> Outputs:
        """Pads the batch to `size`, and runs its graph.

        A padding row writes past the length of whichever idle sequence has its slot, so it overwrites nothing.
        """
        padding_lengths = [[self._slots.length_in(slot)] * len(self._idle.lengths) for slot in range(len(rows), size)]
        rows = rows + [replace(self._idle, lengths=lengths) for lengths in padding_lengths]
        noise = torch.stack(noises + [torch.zeros(self._step_shape.width)] * len(padding_lengths))
        states = Concatenated([row.state[None] for row in rows if row.state is not None])
        return self.graphs.run(self._on_cache, length, states, noise, torch.tensor([row.lengths for row in rows]))

    def _on_cache(self, length: int, state: Tensor, noise: Tensor, positions: Tensor) -> Outputs:
        return self._latent_model.decode(state, noise, positions, self._slots.view(len(state), length))

    def _advance(self, request: _Request, result: tuple[Tensor, bool] | Exception) -> Message:
        """Records a step's result, ends the turn or the segment if it is over, and returns the message to pass on."""
        if isinstance(result, Exception):
            return self.failure(request.id, result)
        latents, would_stop = result
        sequence, segment = request.sequence, request.segments[0]
        if not latents.isfinite().all():
            return non_finite(request.id, "the generator's output")
        if request.is_first_segment:
            sequence.first_latents.append(latents)
        output = latents[None] if sequence.primers is None else torch.cat([sequence.primers, latents[None]])
        sequence.primers = None
        request.turn_steps += 1
        request.held_steps += 1
        stops = would_stop and request.turn_steps >= segment.min_tokens and not segment.pauses
        is_full = request.turn_steps >= segment.max_tokens
        if stops or is_full:
            request.turn_steps = 0
            request.segments.popleft()
        if ends := stops or (is_full and not segment.pauses):
            self.release(request)
            request.sequence = SequenceState(sequence.voice, first_latents=sequence.first_latents)
            request.is_first_segment = False
        if ends or request.begin.stream:
            request.sent_steps += request.held_steps
            request.held_steps = 0
        return Latents(request.id, output.numpy(), ends_segment=ends, truncated=ends and not stops)
