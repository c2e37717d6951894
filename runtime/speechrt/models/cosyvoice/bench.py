"""The work that the benchmark's requests need. Attention and prefill are left out, so it is a lower bound."""

from __future__ import annotations

import math

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from speechrt.backends.cuda_graph import ROW_BUCKETS
from speechrt.deployment import Deployment
from speechrt.llm.model_runner import MAX_BATCH
from speechrt.models.cosyvoice import networks
from speechrt.models.cosyvoice.config import VocoderConfig
from speechrt.models.cosyvoice.family import model_loader
from speechrt.models.cosyvoice.flow import stage as flow_stage
from speechrt.models.cosyvoice.llm.qwen2 import Qwen2
from speechrt.models.cosyvoice.precision import Network
from speechrt.models.spec import StageWork


def work_of(
    deployment: Deployment, seconds: float, prompt_seconds: float, segments: int, streams: int
) -> list[StageWork]:
    """Of the LLM, the flow and the vocoder."""
    parts = model_loader(deployment)
    config, precision = parts.config, deployment.manifest.precision
    flow = config.flow
    tokens, prompt = (round(length * config.tokens_per_second) for length in (seconds, prompt_seconds))
    frames = (prompt - flow.settled_tokens(prompt) + tokens) * flow.frames_per_token
    with torch.device("meta"):
        llm_weights, flow_weights = _weights(Qwen2(config.llm)), _weights(networks.estimator(flow))

    def float_type(network: Network) -> torch.dtype:
        return torch.float16 if parts.precision.has_fp16(network) and deployment.manifest.gpu else torch.float32

    flow_type = torch.int8 if parts.precision.has_int8("estimator") else float_type("estimator")
    llm_type = torch.bfloat16 if deployment.llm_engine else float_type("llm")
    is_quantised = precision in ("int8", "fp8") if deployment.llm_engine else parts.precision.has_int8("llm")
    llm_bytes = llm_weights * (1 if is_quantised else llm_type.itemsize)
    llm_calls = segments * tokens / min(streams, ROW_BUCKETS[-1] if deployment.manifest.gpu else MAX_BATCH)
    flow_calls = segments * flow.steps * math.ceil(frames / flow.block_frames) / min(streams, flow_stage.MAX_BATCH)
    flow_rows = segments * frames * flow.steps * flow.guidance_rows
    return [
        StageWork(2 * llm_weights * segments * tokens, llm_bytes * llm_calls, llm_type),
        StageWork(2 * flow_weights * flow_rows, flow_weights * flow_type.itemsize * flow_calls, flow_type),
        StageWork(segments * _vocoder_flops(config.vocoder, tokens * flow.frames_per_token), 0, float_type("vocoder")),
    ]


def _weights(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters() if parameter.ndim > 1)


def _vocoder_flops(config: VocoderConfig, frames: int) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        mel = torch.empty(1, config.mel_bins, frames + config.lookahead_frames * config.is_causal)
        source = torch.empty(1, frames * config.frame_samples + config.fft_size)
        state = (torch.tensor([frames]), torch.tensor([True]), None) if config.is_causal else ()
        networks.hift(config).to("meta")(mel, source, *state)
    return counter.get_total_flops()
