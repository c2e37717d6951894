"""Chooses which of the vocoder's convolutions can be FP16."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor, nn

from speechrt.models.cosyvoice.precision import FP32
from speechrt.models.cosyvoice.vocoder.causal import Vocoder
from speechrt.models.cosyvoice.vocoder.hift_fused import rounded_parts
from speechrt_build.checks import relative_error, worst
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.ranges import Ranges
from speechrt_build.cosyvoice.verification import VOCODER_LIMITS
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK, largest_close_share


def audit_vocoder(probes: Probes) -> list[str]:
    """Returns the FP16 sites: those with headroom, less any that take the audio too far from FP32's."""
    plain = probes.fp32.vocoder()
    ranges = Ranges()
    assert isinstance(plain.hift, nn.Module)
    for site, parent, name in rounded_parts(plain.hift):
        for layer in parent.get_submodule(name).modules():
            if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
                ranges.watch_layer(layer, site)

    def audio(vocoder: Vocoder) -> list[Tensor]:
        return [vocoder.feed([vocoder.new_state()], [mel], [True])[0] for mel in probes.vocoder_mels]

    expected = audio(plain)

    def error(sites: Iterable[str]) -> float:
        candidate = probes.candidate(FP32.lowered(sites)).vocoder()
        largest = worst(list(map(relative_error, audio(candidate), expected)))
        return math.inf if math.isnan(largest) else largest

    def is_close(sites: Iterable[str]) -> bool:
        return error(sites) <= BUDGET * VOCODER_LIMITS["fp16"]

    sites = [site for site, peak in ranges.peaks.items() if peak <= MAX_FP16_PEAK]
    return sites if is_close(sites) else largest_close_share(sorted(sites, key=lambda site: error([site])), is_close)
