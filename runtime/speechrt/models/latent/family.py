"""What shared code asks of a family's `stages` and `bench_work`, from its loop and its front end."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speechrt.deployment import Deployment
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.memory_plan import MemoryNeeds
from speechrt.kv_cache.slot_cache import cache_dtype
from speechrt.layers.kernels.selection import TWINS, kernels_for
from speechrt.layers.linear import HalfLinear, Linear, LinearFactory, float_linear, has_bf16_kernels
from speechrt.layers.linear_int8 import int8_linear
from speechrt.models.latent.decoder_stage import DecoderStage
from speechrt.models.latent.generator_stage import GeneratorStage
from speechrt.models.latent.model import LatentModel
from speechrt.models.latent.weights import WEIGHTS_FILE
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.pipeline.stage import Stage

#: The graphs' pools, a prefill of the longest batch, and the decoder's largest call, at the published sizes.
_WORKSPACE_BYTES = 2 << 30


def products(fp16: Collection[str] = (), int8: Collection[str] = (), bf16: Collection[str] = ()) -> LinearFactory:
    """By the names of those that are not FP32."""

    def make(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
        if site in fp16 or (site in bf16 and has_bf16_kernels()):
            return HalfLinear(torch.float16 if site in fp16 else torch.bfloat16, weight, bias)
        return int8_linear(site, weight, bias) if site in int8 else float_linear(weight, bias)

    return make


@dataclass(frozen=True)
class LatentFamily:
    latent_model: type[LatentModel]
    frontend: Callable[[ModelFolder], FrontendStage]

    @property
    def stages(self) -> dict[str, Callable[[Deployment], Stage[Any]]]:
        return {
            "frontend": lambda deployment: self.frontend(deployment.model),
            "generator": self._generator,
            "decoder": lambda deployment: DecoderStage(self.latent_model_of(deployment), uses_graphs(deployment)),
        }

    def tokens_per_second(self, model: ModelFolder) -> float:
        return self.latent_model(model, torch.device("cpu")).step_shape.per_second

    def latent_model_of(self, deployment: Deployment) -> LatentModel:
        manifest, runner = deployment.manifest, partial(deployment.runner, is_graphed=True)
        make = products(manifest.fp16_sites, manifest.int8_sites, manifest.bf16_sites)
        kernels = TWINS if deployment.eager else kernels_for(deployment.device)
        solver = deployment.steps, deployment.guidance
        dtype = cache_dtype(manifest.fp16_sites)
        return self.latent_model(deployment.model, deployment.device, make, runner, *solver, kernels, dtype)

    def memory_needs(self, deployment: Deployment) -> MemoryNeeds:
        """The table of text embeddings stays on the host."""
        tensors, fp16_sites = deployment.model.tensors(WEIGHTS_FILE, ""), set(deployment.manifest.fp16_sites)
        weights = sum(
            tensor.numel() * (2 if name.removesuffix(".weight") in fp16_sites else 4)
            for name, tensor in tensors.items()
            if name != "loop.text"
        )
        return MemoryNeeds(
            weights, _WORKSPACE_BYTES, self.latent_model_of(deployment).slot_shape.nbytes, has_flow_cache=False
        )

    def _generator(self, deployment: Deployment) -> GeneratorStage:
        return GeneratorStage(self.latent_model_of(deployment), deployment.memory_plan(), uses_graphs(deployment))


def uses_graphs(deployment: Deployment) -> bool:
    """ONNX Runtime waits for the device, which a graph cannot."""
    return not deployment.eager and deployment.manifest.backend != "onnx"
