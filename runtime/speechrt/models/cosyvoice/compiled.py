"""Compiled networks behind the signatures of the PyTorch ones, and the tensor names that builders must use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from speechrt.backends.runner import Runner
from speechrt.backends.tensorrt_plugin import attending_with
from speechrt.models.cosyvoice.config import FlowConfig, LlmConfig, VocoderConfig
from speechrt.models.cosyvoice.flow.estimator import EstimatorInputs, FlowAttention, FusedFlowAttention

LLM_INPUTS = ("embeds", "positions", "mask", "last", "past")
LLM_OUTPUTS = ("logits", "new")
HIFT_INPUTS = ("mel", "source", "frames", "is_first", "tails")
HIFT_OUTPUTS = ("samples", "next_tails")
PAGED_ESTIMATOR_INPUTS = ("x", "context", "modulation", "tails")
ESTIMATOR_OUTPUTS = ("velocity", "signals")

NetworkConfig = TypeVar("NetworkConfig")


def estimator_inputs(config: FlowConfig) -> list[str]:
    return [name for name in EstimatorInputs._fields if not (config.unet_levels and name in ("cos", "sin"))]


def hift_inputs(config: VocoderConfig) -> tuple[str, ...]:
    return HIFT_INPUTS if config.is_causal else HIFT_INPUTS[:2]


def cache_names(age: str, layer: int) -> tuple[str, str]:
    """Returns the tensor names of a layer's "past" or "new" keys and values.

    Each layer has separate tensors, because a stack of all layers could pass TensorRT's limit on a tensor's size.
    """
    return f"{age}_keys_{layer}", f"{age}_values_{layer}"


@dataclass(eq=False)
class _CompiledNetwork(Generic[NetworkConfig]):
    """A runner, and the config from which a call sizes the outputs that the runner fills."""

    runner: Runner
    config: NetworkConfig


class CompiledLlm(_CompiledNetwork[LlmConfig]):
    """A compiled `Qwen2`, as an `LlmNetwork`."""

    def __call__(
        self, embeds: Tensor, positions: Tensor, mask: Tensor, last: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, tokens = positions.shape
        logits = past.new_empty(rows, self.config.speech_vocab)
        new = past.new_empty(len(past), rows, tokens, past.shape[3])
        inputs = dict(zip(LLM_INPUTS, (embeds, positions, mask, last, past), strict=True))
        self.runner.run(inputs, dict(zip(LLM_OUTPUTS, (logits, new), strict=True)))
        return logits, new


class CompiledEstimator(_CompiledNetwork[FlowConfig]):
    """A compiled `Estimator`. It takes a copy of every layer's past keys and values, and stores the new ones after."""

    def __call__(self, inputs: EstimatorInputs, attention: FlowAttention) -> tuple[Tensor, Tensor]:
        config = self.config
        rows, frames = inputs.x.shape[:2]
        feed = {name: getattr(inputs, name) for name in estimator_inputs(config)}
        outputs = _estimator_outputs(config, inputs)
        for layer in range(config.depth):
            names = cache_names("past", layer), cache_names("new", layer)
            for past_name, new_name, past in zip(*names, attention.read(layer), strict=True):
                feed[past_name] = past
                outputs[new_name] = past.new_empty(rows, config.heads, frames, config.head_dim)
        self.runner.run(feed, outputs)
        for layer in range(config.depth):
            attention.write(layer, *(outputs[name] for name in cache_names("new", layer)))
        return outputs["velocity"], outputs["signals"]


class CompiledPagedEstimator(_CompiledNetwork[FlowConfig]):
    """A compiled `Estimator` whose plan calls back for each layer's attention, so that no history enters it."""

    def __call__(self, inputs: EstimatorInputs, attention: FusedFlowAttention) -> tuple[Tensor, Tensor]:
        config = self.config
        # A plan that was given only some of the rows fails to take this shape.
        by_head = (*inputs.x.shape[:2], config.heads, config.head_dim)
        rotary = None if config.unet_levels else (inputs.cos, inputs.sin)

        def attend(layer: int, qk: Tensor, values: Tensor, out: Tensor) -> None:
            qk = qk.view(*by_head[:2], 2, *by_head[2:])
            attention.rotate_and_attend(layer, qk, values.view(by_head), rotary, inputs.mask, out)

        outputs = _estimator_outputs(config, inputs)
        with attending_with(attend, inputs.x.device):
            self.runner.run({name: getattr(inputs, name) for name in PAGED_ESTIMATOR_INPUTS}, outputs)
        return outputs["velocity"], outputs["signals"]


def _estimator_outputs(config: FlowConfig, inputs: EstimatorInputs) -> dict[str, Tensor]:
    widths = zip(ESTIMATOR_OUTPUTS, (config.mel_bins, config.signal_width), strict=True)
    return {name: inputs.x.new_empty(*inputs.x.shape[:2], width) for name, width in widths}


class CompiledHift(_CompiledNetwork[VocoderConfig]):
    """A compiled `Hift`, as a `HiftNetwork`."""

    def __call__(
        self, mel: Tensor, source: Tensor, frames: Tensor, is_first: Tensor, tails: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = source.new_empty(len(source), source.shape[1] - self.config.fft_size // 2), torch.empty_like(tails)
        inputs = dict(zip(HIFT_INPUTS, (mel, source, frames, is_first, tails), strict=True))
        self.runner.run(inputs, dict(zip(HIFT_OUTPUTS, outputs, strict=True)))
        return outputs


class CompiledCentredHift(_CompiledNetwork[VocoderConfig]):
    """A compiled `CentredHift`, as a `CentredHiftNetwork`."""

    def __call__(self, mel: Tensor, source: Tensor) -> tuple[Tensor]:
        samples = source.new_empty(len(source), source.shape[1] - self.config.fft_size)
        self.runner.run(dict(zip(hift_inputs(self.config), (mel, source), strict=True)), {HIFT_OUTPUTS[0]: samples})
        return (samples,)
