"""What each backend compiles for this family, and how it is verified."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from speechrt.cosyvoice import flow_stage
from speechrt.cosyvoice.config import FLOW_FILE, MAX_SEGMENT_FRAMES, Config, FlowConfig
from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS
from speechrt.cosyvoice.parts import CACHE_DTYPES, Parts
from speechrt.cosyvoice.stages import parts_of
from speechrt.deployment import Deployment
from speechrt.model_folder import ModelFolder
from speechrt_build.checks import Check
from speechrt_build.cosyvoice.estimator_graph import define_estimator
from speechrt_build.cosyvoice.onnx_networks import export_networks
from speechrt_build.cosyvoice.probes import check_flow, check_llm, check_vocoder
from speechrt_build.recipe import RTX, Recipe
from speechrt_build.tensorrt_evaluator import NetworkEvaluator
from speechrt_build.tensorrt_network import Profile, TensorRTNetwork

#: Raise it when a compiled network's tensors or arithmetic change, so that older engines are built again.
REVISION = 1
_CPU = torch.device("cpu")


def compile_networks(model: ModelFolder, recipe: Recipe, folder: Path) -> tuple[dict[str, Any], Iterable[Check]]:
    """Returns the shape limits, and checks that need no GPU. Those run only if they are read."""
    limits: dict[str, Any] = {"segment_frames": MAX_SEGMENT_FRAMES}
    if recipe.backend == "onnx":
        export_networks(Parts(model, _CPU), folder)
    if recipe.backend != "tensorrt":
        return limits, ()
    network = estimator_network(model, recipe.library, recipe.precision)
    profiles = estimator_profiles(Config.from_dict(model.config).flow)
    network.build(folder / "estimator.plan", profiles, recipe.target if recipe.library == RTX else None)
    evaluated = Parts(model, _CPU, recipe.precision, lambda name: NetworkEvaluator(network))
    return limits | {"estimator_profiles": profiles}, check_flow(evaluated, Parts(model, _CPU))


def verify(deployment: Deployment) -> Iterator[Check]:
    for check in (check_llm, check_flow, check_vocoder):
        yield from check(parts_of(deployment), Parts(deployment.model, deployment.device))


def estimator_network(model: ModelFolder, library: str, precision: str) -> TensorRTNetwork:
    network, weights = TensorRTNetwork(library), model.tensors(FLOW_FILE, "estimator.")
    define_estimator(network, Config.from_dict(model.config).flow, weights, CACHE_DTYPES[precision])
    return network


def estimator_profiles(config: FlowConfig) -> list[Profile]:
    """Attention's memory is rows * frames * slots, so no one profile allows the most of all three."""
    block, limit = config.block_frames, MAX_SEGMENT_FRAMES

    def profile(requests: int, frames: tuple[int, int], past: tuple[int, int]) -> Profile:
        return {
            "rows": (GUIDANCE_ROWS, GUIDANCE_ROWS * min(requests, 4), GUIDANCE_ROWS * requests),
            "frames": (1, *frames),
            "past": (block, *past),
            "slots": (block + 1, past[0] + frames[0], past[1] + frames[1]),
        }

    return [
        profile(flow_stage.MAX_BATCH, frames=(block, 2 * block), past=(8 * block, limit)),  # streams
        profile(4, frames=(500, 1000), past=(block, block)),  # prompts, and whole sentences
        profile(1, frames=(1500, limit), past=(block, limit)),  # long segments, and recomputation
    ]
