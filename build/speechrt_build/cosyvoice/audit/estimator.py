"""Chooses which parts of this checkpoint's estimator can be FP16."""

from __future__ import annotations

import logging

import torch

from speechrt.models.cosyvoice.precision import FP32, MIXED_BLOCK_PARTS, Precision, site
from speechrt_build.cosyvoice.flow_trace import first_fault
from speechrt_build.cosyvoice.probes import Probe, Probes
from speechrt_build.cosyvoice.verification import MIXED_LIMITS, column_name, compare_flow
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK

log = logging.getLogger(__name__)

# FP16 has 11 bits. Past this score, rounding Q and K can move it by 0.5, and its attention weight by half.
_MAX_SCORE_OF_FP16_OPERANDS = 1024
# Ten steps average a call's error away, so the mel alone would let a far worse call pass.
_MAX_CALL_ERROR = 1e-2


def audit(probes: Probes) -> Precision:
    """Returns a precision for the estimator that keeps the flow close to FP32.

    It first promotes to FP32 the sites that lack headroom in FP16. Then it runs the rest in FP16, and promotes further
    until the error is within budget.
    """
    flow = probes.flow  # Computing the probes fills the peaks.
    peaks = probes.ranges.peaks
    depth = probes.fp32.config.flow.depth
    precision = Precision.mixed(depth)
    precision = precision.promoted(name for name in precision.fp16_sites if peaks[name] > MAX_FP16_PEAK)
    sharp = [layer for layer in range(depth) if peaks[site("scores", layer)] > _MAX_SCORE_OF_FP16_OPERANDS]
    precision = precision.promoted(site("qk", layer) for layer in sharp)
    # Sharp attention turns any earlier rounding into a few wrongly attended frames, which only long probes show.
    flow_probes = flow if sharp else flow[:2]
    while precision != FP32 and (column := _column_at_fault(probes, flow_probes, precision)) is not None:
        log.info("  FP16 rounding is over budget at %s", column_name(column))
        precision = _promote(precision, column, depth, amplifies=column - 1 in sharp)
    if precision == FP32:
        log.warning("no part of this checkpoint's estimator is safe in FP16, so it is all FP32")
    return precision


def with_split_linears(probes: Probes, precision: Precision) -> Precision:
    """Moves promoted query and key projections back to a GPU's tensor cores, if the flow stays within its budget."""
    peaks = probes.ranges.peaks
    promoted = [layer for layer in range(probes.fp32.config.flow.depth) if not precision.is_fp16("qk", layer)]
    split = precision.lowered(site("split", layer) for layer in promoted if peaks[site("qk", layer)] <= MAX_FP16_PEAK)
    is_worth_trying = split != precision and precision.has_fp16("estimator")
    return split if is_worth_trying and _column_at_fault(probes, probes.flow, split) is None else precision


def with_fused_attention(precision: Precision, depth: int) -> Precision:
    """Fuses attention in the blocks whose queries, keys and values are all FP16. FP32 has no such kernel."""
    fusable = [layer for layer in range(depth) if set(precision.cache_dtypes(layer)) == {torch.float16}]
    return precision.lowered(site("fused", layer) for layer in fusable)


def faster_attentions(precision: Precision, depth: int, has_plugins: bool) -> dict[str, Precision]:
    """Returns the forms of a TensorRT plan's attention that are worth trying on a GPU, by name, the fastest first."""
    is_pageable = has_plugins and precision.has_fp16("estimator")
    paged = precision.lowered([site("paged")]) if is_pageable else precision
    forms = {"paged": paged, "fused": with_fused_attention(precision, depth)}
    return {name: form for name, form in forms.items() if form != precision}


def _column_at_fault(probes: Probes, flow_probes: list[Probe], precision: Precision) -> int | None:
    """Returns the column of `Trace.errors` at which `precision` goes over budget, or None if it does not."""
    loader = probes.candidate(precision)
    worst_call = 0.0
    for result in compare_flow(loader, flow_probes):
        if not result.is_within(MIXED_LIMITS, BUDGET):
            return first_fault(result.errors, BUDGET * MIXED_LIMITS.mel)[1]
        worst_call = max(worst_call, result.call_error)
    # That figure includes how far earlier steps have drifted. The error of a call alone needs FP32's inputs.
    for result in compare_flow(loader, flow_probes, step_by_step=True) if worst_call > _MAX_CALL_ERROR else ():
        if result.call_error > _MAX_CALL_ERROR:
            return first_fault(result.errors, _MAX_CALL_ERROR)[1]
    return None


def _promote(precision: Precision, column: int, depth: int, amplifies: bool) -> Precision:
    """Promotes the part at fault, or else the parts that feed it. The order is reversed if it amplifies its input.

    If both are FP32 already, the rounding comes from earlier steps and so from any part, and everything is promoted.
    """
    columns = [[site("position")], *([site(part, layer) for part in MIXED_BLOCK_PARTS] for layer in range(depth))]
    at_fault, before = columns[column : column + 1], columns[:column]
    for suspects in (before, at_fault) if amplifies else (at_fault, before):
        if (promoted := precision.promoted(name for sites in suspects for name in sites)) != precision:
            return promoted
    return FP32
