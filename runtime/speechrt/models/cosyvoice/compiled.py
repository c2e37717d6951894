"""Compiled networks behind the signatures of the PyTorch ones, and the tensor names that builders must use."""

from __future__ import annotations

import torch
from torch import Tensor

from speechrt.backends.runner import Runner
from speechrt.models.cosyvoice.config import FlowConfig, LlmConfig, VocoderConfig
from speechrt.models.cosyvoice.flow.estimator import EstimatorInputs, FlowAttention

LLM_INPUTS = ("embeds", "positions", "mask", "last", "past")
LLM_OUTPUTS = ("logits", "new")
HIFT_INPUTS = ("mel", "source", "frames", "is_first", "tails")
HIFT_OUTPUTS = ("samples", "next_tails")
ESTIMATOR_OUTPUTS = ("velocity", "signals")


def estimator_inputs(config: FlowConfig) -> list[str]:
    return [name for name in EstimatorInputs._fields if not (config.unet_levels and name in ("cos", "sin"))]


def hift_inputs(config: VocoderConfig) -> tuple[str, ...]:
    return HIFT_INPUTS if config.is_causal else HIFT_INPUTS[:2]


def cache_names(age: str, layer: int) -> tuple[str, str]:
    """Each layer has tensors of its own: all of them stacked could pass TensorRT's limit on a tensor's size."""
    return f"{age}_keys_{layer}", f"{age}_values_{layer}"


class CompiledLlm:
    def __init__(self, runner: Runner, config: LlmConfig) -> None:
        self._runner, self._config = runner, config

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor, last: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, tokens = positions.shape
        outputs = (
            past.new_empty(rows, self._config.speech_vocab),
            past.new_empty(len(past), rows, tokens, past.shape[3]),
        )
        inputs = dict(zip(LLM_INPUTS, (embeds, positions, mask, last, past), strict=True))
        self._runner.run(inputs, dict(zip(LLM_OUTPUTS, outputs, strict=True)))
        return outputs


class CompiledEstimator:
    def __init__(self, runner: Runner, config: FlowConfig) -> None:
        self._runner, self._config = runner, config

    def __call__(self, inputs: EstimatorInputs, history: FlowAttention) -> tuple[Tensor, Tensor]:
        config, shape = self._config, inputs.x.shape[:2]
        results = inputs.x.new_empty(*shape, config.mel_bins), inputs.x.new_empty(*shape, config.signal_width)
        feed = {name: getattr(inputs, name) for name in estimator_inputs(config)}
        outputs = dict(zip(ESTIMATOR_OUTPUTS, results, strict=True))
        for layer in range(config.depth):
            for past_name, new_name, past in zip(
                cache_names("past", layer), cache_names("new", layer), history.read(layer), strict=True
            ):
                feed[past_name], outputs[new_name] = (
                    past,
                    past.new_empty(shape[0], config.heads, shape[1], config.head_dim),
                )
        self._runner.run(feed, outputs)
        for layer in range(config.depth):
            history.write(layer, *(outputs[name] for name in cache_names("new", layer)))
        return results


class CompiledHift:
    def __init__(self, runner: Runner, config: VocoderConfig) -> None:
        self._runner, self._config = runner, config

    def __call__(
        self, mel: Tensor, source: Tensor, frames: Tensor, is_first: Tensor, tails: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = source.new_empty(len(source), source.shape[1] - self._config.fft_size // 2), torch.empty_like(tails)
        inputs = dict(zip(HIFT_INPUTS, (mel, source, frames, is_first, tails), strict=True))
        self._runner.run(inputs, dict(zip(HIFT_OUTPUTS, outputs, strict=True)))
        return outputs


class CompiledCentredHift:
    def __init__(self, runner: Runner, config: VocoderConfig) -> None:
        self._runner, self._config = runner, config

    def __call__(self, mel: Tensor, source: Tensor) -> tuple[Tensor]:
        samples = source.new_empty(len(source), source.shape[1] - self._config.fft_size)
        self._runner.run(dict(zip(hift_inputs(self._config), (mel, source), strict=True)), {HIFT_OUTPUTS[0]: samples})
        return (samples,)
