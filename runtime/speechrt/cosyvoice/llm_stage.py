"""Segments to speech tokens. Requests join and leave the batch at every token."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch

from speechrt.cosyvoice.config import Config
from speechrt.llm_backend import LlmBackend
from speechrt.messages import Begin, Credit, Message, Segment, Tokens
from speechrt.sampling import draw_noise, sample
from speechrt.stage import Stage, non_finite

MAX_BATCH = 32
#: How far generation may run ahead of the listener.
LEAD_SECONDS = 30
_MAX_SILENT_RUN = 5


@dataclass
class SilenceFilter:
    """Keeps long runs of silent tokens from the flow. The LLM still reads them."""

    silent: frozenset[int]
    run: int = 0

    def passes(self, token: int) -> bool:
        self.run = self.run + 1 if token in self.silent else 0
        return self.run <= _MAX_SILENT_RUN


@dataclass
class _Progress:
    """Of the segment being decoded."""

    silence: SilenceFilter
    generated: list[int] = field(default_factory=list)
    unsent: list[int] = field(default_factory=list)
    passed: int = 0


@dataclass
class _Request:
    begin: Begin
    generator: torch.Generator
    progress: _Progress
    segments: deque[Segment] = field(default_factory=deque)
    sent_tokens: int = 0
    played_tokens: int = 0


class LlmStage(Stage[_Request]):
    name = "llm"

    def __init__(self, backend: LlmBackend, config: Config) -> None:
        super().__init__(MAX_BATCH)
        assert backend.capabilities.stepwise
        self._backend = backend
        self._llm, self._flow = config.llm, config.flow
        self._lead_tokens = LEAD_SECONDS * config.tokens_per_second

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        generator = torch.Generator(self._backend.device).manual_seed(message.seed)
        return _Request(message, generator, self._new_progress()), [message]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Segment):
            state.segments.append(message)
        elif isinstance(message, Credit):
            state.played_tokens = max(state.played_tokens, message.played_tokens)

    def can_run(self, state: _Request) -> bool:
        return bool(state.segments) and state.sent_tokens - state.played_tokens < self._lead_tokens

    def is_drained(self, state: _Request) -> bool:
        return not state.segments

    def release(self, state: _Request) -> None:
        self._backend.truncate(state.begin.request_id, 0)

    def run(self, batch: list[_Request]) -> list[Message]:
        new_ids = {r.begin.request_id: r.progress.generated[-1:] or r.segments[0].prompt_ids.tolist() for r in batch}
        tokens = self._pick(batch, self._backend.extend(new_ids))
        self.count_batch(len(batch))
        return [message for row in zip(batch, tokens, strict=True) for message in self._advance(*row)]

    def _pick(self, batch: list[_Request], logits: torch.Tensor) -> list[int | None]:
        """The next token of each request; None where its logits are not finite."""
        ras, device = self._llm.sampling, logits.device
        too_short = torch.tensor([len(r.progress.generated) < r.segments[0].min_tokens for r in batch], device=device)
        is_stop = torch.arange(logits.shape[1], device=device) >= self._llm.speech_tokens
        windows = [r.progress.generated[-ras.window :] for r in batch]
        tokens = sample(
            logits.masked_fill(too_short[:, None] & is_stop, -torch.inf),
            torch.tensor([float(r.begin.temperature) for r in batch], device=device),
            torch.tensor([window + [-1] * (ras.window - len(window)) for window in windows], device=device),
            torch.stack([draw_noise(r.generator, logits.shape[1], ras) for r in batch]),
            ras,
        )
        return [None if token < 0 else token for token in torch.where(logits.isfinite().all(1), tokens, -1).tolist()]

    def _advance(self, request: _Request, token: int | None) -> list[Message]:
        if token is None:
            return [non_finite(request.begin.request_id, "the LLM's output")]
        progress, segment = request.progress, request.segments[0]
        if token >= self._llm.speech_tokens:
            return [self._send(request, ends_segment=True)]
        progress.generated.append(token)
        if progress.silence.passes(token):
            progress.unsent.append(token)
            progress.passed += 1
        if len(progress.generated) >= segment.max_tokens:
            return [self._send(request, ends_segment=True, truncated=True)]
        # Tokens go out only when they let the flow solve another block.
        known = len(request.begin.voice.tokens) + progress.passed
        settles_block = self._flow.settled_tokens(known) > self._flow.settled_tokens(known - 1)
        return [self._send(request)] if request.begin.stream and progress.unsent and settles_block else []

    def _send(self, request: _Request, ends_segment: bool = False, truncated: bool = False) -> Tokens:
        tokens, request.progress.unsent = np.array(request.progress.unsent, np.int64), []
        request.sent_tokens += len(tokens)
        if ends_segment:
            self.release(request)
            request.segments.popleft()
            request.progress = self._new_progress()
        return Tokens(request.begin.request_id, tokens, ends_segment, truncated)

    def _new_progress(self) -> _Progress:
        return _Progress(SilenceFilter(frozenset(self._llm.silent_tokens)))
