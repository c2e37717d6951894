"""Chooses which linear layers run in INT8 on this CPU, by their measured speed and error on the probes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

import torch

from speechrt.layers.linear_int8 import int8_linear
from speechrt.models.cosyvoice.flow.cache import BlockTable
from speechrt.models.cosyvoice.flow.solver import Span
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import Precision, linear_site, site
from speechrt_build import linear_trials
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import INT8_LIMITS, LLM_LIMITS, check_llm, compare_flow
from speechrt_build.linear_trials import BUDGET, LinearTrial, closest_share, trial_factory

log = logging.getLogger(__name__)

# This mirrors the FP16 audit's limit on attention scores, for 7 bits in place of 11.
_MAX_SCORE_OF_INT8_OPERANDS = 64
_TIMED_TOKENS = 12


def choose_int8(probes: Probes) -> Precision:
    """Returns a precision with the layers that are faster in INT8, and that stay close enough to FP32 together."""
    flow = probes.flow[:2]  # Computing the probes fills the peaks.

    def llm_is_close(sites: list[str]) -> bool:
        candidate = probes.candidate(Precision(int8_sites=frozenset(sites)))
        return check_llm(candidate, probes, BUDGET * LLM_LIMITS["int8"]).fault is None

    def flow_is_close(sites: list[str]) -> bool:
        candidate = probes.candidate(Precision(int8_sites=frozenset(sites)))
        return all(result.is_within(INT8_LIMITS, BUDGET) for result in compare_flow(candidate, flow))

    layers = range(probes.fp32.config.flow.depth)
    sharp = [layer for layer in layers if probes.ranges.peaks[site("scores", layer)] > _MAX_SCORE_OF_INT8_OPERANDS]
    unsafe = [linear_site("estimator", layer, "qkv") for layer in sharp]
    sites = _choose("LLM", _trials(probes, _decode), llm_is_close)
    sites += _choose("estimator", _trials(probes, _solve), flow_is_close, unsafe)
    if not sites:
        log.warning("no product is both faster and close enough in INT8 here, so the model is all FP32")
    return Precision(int8_sites=frozenset(sites))


def _choose(
    network: str, trials: dict[str, LinearTrial], is_close: Callable[[list[str]], bool], unsafe: Iterable[str] = ()
) -> list[str]:
    faster = linear_trials.faster_sites(trials)
    count = len(trials)
    chosen = closest_share(trials, set(faster).difference(unsafe), is_close)
    message = "  of the %s's %d products, %d are faster and %d also close enough"
    log.info(message, network, count, len(faster), len(chosen))
    return chosen


@torch.inference_mode()
def _trials(probes: Probes, run: Callable[[ModelLoader, Probes], None]) -> dict[str, LinearTrial]:
    trials: dict[str, LinearTrial] = {}
    loader = probes.candidate()
    loader.make_linear = trial_factory(trials, int8_linear)
    run(loader, probes)
    return trials


def _decode(loader: ModelLoader, probes: Probes) -> None:
    llm = loader.llm()
    utterance = probes.utterances[0]
    for ids in (utterance.prompt_ids, *([token] for token in utterance.tokens[:_TIMED_TOKENS])):
        llm.extend({"trial": ids})


def _solve(loader: ModelLoader, probes: Probes) -> None:
    block = probes.flow[0].context[: loader.config.flow.block_frames]
    loader.flow_solver(0).solve([Span(BlockTable(), block, chunked=True, keep=False)])
