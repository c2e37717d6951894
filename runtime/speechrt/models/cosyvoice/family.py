"""The family's stages, in pipeline order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from speechrt.deployment import Deployment
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.memory_plan import MemoryNeeds
from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.flow.stage import FlowStage
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend
from speechrt.models.cosyvoice.llm.stage import LlmStage
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.memory import needs_of
from speechrt.models.cosyvoice.precision import Precision
from speechrt.models.cosyvoice.vocoder.stage import VocoderStage
from speechrt.pipeline.stage import Stage

__all__ = ["ABILITIES", "NETWORK_REVISIONS", "STAGES", "memory_needs", "parts_of", "tokens_per_second"]

#: Raise a backend's when its compiled networks' tensors or arithmetic change, so that older engines are built again.
NETWORK_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 2}


def tokens_per_second(model: ModelFolder) -> float:
    return Config.from_dict(model.config).tokens_per_second


def model_loader(deployment: Deployment) -> ModelLoader:
    return ModelLoader(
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
        kv_slots=deployment.memory.kv_slots if deployment.memory else None,
    )


def memory_needs(deployment: Deployment) -> MemoryNeeds:
    return needs_of(deployment, model_loader(deployment))


def _frontend(deployment: Deployment) -> CosyVoiceFrontend:
    return CosyVoiceFrontend(deployment.model, Config.from_dict(deployment.model.config))


def _llm(deployment: Deployment) -> LlmStage:
    parts = model_loader(deployment)
    return LlmStage(parts.decoder(), parts.config)


def _flow(deployment: Deployment) -> FlowStage:
    parts = model_loader(deployment)
    solver = parts.flow_solver(deployment.memory_plan().cache_bytes)
    return FlowStage(parts.flow_encoder(), solver, parts.config.tokens_per_second)


def _vocoder(deployment: Deployment) -> VocoderStage:
    return VocoderStage(model_loader(deployment).vocoder(), deployment.sample_rate)


STAGES: dict[str, Callable[[Deployment], Stage[Any]]] = {
    "frontend": _frontend,
    "llm": _llm,
    "flow": _flow,
    "vocoder": _vocoder,
}
