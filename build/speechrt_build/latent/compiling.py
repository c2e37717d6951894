"""The head and the decoder as ONNX files, and those as TensorRT plans."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speechrt.formats.model_folder import ModelFolder
from speechrt.layers.linear import HalfLinear, Linear
from speechrt.models.latent import decoder_stage, generator_stage
from speechrt.models.latent.model import (
    DECODER_INPUTS,
    DECODER_OUTPUTS,
    HEAD,
    HEAD_INPUTS,
    HEAD_OUTPUT,
    LatentModel,
    Network,
)
from speechrt_build.onnx_export import export_onnx
from speechrt_build.recipe import Recipe
from speechrt_build.tensorrt.plan_builder import PlanBuilder

#: Least, usual and most.
HEAD_ROWS, DECODER_ROWS, DECODER_STEPS = (
    (2, 8, 2 * generator_stage.MAX_BATCH),
    (1, 4, decoder_stage.MAX_BATCH),
    (1, 1, decoder_stage.MAX_STEPS),
)
_EXAMPLE = 3


class _Traced(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network

    def forward(self, *inputs: Tensor) -> Any:
        return self._network(*inputs)


def export(kind: type[LatentModel], model: ModelFolder, name: str, fp16_sites: Collection[str], path: Path) -> None:
    """Its types are explicit casts around the products, which a strongly typed network keeps."""

    def make(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
        return HalfLinear(torch.float16, weight, bias, is_traced=True) if site in fp16_sites else Linear(weight, bias)

    latent_model = kind(model, torch.device("cpu"), make_linear=make)
    examples = {
        own: (torch.full(shape, _EXAMPLE) if own == "steps" else torch.zeros(shape), range(max(1, len(shape) - 1)))
        for own, shape in _shapes(latent_model, name, _EXAMPLE, _EXAMPLE).items()
    }
    export_onnx(
        _Traced(latent_model.in_torch(name)), examples, [HEAD_OUTPUT] if name == HEAD else DECODER_OUTPUTS, path
    )


def build_plan(latent_model: LatentModel, name: str, onnx: Path, recipe: Recipe, plan: Path) -> None:
    builder = PlanBuilder(recipe.runtime)
    builder.parse(onnx)
    sizes = zip(HEAD_ROWS if name == HEAD else DECODER_ROWS, DECODER_STEPS, strict=True)
    bounds = [_shapes(latent_model, name, rows, steps) for rows, steps in sizes]
    builder.build(plan, [{own: [shapes[own] for shapes in bounds] for own in bounds[0]}], recipe.rtx_target)


def _shapes(latent_model: LatentModel, name: str, rows: int, steps: int) -> dict[str, tuple[int, ...]]:
    width = latent_model.step_shape.width
    if name == HEAD:
        return dict(zip(HEAD_INPUTS, [(rows, width), (rows, latent_model.step_shape.condition)], strict=True))
    return dict(zip(DECODER_INPUTS, [(rows, steps, width), (rows,), (rows, latent_model.tail_size)], strict=True))
