"""Measures products in a narrower type on a network's own inputs, and picks those that may stay so."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from speechrt.layers.linear import Linear, float_linear

#: The share of verification's limits that rounding may use. The rest is for other texts, voices and orders of sums.
BUDGET = 0.5
#: Other texts and voices reach further than the probes do.
MAX_FP16_PEAK = torch.finfo(torch.float16).max / 4
#: The shares of the products that are tried in turn, those with the least error first.
_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)


class LinearTrial(Linear):
    """Runs a product both ways, and passes on FP32's result."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rounded: Linear) -> None:
        self.shape = weight.shape
        self._exact, self._rounded = float_linear(weight, bias), rounded
        #: Of each call: FP32's time over the other's, and the mean relative L2 of a row.
        self.speedups: list[float] = []
        self.errors: list[float] = []
        #: Of the weights, inputs and results.
        self.peak = float(weight.abs().max())

    def __call__(self, x: Tensor) -> Tensor:
        started = time.perf_counter()
        exact, between = self._exact(x), time.perf_counter()
        rounded, ended = self._rounded(x), time.perf_counter()
        self.speedups.append((between - started) / (ended - between))
        self.errors.append(float(((rounded - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).mean()))
        self.peak = max(self.peak, float(x.abs().max()), float(exact.abs().max()))
        return exact


def faster_sites(trials: dict[str, LinearTrial]) -> list[str]:
    """Products of one shape are judged together, by the median call, so that a busy moment decides nothing."""
    speedups: dict[torch.Size, list[float]] = defaultdict(list)
    for trial in trials.values():
        speedups[trial.shape] += trial.speedups
    return [name for name, trial in trials.items() if statistics.median(speedups[trial.shape]) > 1]


def closest_share(
    trials: dict[str, LinearTrial], sites: Iterable[str], is_close: Callable[[list[str]], bool]
) -> list[str]:
    """The most of `sites` that are close enough together. It empties `trials`, which hold the weights twice."""
    ranked = sorted(sites, key=lambda name: (statistics.fmean(trials[name].errors), name))
    trials.clear()
    return largest_close_share(ranked, is_close)


def largest_close_share(ranked: list[str], is_close: Callable[[list[str]], bool]) -> list[str]:
    """Gives the longest start of `ranked` that is close enough, among a few shares of it."""
    sizes = filter(None, dict.fromkeys(round(share * len(ranked)) for share in _SHARES))
    return next((ranked[:size] for size in sizes if is_close(ranked[:size])), [])
