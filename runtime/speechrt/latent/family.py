"""What shared code asks of a family's `stages` and `bench_work`, from its loop and its front end."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.devices import default_cache_bytes
from speechrt.backends.graphs import Recorder, recorder_for
from speechrt.backends.int8 import int8_product
from speechrt.backends.products import Narrowed, Product, ProductMaker, float_product, has_bf16_kernels
from speechrt.deployment import Deployment
from speechrt.frontend import Frontend
from speechrt.latent.decoder import DecoderStage
from speechrt.latent.generator import GeneratorStage
from speechrt.latent.loop import Loop
from speechrt.model_folder import ModelFolder
from speechrt.stage import Stage


def products(fp16: Collection[str] = (), int8: Collection[str] = (), bf16: Collection[str] = ()) -> ProductMaker:
    """By the names of those that are not FP32."""

    def make(site: str, weight: Tensor, bias: Tensor | None) -> Product:
        if site in fp16 or (site in bf16 and has_bf16_kernels()):
            return Narrowed(torch.float16 if site in fp16 else torch.bfloat16, weight, bias)
        return int8_product(site, weight, bias) if site in int8 else float_product(weight, bias)

    return make


@dataclass(frozen=True)
class Family:
    loop: type[Loop]
    frontend: Callable[[ModelFolder], Frontend]

    @property
    def stages(self) -> dict[str, Callable[[Deployment], Stage[Any]]]:
        return {
            "frontend": lambda deployment: self.frontend(deployment.model),
            "generator": self._generator,
            "decoder": lambda deployment: DecoderStage(self.loop_of(deployment), partial(_recorder, deployment)),
        }

    def tokens_per_second(self, model: ModelFolder) -> float:
        return self.loop(model, torch.device("cpu")).geometry.per_second

    def loop_of(self, deployment: Deployment) -> Loop:
        manifest, runner = deployment.manifest, partial(deployment.runner, is_graphed=True)
        make = products(manifest.fp16_sites, manifest.int8_sites, manifest.bf16_sites)
        return self.loop(deployment.model, deployment.device, make, runner, deployment.steps, deployment.guidance)

    def _generator(self, deployment: Deployment) -> GeneratorStage:
        budget = default_cache_bytes(deployment.device) if deployment.cache_bytes is None else deployment.cache_bytes
        return GeneratorStage(self.loop_of(deployment), partial(_recorder, deployment), budget)


def _recorder(deployment: Deployment) -> Recorder | None:
    """ONNX Runtime waits for the device, which a graph cannot."""
    return None if deployment.eager or deployment.manifest.backend == "onnx" else recorder_for(deployment.device)
