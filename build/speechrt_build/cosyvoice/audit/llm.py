"""Chooses which of the LLM's linear layers can be FP16 on PyTorch, and whether its cache can."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from speechrt.kv_cache.slot_cache import CACHE_SITE
from speechrt.layers.linear import fp16_linear
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32
from speechrt_build.checks import relative_error
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import LLM_LIMITS
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK, LinearTrial, closest_share, trial_factory


@torch.inference_mode()
def audit_llm(probes: Probes) -> list[str]:
    """Returns the FP16 sites. The head stays FP32, since it is small and its results are the logits."""
    trials: dict[str, LinearTrial] = {}
    watched = probes.candidate()
    watched.make_linear = trial_factory(trials, lambda site, weight, bias: fp16_linear(weight, bias))
    expected, cache_peak = _read_probes(watched, probes)

    def is_close(sites: Iterable[str]) -> bool:
        logits, _ = _read_probes(probes.candidate(FP32.lowered(sites)), probes)
        return relative_error(logits, expected) <= BUDGET * LLM_LIMITS["fp16"]

    sites = [site for site, trial in trials.items() if trial.peak <= MAX_FP16_PEAK and not site.endswith("head")]
    if not is_close(sites):
        # Sharp attention amplifies the rounding of queries and keys, which the projection's error does not show.
        sites = closest_share(trials, (site for site in sites if not site.endswith("qkv")), is_close)
    if cache_peak <= MAX_FP16_PEAK and is_close([*sites, CACHE_SITE]):
        sites.append(CACHE_SITE)
    return sites


def _read_probes(loader: ModelLoader, probes: Probes) -> tuple[Tensor, float]:
    """Returns the logits before every token of both utterances, and the largest cached key or value."""
    network = loader.fused_llm()
    embed = loader.embeddings()
    shape = loader.slot_shape()
    logits = []
    peak = 0.0
    for utterance in probes.utterances:
        ids = torch.tensor([utterance.prompt_ids + utterance.tokens])
        size = 2 * shape.layers, 1, shape.heads, ids.shape[1], shape.head_dim
        cache = torch.zeros(size, dtype=shape.dtype, device=loader.device)
        positions = torch.arange(ids.shape[1], device=loader.device)[None]
        states, _ = network.states(embed(ids).to(loader.device), positions, cache, [])
        logits.append(network.logits(states[0, len(utterance.prompt_ids) - 1 :]))
        peak = max(peak, float(cache.abs().max()))
    return torch.cat(logits), peak
