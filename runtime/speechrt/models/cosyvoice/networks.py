"""The networks that differ between CosyVoice2 and CosyVoice3, chosen by a model's config."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import FlowConfig, VocoderConfig
from speechrt.models.cosyvoice.flow.conformer import Conformer
from speechrt.models.cosyvoice.flow.dit import Dit, DitTimeEmbedding
from speechrt.models.cosyvoice.flow.encoder import FlowEncoder
from speechrt.models.cosyvoice.flow.estimator import Estimator, TimeEmbedding
from speechrt.models.cosyvoice.flow.unet import Unet, UnetTimeEmbedding
from speechrt.models.cosyvoice.vocoder.hift import CentredHift, Hift


def encoder(config: FlowConfig) -> FlowEncoder:
    return Conformer(config) if config.conformer else FlowEncoder(config)


def time_embedding(config: FlowConfig) -> TimeEmbedding:
    return UnetTimeEmbedding(config) if config.unet_levels else DitTimeEmbedding(config)


def estimator(config: FlowConfig) -> Estimator:
    return Unet(config) if config.unet_levels else Dit(config)


def hift(config: VocoderConfig) -> Hift | CentredHift:
    return Hift(config) if config.is_causal else CentredHift(config)
