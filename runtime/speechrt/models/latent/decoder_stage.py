"""Latents to audio, for a batch of requests."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechrt.audio.loudness import Leveler
from speechrt.backends.cuda_graph import ROW_BUCKETS, Concatenated, CudaGraphRunner, Outputs, bucket, buckets_down_from
from speechrt.models.latent.model import DECODER, LatentModel, padded
from speechrt.pipeline.batching import similar_lengths, together_or_alone
from speechrt.pipeline.messages import Audio, Begin, Latents, Message, Opened
from speechrt.pipeline.stage import Stage, non_finite
from speechrt.speech import Speech

if TYPE_CHECKING:
    from speechrt.audio.tempo import Tempo

MAX_BATCH = 16
#: Of one row in one call, and of all rows together.
MAX_STEPS, _MAX_BATCH_STEPS = 8, 32


@dataclass
class _Request:
    begin: Begin
    tails: Tensor
    leveler: Leveler
    waiting: deque[Latents] = field(default_factory=deque)
    #: Each step's latents and audio. A request that is not streamed gets whole segments.
    unsent: list[tuple[NDArray[np.float32], NDArray[np.float32]]] = field(default_factory=list)
    tempo: Tempo | None = None


class DecoderStage(Stage[_Request]):
    """When it has fallen behind it takes several of a request's steps at once. Each is still a chunk of its own."""

    name = "decoder"
    drains_before_failing = True
    has_dedicated_thread = True  # its audio feeds nothing back, so it overlaps the generator

    def __init__(self, latent_model: LatentModel, uses_graphs: bool = False) -> None:
        super().__init__(MAX_BATCH)
        self._network, self._step_shape = latent_model.network(DECODER), latent_model.step_shape
        self.graphs = CudaGraphRunner("decoder", latent_model.device, uses_graphs)
        self._silence = torch.zeros(latent_model.tail_size, device=latent_model.device)

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        return _Request(message, self._silence, Leveler(self._step_shape.sample_rate)), [Opened(message.request_id)]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Latents):
            state.waiting.append(message)

    def can_run(self, state: _Request) -> bool:
        least = 1 if state.begin.stream else MAX_STEPS
        return len(state.waiting) >= least or any(piece.ends_segment for piece in state.waiting)

    def is_drained(self, state: _Request) -> bool:
        return not state.waiting

    def warm_up(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for size in buckets_down_from(self.max_batch, ROW_BUCKETS) if self.graphs.is_on else ():
            self._call(list(torch.randn(size, 1, self._step_shape.width, generator=generator)), [self._silence] * size)

    def close(self) -> None:
        self.graphs.close()

    def run(self, batch: list[_Request]) -> list[Message]:
        rows, out = [(request, _take(request)) for request in batch], list[Message]()
        for group in similar_lengths(rows, lambda row: sum(len(own.latents) for own in row[1]), _MAX_BATCH_STEPS):
            for (request, pieces), wave in zip(group, together_or_alone(self._decode, group), strict=True):
                key = request.begin.request_id
                if isinstance(wave, Exception):
                    out.append(self.failure(key, wave))
                else:
                    out += (
                        self._audio(request, pieces, wave) if wave.isfinite().all() else [non_finite(key, "the audio")]
                    )
        return out

    def _decode(self, rows: list[tuple[_Request, list[Latents]]]) -> list[Tensor]:
        latents = [torch.from_numpy(np.concatenate([piece.latents for piece in pieces])) for _, pieces in rows]
        audio, tails = self._call(latents, [request.tails for request, _ in rows])
        waves = [own[: len(steps) * self._step_shape.samples] for own, steps in zip(audio.cpu(), latents, strict=False)]
        for (request, pieces), own in zip(rows, tails, strict=False):
            request.tails = self._silence if pieces[-1].ends_segment else own.clone()
        self.count_batch(len(rows))
        return waves

    @torch.inference_mode()
    def _call(self, latents: list[Tensor], tails: list[Tensor]) -> Outputs:
        is_graphed = self.graphs.is_on and max(map(len, latents)) == 1
        spare = bucket(len(latents), ROW_BUCKETS) - len(latents) if is_graphed else 0
        latents, tails = latents + latents[:1] * spare, tails + [self._silence] * spare
        inputs = padded(latents), torch.tensor(list(map(len, latents))), Concatenated([row[None] for row in tails])
        return (self.graphs.run if is_graphed else self.graphs.run_eagerly)(self._network, *inputs)

    def _audio(self, request: _Request, pieces: list[Latents], wave: Tensor) -> list[Message]:
        steps, out = wave.view(-1, self._step_shape.samples).numpy(), list[Message]()
        for piece, end in zip(pieces, accumulate(len(piece.latents) for piece in pieces), strict=True):
            request.unsent.append((piece.latents[-1], steps[end - 1]))
            if request.begin.stream or piece.ends_segment:
                out.append(self._send(request, piece))
        return out

    def _send(self, request: _Request, last: Latents) -> Audio:
        (latents, waves), request.unsent = zip(*request.unsent, strict=True), []
        begin, rate, samples = request.begin, self._step_shape.sample_rate, np.concatenate(waves)
        if begin.speed != 1:
            from speechrt.audio.tempo import Tempo

            request.tempo = request.tempo or Tempo(begin.speed, rate)
            samples = request.tempo.feed(samples, last.ends_segment)
        samples = request.leveler.apply(samples)
        if last.ends_segment:
            request.tempo = None
            request.leveler.end_segment()
        tokens, trace = (np.zeros(0, np.int64), np.stack(latents, 1)) if begin.trace else (None, None)
        return Audio(begin.request_id, Speech(samples, rate, tokens, trace, last.truncated), len(waves))


def _take(request: _Request) -> list[Latents]:
    pieces, waiting = [request.waiting.popleft()], request.waiting
    while waiting and not pieces[-1].ends_segment and sum(len(piece.latents) for piece in pieces) < MAX_STEPS:
        pieces.append(waiting.popleft())
    return pieces
