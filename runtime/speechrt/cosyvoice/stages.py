"""The family's stages, in pipeline order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from speechrt.backends.devices import default_cache_bytes
from speechrt.cosyvoice.config import Config
from speechrt.cosyvoice.flow_stage import FlowStage
from speechrt.cosyvoice.frontend_stage import ABILITIES, FrontendStage
from speechrt.cosyvoice.llm_stage import LlmStage
from speechrt.cosyvoice.parts import Parts
from speechrt.cosyvoice.precision import Precision
from speechrt.cosyvoice.vocoder_stage import VocoderStage
from speechrt.deployment import Deployment
from speechrt.model_folder import ModelFolder
from speechrt.stage import Stage

__all__ = ["ABILITIES", "NETWORK_REVISIONS", "STAGES", "parts_of", "tokens_per_second"]

#: Raise a backend's when its compiled networks' tensors or arithmetic change, so that older engines are built again.
NETWORK_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 2}


def tokens_per_second(model: ModelFolder) -> float:
    return Config.from_dict(model.config).tokens_per_second


def parts_of(deployment: Deployment) -> Parts:
    return Parts(
        deployment.model,
        deployment.device,
        Precision(frozenset(deployment.manifest.fp16_sites), frozenset(deployment.manifest.int8_sites)),
        deployment.runner,
        deployment.llm_engine,
        eager=deployment.eager,
        steps=deployment.steps,
        guidance=deployment.guidance,
        sampling=deployment.sampling,
        draft=deployment.draft,
    )


def _frontend(deployment: Deployment) -> FrontendStage:
    return FrontendStage(deployment.model, Config.from_dict(deployment.model.config))


def _llm(deployment: Deployment) -> LlmStage:
    parts = parts_of(deployment)
    return LlmStage(parts.decoder(), parts.config)


def _flow(deployment: Deployment) -> FlowStage:
    parts, budget = parts_of(deployment), deployment.cache_bytes
    solver = parts.flow_solver(default_cache_bytes(parts.device) if budget is None else budget)
    return FlowStage(parts.flow_encoder(), solver, parts.config.tokens_per_second)


def _vocoder(deployment: Deployment) -> VocoderStage:
    parts = parts_of(deployment)
    return VocoderStage(parts.vocoder(), deployment.sample_rate, parts.config.flow.block_frames)


STAGES: dict[str, Callable[[Deployment], Stage[Any]]] = {
    "frontend": _frontend,
    "llm": _llm,
    "flow": _flow,
    "vocoder": _vocoder,
}
