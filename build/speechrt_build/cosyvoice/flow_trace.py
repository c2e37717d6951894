"""What a solve computes at each step and block, read from the keys and values that every estimator returns anyway.

So a built engine is traced as it will serve, with no debug outputs that would change how it is compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from speechrt.layers.attention import rotate
from speechrt.layers.kernels.twins import Carry
from speechrt.models.cosyvoice.flow.estimator import EstimatorInputs, FusedFlowAttention, Rotary
from speechrt.models.cosyvoice.flow.solver import FlowSolver, Span

#: (layer, queries, keys), in the layouts of `History.attend`
OnAttend = Callable[[int, Tensor, Tensor], None]


@dataclass(frozen=True)
class Trace:
    """On the host. Frames are the last axis but one."""

    mel: Tensor  # [frames, mel_bins]
    velocity: Tensor  # [steps, guidance_rows, frames, mel_bins]
    #: [steps, depth, keys or values, guidance_rows, frames, head_dim]. Heads are summed with random signs, which keeps
    #: distances in expectation and any NaN. Whole, ten seconds would take 1.8 GB.
    cached: Tensor

    @classmethod
    def join(cls, pieces: Sequence[Trace]) -> Trace:
        return cls(*(torch.cat(parts, -2) for parts in zip(*(vars(piece).values() for piece in pieces), strict=True)))

    def velocity_errors(self, expected: Trace) -> Tensor:
        """[steps] relative L2."""
        return _distance(self.velocity, expected.velocity)

    def errors(self, expected: Trace) -> Tensor:
        """[steps, 1 + depth] relative L2: of the first block's input, then of each block. Not finite is infinite.

        Keys and values are two projections of a block's input. What is wrong in both came from the block before.
        """
        own = _distance(self.cached, expected.cached)
        inputs = torch.cat([own.amin(2), self.velocity_errors(expected)[:, None]], 1)
        return torch.cat([inputs[:, :1], torch.maximum(own.amax(2), inputs[:, 1:])], 1)


def _distance(actual: Tensor, expected: Tensor) -> Tensor:
    difference, size = (x.flatten(-3).double().norm(dim=-1) for x in (actual - expected, expected))
    return (difference / size.clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)


def first_fault(errors: Tensor, limit: float) -> tuple[int, int]:
    """The first step that passes `limit`, or else the worst; and the column of `errors` that added most to it."""
    worst = errors.amax(1)
    step = int(torch.where(worst > limit, torch.inf, worst).argmax())
    return step, int(errors[step].clamp(max=1e30).diff(prepend=errors.new_zeros(1)).argmax())


class FlowTracer:
    """Takes over a solver."""

    def __init__(self, solver: FlowSolver, on_attend: OnAttend = lambda layer, queries, keys: None) -> None:
        self._solver, self._estimator, self._on_attend = solver, solver.estimator, on_attend
        shape, generator = (solver.config.heads, 1, solver.config.head_dim), torch.Generator().manual_seed(0)
        self._signs = (2.0 * torch.randint(2, shape, generator=generator) - 1).to(solver.cache.device)

    def solve(self, spans: Sequence[Span], follow: Sequence[Tensor] | None = None) -> list[Trace]:
        """`follow` has another trace's velocity for each span. Every step then starts from where that trace did.

        The mel still sums this estimator's velocities, but their errors do not feed into later steps.
        """
        steps: list[tuple[Tensor, Tensor]] = []
        frames, rows = max(len(span.context) for span in spans), self._solver.config.guidance_rows
        followed = torch.cat([pad(v, (0, 0, 0, frames - v.shape[2])) for v in follow], 1) if follow else None

        def traced(inputs: EstimatorInputs, history: FusedFlowAttention) -> tuple[Tensor, Tensor | None]:
            watched = _WatchedHistory(history, self._signs, self._on_attend)
            velocity, signals = self._estimator(inputs, watched)
            steps.append((velocity.cpu(), torch.stack(watched.cached).cpu()))
            return velocity if followed is None else followed[len(steps) - 1].to(velocity.device), signals

        self._solver.estimator = traced
        mels = self._solver.solve(spans)
        velocity, cached = (torch.stack(parts) for parts in zip(*steps, strict=True))
        if followed is not None:
            drift = sum(map(self._solver.change, range(len(steps)), velocity - followed), torch.zeros(()))
            mels = [mel + row[: len(mel)] for mel, row in zip(mels, drift, strict=True)]
        per_span = zip(mels, velocity.split(rows, -3), cached.split(rows, -3), strict=True)
        return [Trace(mel, *(x[..., : len(mel), :] for x in rest)) for mel, *rest in per_span]


class _WatchedHistory:
    def __init__(self, history: FusedFlowAttention, signs: Tensor, on_attend: OnAttend) -> None:
        self._history, self._signs, self._on_attend = history, signs, on_attend
        self.cached: list[Tensor] = []

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._history.read(layer)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._note(keys, values)
        self._history.write(layer, keys, values)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        self._note(keys, values)
        self._on_attend(layer, queries, keys)
        return self._history.attend(layer, queries, keys, values, mask)

    def rotate_and_attend(self, layer: int, qk: Tensor, values: Tensor, rotary: Rotary | None, mask: Tensor) -> Tensor:
        """The kernel's rotated keys go only to the cache, where a later chunk's result shows whether they are right."""
        rotated = qk.clone()
        if rotary is not None:
            rotated[:, :, :, 0] = rotate(qk[:, :, :, 0], *(part[:, :, None] for part in rotary))
        self._note(keys := rotated[:, :, 1].transpose(1, 2), values.transpose(1, 2))
        self._on_attend(layer, rotated[:, :, 0].flatten(2), keys)
        return self._history.rotate_and_attend(layer, qk, values, rotary, mask)

    def carry(self, channels: slice) -> Carry:
        return self._history.carry(channels)

    def _note(self, keys: Tensor, values: Tensor) -> None:
        self.cached.append(torch.stack([(new * self._signs).sum(1) for new in (keys, values)]))
