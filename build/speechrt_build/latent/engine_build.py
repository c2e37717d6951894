"""Audits, compiles and verifies the engines of a latent family."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.devices import device_for
from speechrt.backends.onnx_runner import OnnxRunner
from speechrt.deployment import Deployment
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.slot_cache import CACHE_SITE, cache_dtype
from speechrt.layers.kernels.selection import kernels_for
from speechrt.layers.linear import HalfLinear, Linear, LinearFactory, has_bf16_kernels
from speechrt.layers.linear_factory import linear_factory
from speechrt.layers.linear_int8 import int8_linear
from speechrt.models.latent.family import load_latent_model, uses_graphs
from speechrt.models.latent.model import DECODER, HEAD, LatentModel
from speechrt_build import linear_trials
from speechrt_build.checks import Check
from speechrt_build.latent import compiling
from speechrt_build.latent.probes import Probes
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK, LinearTrial, closest_share, trial_factory
from speechrt_build.recipe import QUANTISED, NotOffered, Recipe
from speechrt_build.report import Report
from speechrt_build.spec import CompileResult

log = logging.getLogger(__name__)

#: For each precision, these are the limits on the relative L2 of an LLM and of any other network.
_LIMITS = {"fp32": (1e-3, 1e-3), "mixed": (2e-2, 2e-2), "int8": (1e-1, 5e-2)}
_PROBE_STEPS = {"cuda": 48, "cpu": 4}
_RESULT_NAMES = {HEAD: "latents", DECODER: "audio"}
#: For each narrower type, this makes a linear layer in that type.
_ROUNDED: dict[str, LinearFactory] = {
    "fp16": lambda site, weight, bias: HalfLinear(torch.float16, weight, bias),
    "bf16": lambda site, weight, bias: HalfLinear(torch.bfloat16, weight, bias),
    "int8": int8_linear,
}


class LatentBuild:
    """The `EngineBuild` of a latent family. After the first run in FP32, it loads only one network at a time."""

    def __init__(self, model_class: type[LatentModel], model: ModelFolder, recipe: Recipe, scratch: Path) -> None:
        if recipe.precision in QUANTISED and not recipe.is_cpu_int8:
            raise NotOffered(
                f"{model.family} has no {recipe.precision} on a GPU, since its LLMs run on PyTorch; "
                "build with --precision mixed"
            )
        self._model = model
        self._recipe = recipe
        self._scratch = scratch
        self._model_class = model_class
        self._device = device_for(recipe.backend) if recipe.gpu else torch.device("cpu")
        self._probes = Probes(model_class, model, self._device, _PROBE_STEPS[self._device.type])
        #: For each narrower type, these are the sites that have been chosen for it.
        self._sites: dict[str, list[str]] = {dtype: [] for dtype in _ROUNDED}

    def compile(self, folder: Path) -> CompileResult:
        recipe = self._recipe
        int8_dtypes = ["int8", "bf16"] if has_bf16_kernels() else ["int8"]
        dtypes = {"fp32": [], "mixed": ["fp16"], "int8": int8_dtypes}[recipe.precision]
        for name in self._model_class.NETWORKS:
            for dtype in dtypes:
                self._choose_sites(name, dtype)
        if "fp16" in dtypes and self._cache_suits_fp16():
            self._sites["fp16"].append(CACHE_SITE)
        for name in (HEAD, DECODER) if recipe.backend != "torch" else ():
            onnx = (folder if recipe.backend == "onnx" else self._scratch) / f"{name}.onnx"
            compiling.export(self._model_class, self._model, name, self._sites["fp16"], onnx)
            if recipe.backend == "tensorrt":
                compiling.build_plan(self._load(), name, onnx, recipe, folder / f"{name}.plan")
        limits = {
            "head_rows": compiling.HEAD_ROWS,
            "decoder_rows": compiling.DECODER_ROWS,
            "decoder_steps": compiling.DECODER_STEPS,
        }
        return CompileResult(limits, **{f"{dtype}_sites": sorted(sites) for dtype, sites in self._sites.items()})

    def verify(self, deployment: Deployment) -> Report:
        self._sites = {dtype: getattr(deployment.manifest, f"{dtype}_sites") for dtype in _ROUNDED}
        load = partial(load_latent_model, self._model_class, deployment)
        report = self._report(load)
        if uses_graphs(deployment) and deployment.device.type == "cuda" and report.fault is None:
            log.info("verifying the CUDA graphs")
            memory = deployment.memory_plan()
            error = self._probes.graph_error(load(), memory)
            if error is not None:
                report.checks.append(Check("audio from graphs", error, self._limit(DECODER)))
        return report

    def verify_without_gpu(self) -> Report:
        """Checks the ONNX files that `compile` parsed the plans from."""

        def runner(name: str) -> OnnxRunner | None:
            return OnnxRunner(self._scratch / f"{name}.onnx", self._device) if name in (HEAD, DECODER) else None

        load = partial(self._load, make_linear=_linear_factory(self._sites), runner=runner)
        return self._report(lambda: load(cache_dtype=cache_dtype(self._sites["fp16"])))

    def _cache_suits_fp16(self) -> bool:
        """True if every LLM can have an FP16 cache. The LLMs share their slots, so one type has to suit them all."""
        load = partial(self._load, make_linear=_linear_factory(self._sites), cache_dtype=torch.float16)
        llms = [name for name in self._model_class.NETWORKS if name.startswith("llm")]
        return all(self._probes.cache_peak(name) <= MAX_FP16_PEAK and self._is_close(name, load()) for name in llms)

    def _choose_sites(self, name: str, dtype: str) -> None:
        """Moves as many of a network's FP32 layers to `dtype` as stay close enough to FP32 together.

        A layer suits FP16 if its values have headroom, and suits the other types if it is faster in them.
        """
        trials: dict[str, LinearTrial] = {}
        taken = {site for sites in self._sites.values() for site in sites}

        def make_linear(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
            factory = _linear_factory(self._sites) if site in taken else trial_factory(trials, _ROUNDED[dtype])
            return factory(site, weight, bias)

        def is_close(sites: list[str]) -> bool:
            factory = _linear_factory(self._sites | {dtype: self._sites[dtype] + sites})
            return self._is_close(name, self._load(make_linear=factory))

        self._probes.error(name, self._load(make_linear=make_linear))  # This run fills the trials.
        with_headroom = [site for site, trial in trials.items() if trial.peak <= MAX_FP16_PEAK]
        suitable = with_headroom if dtype == "fp16" else linear_trials.faster_sites(trials)
        count = len(trials)
        chosen = closest_share(trials, suitable, is_close)
        self._sites[dtype] += chosen
        message = "  %s: of %d products in FP32, %d suit %s and %d are also close enough"
        log.info(message, name, count, len(suitable), dtype, len(chosen))

    def _report(self, load: Callable[[], LatentModel]) -> Report:
        checks = []
        rows = [["network", *(f"products in {dtype.upper()}" for dtype in _ROUNDED)]]
        for name in self._model_class.NETWORKS:
            error = self._probes.error(name, load())
            checks.append(Check(f"{name} {_RESULT_NAMES.get(name, 'states')}", error, self._limit(name)))
            counts = [sum(site.startswith(f"{name}.") for site in sites) for sites in self._sites.values()]
            rows.append([name, *map(str, counts)])
        cache = "FP16" if CACHE_SITE in self._sites["fp16"] else "FP32"
        return Report(checks, rows, errors={}, other_networks=[["cache", "type"], ["the LLMs' keys and values", cache]])

    def _load(self, **options: Any) -> LatentModel:
        """Returns a new model with the kernels that serve. `options` are keywords of `LatentModel`."""
        return self._model_class(self._model, self._device, kernels=kernels_for(self._device), **options)

    def _is_close(self, name: str, candidate: LatentModel) -> bool:
        return self._probes.error(name, candidate) <= BUDGET * self._limit(name)

    def _limit(self, name: str) -> float:
        llm_limit, other_limit = _LIMITS[self._recipe.precision]
        return llm_limit if name.startswith("llm") else other_limit


def _linear_factory(sites: dict[str, list[str]]) -> LinearFactory:
    return linear_factory(sites["fp16"], sites["int8"], sites["bf16"])
