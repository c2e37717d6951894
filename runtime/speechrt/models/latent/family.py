"""Builds the `ModelFamily` of a family with a diffusion head, from its model class and its front end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.memory_plan import MemoryNeeds, MemoryPlan
from speechrt.kv_cache.slot_cache import cache_dtype
from speechrt.layers.kernels.selection import TWINS, kernels_for
from speechrt.layers.linear_factory import linear_factory
from speechrt.models.context import StageContext
from speechrt.models.latent.bench import bench_work
from speechrt.models.latent.decoder_stage import DecoderStage
from speechrt.models.latent.generator_stage import GeneratorStage
from speechrt.models.latent.model import LatentModel
from speechrt.models.latent.weights import WEIGHTS_FILE
from speechrt.models.spec import ModelFamily
from speechrt.pipeline.capabilities import Capabilities
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.request import Request

#: This covers the graphs' pools, a prefill of the longest batch and the decoder's largest call, at the published sizes.
_WORKSPACE_BYTES = 2 << 30


def latent_family(
    model_class: type[LatentModel],
    capabilities: Capabilities,
    frontend: Callable[[ModelFolder], FrontendStage],
    bench_request: Callable[[ModelFolder, float, float, int], Request],
    network_revisions: Mapping[str, int],
) -> ModelFamily:
    """Returns a family whose stages are the shared generator and decoder, both running `model_class`."""

    def generator(context: StageContext, memory: MemoryPlan) -> GeneratorStage:
        return GeneratorStage(load_latent_model(model_class, context), memory, uses_graphs(context))

    def decoder(context: StageContext, memory: MemoryPlan) -> DecoderStage:
        return DecoderStage(load_latent_model(model_class, context), uses_graphs(context))

    return ModelFamily(
        capabilities=capabilities,
        frontend=frontend,
        stages={"generator": generator, "decoder": decoder},
        tokens_per_second=lambda model: model_class(model, torch.device("cpu")).step_shape.per_second,
        memory_needs=partial(_memory_needs, model_class),
        network_revisions=network_revisions,
        bench_request=bench_request,
        bench_work=partial(bench_work, model_class),
    )


def load_latent_model(model_class: type[LatentModel], context: StageContext) -> LatentModel:
    """Returns the model with the precision and the engines that its manifest records."""
    manifest = context.manifest
    return model_class(
        context.model,
        context.device,
        context.options,
        make_linear=linear_factory(manifest.fp16_sites, manifest.int8_sites, manifest.bf16_sites),
        runner=context.runner,
        kernels=TWINS if context.options.eager else kernels_for(context.device),
        cache_dtype=cache_dtype(manifest.fp16_sites),
    )


def uses_graphs(context: StageContext) -> bool:
    """Returns whether steps replay CUDA graphs. ONNX Runtime waits for the device, which a graph cannot do."""
    return not context.options.eager and context.manifest.backend != "onnx"


def _memory_needs(model_class: type[LatentModel], context: StageContext) -> MemoryNeeds:
    """Returns the device memory that the model needs. The text embeddings are left out, as they stay on the host."""
    fp16_sites = set(context.manifest.fp16_sites)
    weights = sum(
        tensor.numel() * (2 if name.removesuffix(".weight") in fp16_sites else 4)
        for name, tensor in context.model.tensors(WEIGHTS_FILE, "").items()
        if name != "loop.text"
    )
    slot = load_latent_model(model_class, context).slot_shape.nbytes
    return MemoryNeeds(weights, _WORKSPACE_BYTES, slot, has_flow_cache=False)
