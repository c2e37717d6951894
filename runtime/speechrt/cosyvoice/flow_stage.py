"""Speech tokens to mel. A stream is solved block by block, on top of its voice's cached prompt."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speechrt.batching import similar_lengths, together_or_alone
from speechrt.cosyvoice.config import MAX_SEGMENT_FRAMES
from speechrt.cosyvoice.flow_cache import BlockTable
from speechrt.cosyvoice.flow_encoder import FlowEncoder
from speechrt.cosyvoice.flow_solver import FlowSolver, Span
from speechrt.messages import Begin, Mel, Message, Tokens
from speechrt.stage import Stage, non_finite

MAX_BATCH = 16
# A segment's first block may hold as little as one generated token. So short a chunk would run dry at once.
_MIN_FIRST_FRAMES = 24


@dataclass
class _Segment:
    """Counts are in tokens, from the start of the prompt."""

    tokens: list[int]
    solved: int
    sent: int
    ended: bool = False
    truncated: bool = False
    #: None until a stream has its voice's blocks.
    table: BlockTable | None = None
    unsent: list[NDArray[np.float32]] = field(default_factory=list)


@dataclass
class _Request:
    begin: Begin
    segments: deque[_Segment] = field(default_factory=deque)


@dataclass(frozen=True)
class _Job:
    request: _Request
    span: Span
    stop: int
    is_prompt: bool


class FlowStage(Stage[_Request]):
    name = "flow"

    def __init__(self, encoder: FlowEncoder, solver: FlowSolver, tokens_per_second: float) -> None:
        super().__init__(MAX_BATCH)
        self._encoder = encoder
        self._solver = solver
        self._cache = solver.cache
        self._config = solver.config
        self._cache_seconds = self._cache.pool.capacity * self._config.block_tokens / tokens_per_second
        self._frames = {"generated_frames": 0, "solved_generated_frames": 0, "solved_prompt_frames": 0}

    def open(self, message: Message) -> tuple[_Request, list[Message]]:
        assert isinstance(message, Begin)
        return _Request(message), [message]

    def accept(self, state: _Request, message: Message) -> None:
        if isinstance(message, Tokens):
            if not state.segments or state.segments[-1].ended:
                prompt = state.begin.voice.tokens.tolist()
                state.segments.append(_Segment(prompt, solved=len(prompt), sent=len(prompt)))
            segment = state.segments[-1]
            segment.tokens += message.tokens.tolist()
            segment.ended, segment.truncated = message.ends_segment, message.truncated

    def can_run(self, state: _Request) -> bool:
        if not state.segments:
            return False
        segment = state.segments[0]
        if segment.ended or not state.begin.stream:
            return segment.ended
        return segment.table is None or self._config.settled_tokens(len(segment.tokens)) > segment.solved

    def is_drained(self, state: _Request) -> bool:
        return not state.segments

    def release(self, state: _Request) -> None:
        while state.segments:
            self._drop_segment(state)

    def warm_up(self) -> None:
        self._solver.warm_up(self.max_batch)

    def gauges(self) -> dict[str, float]:
        return super().gauges() | self._cache.gauges() | self._frames | {"cache_seconds": self._cache_seconds}

    def run(self, batch: list[_Request]) -> list[Message]:
        jobs: list[_Job] = []
        out: list[Message] = []
        for request in batch:
            try:
                if job := self._plan(request, {job.request.begin.voice.key for job in jobs if job.is_prompt}):
                    jobs.append(job)
            except Exception as error:
                out += self._give_up(request, error)
        for group in similar_lengths(jobs, lambda job: len(job.span.context), MAX_SEGMENT_FRAMES):
            starts = [len(job.span.table.blocks) * self._config.block_tokens for job in group]
            for job, start, mel in zip(group, starts, together_or_alone(self._solve, group), strict=True):
                out += (
                    self._give_up(job.request, mel)
                    if isinstance(mel, Exception)
                    else self._record(job, start, mel.cpu())
                )
        return out + [message for request in batch for message in self._emit(request)]

    def _solve(self, jobs: list[_Job]) -> list[Tensor]:
        mels = self._solver.solve([job.span for job in jobs])
        self.count_batch(len(jobs))
        return mels

    def _give_up(self, request: _Request, error: Exception) -> list[Message]:
        self.release(request)
        return [self.failure(request.begin.request_id, error)]

    def _plan(self, request: _Request, prompts_in_batch: set[str]) -> _Job | None:
        """The request's next solve, if it needs one now."""
        segment, voice, stream = request.segments[0], request.begin.voice, request.begin.stream
        size, length = self._config.block_tokens, len(segment.tokens)
        if segment.ended and segment.solved == length:
            return None
        if segment.table is None and stream:
            if voice.key in prompts_in_batch:
                return None
            segment.table = self._cache.find_prompt(voice.key)
            if segment.table is None and (stop := self._config.settled_tokens(len(voice.tokens))):
                return self._job(request, stop, is_prompt=True)
            # A last block of the prompt that only lacked its look-ahead is solved while the LLM goes on. With the
            # first chunk it would make a span too long for a graph.
            stop = min(self._config.settled_tokens(length), segment.solved // size * size)
            if self._solver.is_graphed and segment.table and stop > len(segment.table.blocks) * size:
                return self._job(request, stop, is_prompt=False)
        segment.table = segment.table or BlockTable()
        stop = length if segment.ended else self._config.settled_tokens(length)
        if stream:
            # One block of new audio at a time: chunks do not depend on timing, and streams take turns.
            stop = min(stop, (segment.solved // size + 1) * size)
        return self._job(request, stop, is_prompt=False) if stop > segment.solved else None

    def _job(self, request: _Request, stop: int, is_prompt: bool) -> _Job:
        """Solves from the end of the cached blocks, which lies further back if the pool has been full."""
        segment, voice, stream = request.segments[0], request.begin.voice, request.begin.stream
        table = segment.table = segment.table or BlockTable()
        start = len(table.blocks) * self._config.block_tokens
        prompt = torch.from_numpy(voice.mel), torch.from_numpy(voice.speaker)
        context = self._encoder(torch.tensor(segment.tokens), start, stop, *prompt, table if stream else None)
        is_last = segment.ended and stop == len(segment.tokens)
        return _Job(request, Span(table, context, chunked=stream, keep=stream and not is_last), stop, is_prompt)

    def _record(self, job: _Job, start: int, mel: Tensor) -> list[Message]:
        segment, begin, ratio = job.request.segments[0], job.request.begin, self._config.frames_per_token
        prompt_frames = max(0, min(job.stop, len(begin.voice.tokens)) - start) * ratio
        self._frames["solved_prompt_frames"] += prompt_frames
        self._frames["solved_generated_frames"] += len(mel) - prompt_frames
        if not mel.isfinite().all():
            self.release(job.request)
            return [non_finite(begin.request_id, "the flow's mel")]
        if not job.is_prompt:
            segment.unsent.append(mel[(segment.solved - start) * ratio :].numpy())
            segment.solved = max(segment.solved, job.stop)
        elif len(job.span.table.blocks) * self._config.block_tokens == job.stop:
            self._cache.remember_prompt(begin.voice.key, job.span.table)
        return []

    def _emit(self, request: _Request) -> list[Message]:
        if not request.segments:
            return []
        segment = request.segments[0]
        is_last = segment.ended and segment.solved == len(segment.tokens)
        is_first = segment.sent == len(request.begin.voice.tokens)
        frames = sum(map(len, segment.unsent))
        if not is_last and frames < (_MIN_FIRST_FRAMES if is_first else 1):
            return []
        mel = np.concatenate([np.zeros((0, self._config.mel_bins), np.float32), *segment.unsent])
        tokens = np.array(segment.tokens[segment.sent : segment.solved], np.int64)
        segment.sent, segment.unsent = segment.solved, []
        self._frames["generated_frames"] += frames
        if is_last:
            self._drop_segment(request)
        return [Mel(request.begin.request_id, mel, tokens, is_last, is_last and segment.truncated)]

    def _drop_segment(self, request: _Request) -> None:
        table = request.segments.popleft().table
        if table is not None:
            self._cache.pool.release(table.blocks)
