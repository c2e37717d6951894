"""Chooses which products run in INT8 on this CPU, by their measured speed and error on the probes."""

from __future__ import annotations

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from speechrt.backends.products import Product, float_product
from speechrt.cosyvoice.flow_cache import BlockTable
from speechrt.cosyvoice.flow_solver import Span
from speechrt.cosyvoice.parts import Parts, int8_product
from speechrt.cosyvoice.precision import Precision, product_site, site
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import INT8_LIMITS, LLM_LIMITS, check_llm, compare_flow

log = logging.getLogger(__name__)

# The share of verification's limits that the short probes may use. The rest is for other texts and voices.
_BUDGET = 0.5
# As in the FP16 audit, for 7 bits in place of 11.
_MAX_SCORE_OF_INT8_OPERANDS = 64
#: The shares of the products that are tried in turn, those with the least error first.
_SHARES = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)
_TIMED_TOKENS = 12


class Trial(Product):
    """Runs a product both ways on a network's own inputs, and passes on FP32's result."""

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        self.shape = weight.shape
        self._exact, self._rounded = float_product(weight, bias), int8_product(name, weight, bias)
        #: Of each call: FP32's time over INT8's, and the mean relative L2 of a row.
        self.speedups: list[float] = []
        self.errors: list[float] = []

    def __call__(self, x: Tensor) -> Tensor:
        started = time.perf_counter()
        exact, between = self._exact(x), time.perf_counter()
        rounded, ended = self._rounded(x), time.perf_counter()
        self.speedups.append((between - started) / (ended - between))
        self.errors.append(float(((rounded - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).mean()))
        return exact


def choose_int8(probes: Probes) -> Precision:
    flow, model, device = probes.flow[:2], probes.fp32.model, probes.fp32.device

    def llm_is_close(sites: list[str]) -> bool:
        candidate = Parts(model, device, Precision(int8_sites=frozenset(sites)))
        return check_llm(candidate, probes, _BUDGET * LLM_LIMITS["int8"]).fault is None

    def flow_is_close(sites: list[str]) -> bool:
        candidate = Parts(model, device, Precision(int8_sites=frozenset(sites)))
        return all(result.is_within(INT8_LIMITS, _BUDGET) for result in compare_flow(candidate, flow))

    layers, peaks = range(probes.fp32.config.flow.depth), probes.ranges.peaks
    sharp = [layer for layer in layers if peaks[site("scores", layer)] > _MAX_SCORE_OF_INT8_OPERANDS]
    unsafe = [product_site("estimator", layer, "qkv") for layer in sharp]
    sites = _choose("LLM", _trials(probes, _decode), llm_is_close)
    sites += _choose("estimator", _trials(probes, _solve), flow_is_close, unsafe)
    if not sites:
        log.warning("no product is both faster and close enough in INT8 here, so the model is all FP32")
    return Precision(int8_sites=frozenset(sites))


def faster_sites(trials: dict[str, Trial]) -> list[str]:
    """Products of one shape are judged together, by the median call, so that a busy moment decides nothing."""
    speedups: dict[torch.Size, list[float]] = defaultdict(list)
    for trial in trials.values():
        speedups[trial.shape] += trial.speedups
    return [name for name, trial in trials.items() if statistics.median(speedups[trial.shape]) > 1]


def _choose(
    network: str, trials: dict[str, Trial], is_close: Callable[[list[str]], bool], unsafe: Iterable[str] = ()
) -> list[str]:
    faster, count = faster_sites(trials), len(trials)
    ranked = sorted(set(faster).difference(unsafe), key=lambda name: (statistics.fmean(trials[name].errors), name))
    trials.clear()  # they hold the weights twice
    sizes = filter(None, dict.fromkeys(round(share * len(ranked)) for share in _SHARES))
    chosen = next((ranked[:size] for size in sizes if is_close(ranked[:size])), [])
    log.info(
        "  of the %s's %d products, %d are faster and %d also close enough", network, count, len(faster), len(chosen)
    )
    return chosen


@torch.inference_mode()
def _trials(probes: Probes, run: Callable[[Parts, Probes], None]) -> dict[str, Trial]:
    parts, trials = Parts(probes.fp32.model, probes.fp32.device), dict[str, Trial]()
    parts.product = lambda name, weight, bias: trials.setdefault(name, Trial(name, weight, bias))
    run(parts, probes)
    return trials


def _decode(parts: Parts, probes: Probes) -> None:
    llm, utterance = parts.llm(), probes.utterances[0]
    for ids in (utterance.prompt_ids, *([token] for token in utterance.tokens[:_TIMED_TOKENS])):
        llm.extend({"trial": ids})


def _solve(parts: Parts, probes: Probes) -> None:
    block = probes.flow[0].context[: parts.config.flow.block_frames]
    parts.flow_solver(0).solve([Span(BlockTable(), block, chunked=True, keep=False)])
