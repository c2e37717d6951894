"""The networks that differ between CosyVoice2 and CosyVoice3, chosen by a model's config."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import FlowConfig, VocoderConfig
from speechrt.models.cosyvoice.flow.conformer import Conformer
from speechrt.models.cosyvoice.flow.dit import Dit, DitTiming
from speechrt.models.cosyvoice.flow.encoder import FlowEncoder
from speechrt.models.cosyvoice.flow.estimator import Estimator, Timing
from speechrt.models.cosyvoice.flow.unet import Unet, UnetTiming
from speechrt.models.cosyvoice.vocoder.hift import CentredHift, Hift


def encoder(config: FlowConfig) -> FlowEncoder:
    return Conformer(config) if config.conformer else FlowEncoder(config)


def timing(config: FlowConfig) -> Timing:
    return UnetTiming(config) if config.unet_levels else DitTiming(config)


def estimator(config: FlowConfig) -> Estimator:
    return Unet(config) if config.unet_levels else Dit(config)


def hift(config: VocoderConfig) -> Hift | CentredHift:
    return Hift(config) if config.is_causal else CentredHift(config)
