"""Measures linear layers in a narrower type on a network's real inputs, and chooses those that may use it."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from speechrt.layers.linear import Linear, LinearFactory, float_linear

#: The share of verification's limits that rounding may use. The rest is for other texts, voices and orders of sums.
BUDGET = 0.5
#: The largest probed value that may be FP16. It leaves headroom, since other texts and voices reach further.
MAX_FP16_PEAK = torch.finfo(torch.float16).max / 4
#: These shares of the linear layers are tried in turn. Each share takes the layers with the least error.
_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)


class LinearTrial(Linear):
    """A linear layer that runs in FP32 and in a narrower type, records the difference, and returns FP32's result."""

    def __init__(self, weight: Tensor, bias: Tensor | None, rounded: Linear) -> None:
        self.shape = weight.shape
        self._exact = float_linear(weight, bias)
        self._rounded = rounded
        #: For each call, these hold FP32's time divided by the narrower type's, and the mean relative L2 of a row.
        self.speedups: list[float] = []
        self.errors: list[float] = []
        #: The largest magnitude among the weights, inputs and results.
        self.peak = float(weight.abs().max())

    def __call__(self, x: Tensor) -> Tensor:
        started = time.perf_counter()
        exact = self._exact(x)
        between = time.perf_counter()
        rounded = self._rounded(x)
        self.speedups.append((between - started) / (time.perf_counter() - between))
        self.errors.append(float(((rounded - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).mean()))
        self.peak = max(self.peak, float(x.abs().max()), float(exact.abs().max()))
        return exact


def trial_factory(trials: dict[str, LinearTrial], rounded: LinearFactory) -> LinearFactory:
    """Returns a factory that makes each layer a trial of `rounded`, and adds that trial to `trials` by its site."""
    return lambda site, weight, bias: trials.setdefault(site, LinearTrial(weight, bias, rounded(site, weight, bias)))


def faster_sites(trials: dict[str, LinearTrial]) -> list[str]:
    """Returns the sites that ran faster in the narrower type.

    Layers of one shape are decided together, by their median call, so that a busy moment decides nothing.
    """
    speedups: dict[torch.Size, list[float]] = defaultdict(list)
    for trial in trials.values():
        speedups[trial.shape] += trial.speedups
    return [name for name, trial in trials.items() if statistics.median(speedups[trial.shape]) > 1]


def closest_share(
    trials: dict[str, LinearTrial], sites: Iterable[str], is_close: Callable[[list[str]], bool]
) -> list[str]:
    """Returns the largest share of `sites`, least error first, that is close enough to FP32 when rounded together.

    It empties `trials` to free memory, since they hold the weights twice.
    """
    ranked = sorted(sites, key=lambda name: (statistics.fmean(trials[name].errors), name))
    trials.clear()
    return largest_close_share(ranked, is_close)


def largest_close_share(ranked: list[str], is_close: Callable[[list[str]], bool]) -> list[str]:
    """Returns the longest prefix of `ranked` that is close enough, among the few lengths that it tries."""
    sizes = filter(None, dict.fromkeys(round(share * len(ranked)) for share in _SHARES))
    return next((ranked[:size] for size in sizes if is_close(ranked[:size])), [])
