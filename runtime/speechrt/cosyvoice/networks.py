"""The networks that differ between CosyVoice2 and CosyVoice3, chosen by a model's config."""

from __future__ import annotations

from speechrt.cosyvoice.config import FlowConfig, VocoderConfig
from speechrt.cosyvoice.conformer import Conformer
from speechrt.cosyvoice.dit import Dit, DitTiming
from speechrt.cosyvoice.estimator import Estimator, Timing
from speechrt.cosyvoice.flow_encoder import FlowEncoder
from speechrt.cosyvoice.hift import CentredHift, Hift
from speechrt.cosyvoice.unet import Unet, UnetTiming


def encoder(config: FlowConfig) -> FlowEncoder:
    return Conformer(config) if config.conformer else FlowEncoder(config)


def timing(config: FlowConfig) -> Timing:
    return UnetTiming(config) if config.unet_levels else DitTiming(config)


def estimator(config: FlowConfig) -> Estimator:
    return Unet(config) if config.unet_levels else Dit(config)


def hift(config: VocoderConfig) -> Hift | CentredHift:
    return Hift(config) if config.is_causal else CentredHift(config)
