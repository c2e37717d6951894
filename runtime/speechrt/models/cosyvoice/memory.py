"""Estimates the GPU memory of CosyVoice's stages from the model's sizes. The tests check it at full size."""

from __future__ import annotations

import math

import torch
from torch import nn

from speechrt.kv_cache.memory_plan import MemoryNeeds
from speechrt.llm.model_runner import MAX_BATCH, MAX_BATCH_TOKENS
from speechrt.llm.trtllm_decoder import MAX_ENGINE_BATCH
from speechrt.models.context import StageContext
from speechrt.models.cosyvoice import networks
from speechrt.models.cosyvoice.config import MAX_SEGMENT_FRAMES, SPEAKER_ENCODER_FILE, SPEECH_TOKENIZER_FILE, Config
from speechrt.models.cosyvoice.flow.cache import block_bytes
from speechrt.models.cosyvoice.flow.solver import MAX_GATHERED_BLOCKS
from speechrt.models.cosyvoice.llm.qwen2 import Qwen2
from speechrt.models.cosyvoice.loader import model_loader

#: This many FP32 signals of a network's widest layer are alive at once, in the graphs' pool and in an eager call.
_LIVE_SIGNALS = 12
#: TensorRT-LLM's executor keeps a graph for each batch size. Its source gives this as the most that one takes.
_EXECUTOR_GRAPH_BYTES = 10 << 20


def memory_needs(context: StageContext) -> MemoryNeeds:
    """Returns the estimate. Weights count as FP32, which they are while they load and wherever the audit promoted."""
    loader = model_loader(context)
    config = loader.config
    with torch.device("meta"):
        modules: list[nn.Module] = [Qwen2(config.llm), networks.hift(config.vocoder)]
        modules += [networks.encoder(config.flow), networks.estimator(config.flow)]
    weights = 4 * sum(parameter.numel() for module in modules for parameter in module.parameters())
    # The voice encoders run on the GPU where ONNX Runtime can.
    weights += sum(context.model.files.get(name, 0) for name in (SPEECH_TOKENIZER_FILE, SPEAKER_ENCODER_FILE))

    workspace = 4 * _LIVE_SIGNALS * _signal_elements(config)
    # A compiled estimator takes a copy of every layer's past keys and values. Without the attention kernel, the PyTorch
    # one copies one layer's.
    copied_layers = 1 if context.manifest.backend == "torch" else config.flow.depth
    layer_bytes = block_bytes(config.flow, loader.precision) // (config.flow.steps * config.flow.depth)
    workspace += MAX_GATHERED_BLOCKS * copied_layers * layer_bytes
    slot = loader.slot_shape().nbytes
    if context.llm_engine:
        workspace += min(context.options.max_requests, MAX_ENGINE_BATCH) * _EXECUTOR_GRAPH_BYTES
    if context.options.draft or context.manifest.backend != "onnx":
        return MemoryNeeds(weights, workspace, slot, has_flow_cache=True)
    return MemoryNeeds(weights, workspace + MAX_BATCH * slot, 0, has_flow_cache=True)


def _signal_elements(config: Config) -> int:
    """Adds up the widest signal of each stage's largest call."""
    llm, flow, vocoder = config.llm, config.flow, config.vocoder
    rates = vocoder.upsample_rates
    per_frame = max(math.prod(rates[: level + 1]) * (vocoder.channels >> (level + 1)) for level in range(len(rates)))
    per_frame = max(per_frame, vocoder.frame_samples * vocoder.harmonics)
    llm_elements = MAX_BATCH_TOKENS * llm.intermediate // 2
    return llm_elements + MAX_SEGMENT_FRAMES * (flow.guidance_rows * flow.ff_dim + per_frame)
