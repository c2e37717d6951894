"""Exports the head and the decoder as ONNX files, and builds TensorRT plans from those."""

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
from speechrt_build.tensorrt.plan_builder import PlanBuilder, shape_ranges

#: Each of these is the minimum, optimum and maximum of one dynamic size.
HEAD_ROWS = (2, 8, 2 * generator_stage.MAX_BATCH)
DECODER_ROWS = (1, 4, decoder_stage.MAX_BATCH)
DECODER_STEPS = (1, 1, decoder_stage.MAX_STEPS)
_EXAMPLE_SIZE = 3


class _Traced(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network

    def forward(self, *inputs: Tensor) -> Any:
        return self._network(*inputs)


def export(
    model_class: type[LatentModel], model: ModelFolder, name: str, fp16_sites: Collection[str], path: Path
) -> None:
    """Writes one network as ONNX. FP16 layers have explicit casts around them, which a strongly typed network keeps."""

    def make_linear(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
        return HalfLinear(torch.float16, weight, bias, is_traced=True) if site in fp16_sites else Linear(weight, bias)

    latent_model = model_class(model, torch.device("cpu"), make_linear=make_linear)
    examples = {}
    for input_name, shape in _shapes(latent_model, name, rows=_EXAMPLE_SIZE, steps=_EXAMPLE_SIZE).items():
        example = torch.full(shape, _EXAMPLE_SIZE) if input_name == "steps" else torch.zeros(shape)
        examples[input_name] = example, range(max(1, len(shape) - 1))
    outputs = [HEAD_OUTPUT] if name == HEAD else DECODER_OUTPUTS
    export_onnx(_Traced(latent_model.in_torch(name)), examples, outputs, path)


def build_plan(latent_model: LatentModel, name: str, onnx: Path, recipe: Recipe, plan: Path) -> None:
    builder = PlanBuilder(recipe.runtime)
    builder.parse(onnx)
    sizes = zip(HEAD_ROWS if name == HEAD else DECODER_ROWS, DECODER_STEPS, strict=True)
    bounds = [_shapes(latent_model, name, rows, steps) for rows, steps in sizes]
    builder.build(plan, [shape_ranges(bounds)], recipe.rtx_target)


def _shapes(latent_model: LatentModel, name: str, rows: int, steps: int) -> dict[str, tuple[int, ...]]:
    width = latent_model.step_shape.width
    if name == HEAD:
        return dict(zip(HEAD_INPUTS, [(rows, width), (rows, latent_model.step_shape.condition)], strict=True))
    return dict(zip(DECODER_INPUTS, [(rows, steps, width), (rows,), (rows, latent_model.tail_size)], strict=True))
