"""Chooses which parts of this checkpoint's estimator can be FP16."""

from __future__ import annotations

import logging

import torch

from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32, MIXED_BLOCK_PARTS, Precision, site
from speechrt_build.cosyvoice.flow_trace import first_fault
from speechrt_build.cosyvoice.probes import Probe, Probes
from speechrt_build.cosyvoice.verification import MIXED_LIMITS, compare_flow, stage_name
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK

log = logging.getLogger(__name__)

# FP16 has 11 bits. Past this score, rounding Q and K can move it by 0.5, and its attention weight by half.
_MAX_SCORE_OF_FP16_OPERANDS = 1024
# Ten steps average a call's error away, so the mel alone would let a far worse call pass.
_MAX_CALL_ERROR = 1e-2


def audit(probes: Probes) -> Precision:
    """Promotes what lacks headroom in FP16. Then runs the rest in FP16, and promotes until that is close to FP32."""
    flow, peaks, depth = probes.flow, probes.ranges.peaks, probes.fp32.config.flow.depth
    precision = Precision.mixed(depth)
    precision = precision.promoted(name for name in precision.fp16_sites if peaks[name] > MAX_FP16_PEAK)
    sharp = [layer for layer in range(depth) if peaks[site("scores", layer)] > _MAX_SCORE_OF_FP16_OPERANDS]
    precision = precision.promoted(site("qk", layer) for layer in sharp)
    # Attention that sharp turns any earlier rounding into a few wrong picks, which only many frames show.
    trial = flow if sharp else flow[:2]
    while precision != FP32 and (column := _column_at_fault(probes, trial, precision)) is not None:
        log.info("  FP16 rounding is over budget at %s", stage_name(column))
        precision = _promote(precision, column, depth, amplifies=column - 1 in sharp)
    if precision == FP32:
        log.warning("no part of this checkpoint's estimator is safe in FP16, so it is all FP32")
    return precision


def with_split_products(probes: Probes, precision: Precision) -> Precision:
    """Moves promoted query and key projections back to a GPU's tensor cores, if the flow stays within its budget."""
    peaks, layers = probes.ranges.peaks, range(probes.fp32.config.flow.depth)
    promoted = [layer for layer in layers if not precision.is_fp16("qk", layer)]
    split = precision.lowered(site("split", layer) for layer in promoted if peaks[site("qk", layer)] <= MAX_FP16_PEAK)
    is_worth_trying = split != precision and precision.has_fp16("estimator")
    return split if is_worth_trying and _column_at_fault(probes, probes.flow, split) is None else precision


def with_fused_attention(precision: Precision, depth: int) -> Precision:
    """In the blocks whose queries, keys and values are all FP16: there is no such kernel for FP32."""
    fusable = [layer for layer in range(depth) if set(precision.cache_dtypes(layer)) == {torch.float16}]
    return precision.lowered(site("fused", layer) for layer in fusable)


def _column_at_fault(probes: Probes, trial: list[Probe], precision: Precision) -> int | None:
    loader, worst_call = ModelLoader(probes.fp32.model, probes.fp32.device, precision), 0.0
    for result in compare_flow(loader, trial):
        if not result.is_within(MIXED_LIMITS, BUDGET):
            return first_fault(result.errors, BUDGET * MIXED_LIMITS.mel)[1]
        worst_call = max(worst_call, result.call_error)
    # That figure includes how far earlier steps have drifted. A call's own error needs FP32's inputs.
    for result in compare_flow(loader, trial, in_step=True) if worst_call > _MAX_CALL_ERROR else ():
        if result.call_error > _MAX_CALL_ERROR:
            return first_fault(result.errors, _MAX_CALL_ERROR)[1]
    return None


def _promote(precision: Precision, column: int, depth: int, amplifies: bool) -> Precision:
    """The part at fault, then what feeds it; the other way round if it is known to amplify what it is fed.

    With both in FP32, the rounding comes from earlier steps, and so from any part.
    """
    columns = [[site("position")], *([site(part, layer) for part in MIXED_BLOCK_PARTS] for layer in range(depth))]
    own, before = columns[column : column + 1], columns[:column]
    for suspects in (before, own) if amplifies else (own, before):
        if (promoted := precision.promoted(name for sites in suspects for name in sites)) != precision:
            return promoted
    return FP32
