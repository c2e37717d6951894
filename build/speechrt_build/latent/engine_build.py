"""What each backend rounds and compiles for these families, and how it is verified."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from speechrt.backends.devices import device_for
from speechrt.backends.onnx_runner import OnnxRunner
from speechrt.backends.runner import Runner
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
from speechrt_build.linear_trials import BUDGET, MAX_FP16_PEAK, LinearTrial, closest_share
from speechrt_build.recipe import QUANTISED, NotOffered, Recipe
from speechrt_build.report import Report
from speechrt_build.spec import CompileResult

log = logging.getLogger(__name__)

#: Relative L2, by precision: of an LLM, and of any other network.
_LIMITS = {"fp32": (1e-3, 1e-3), "mixed": (2e-2, 2e-2), "int8": (1e-1, 5e-2)}
_PROBE_STEPS = {"cuda": 48, "cpu": 4}
_RESULTS = {HEAD: "latents", DECODER: "audio"}
_ROUNDED: dict[str, LinearFactory] = {
    "fp16": lambda site, weight, bias: HalfLinear(torch.float16, weight, bias),
    "bf16": lambda site, weight, bias: HalfLinear(torch.bfloat16, weight, bias),
    "int8": int8_linear,
}


class LatentBuild:
    """One recipe on one model. Only one network is loaded at a time, beyond the first run in FP32."""

    def __init__(self, model_class: type[LatentModel], model: ModelFolder, recipe: Recipe, work: Path) -> None:
        if recipe.precision in QUANTISED and not recipe.is_cpu_int8:
            raise NotOffered(
                f"{model.family} has no {recipe.precision} on a GPU, since its LLMs run on PyTorch; "
                "build with --precision mixed"
            )
        self._model, self._recipe, self._work = model, recipe, work
        self._model_class = model_class
        self._device = device_for(recipe.backend) if recipe.gpu else torch.device("cpu")
        self._probes = Probes(model_class, model, self._device, _PROBE_STEPS[self._device.type])
        self._sites: dict[str, list[str]] = {kind: [] for kind in _ROUNDED}

    def compile(self, folder: Path) -> CompileResult:
        recipe, kind = self._recipe, self._model_class
        rounded = {"fp32": [], "mixed": ["fp16"], "int8": ["int8", *["bf16"] * has_bf16_kernels()]}[recipe.precision]
        for name in kind.NETWORKS:
            for own in rounded:
                self._choose(name, own)
        if "fp16" in rounded and self._cache_suits_fp16():
            self._sites["fp16"].append(CACHE_SITE)
        for name in (HEAD, DECODER) if recipe.backend != "torch" else ():
            onnx = (folder if recipe.backend == "onnx" else self._work) / f"{name}.onnx"
            compiling.export(kind, self._model, name, self._sites["fp16"], onnx)
            if recipe.backend == "tensorrt":
                compiling.build_plan(self._latent_model(), name, onnx, recipe, folder / f"{name}.plan")
        limits = {
            "head_rows": compiling.HEAD_ROWS,
            "decoder_rows": compiling.DECODER_ROWS,
            "decoder_steps": compiling.DECODER_STEPS,
        }
        return CompileResult(limits, *(sorted(self._sites[kind]) for kind in ("fp16", "int8", "bf16")))

    def verify(self, deployment: Deployment) -> Report:
        self._sites = {kind: getattr(deployment.manifest, f"{kind}_sites") for kind in _ROUNDED}
        report = self._report(partial(load_latent_model, self._model_class, deployment))
        if uses_graphs(deployment) and deployment.device.type == "cuda" and report.fault is None:
            log.info("verifying the CUDA graphs")
            memory = deployment.memory_plan()
            if (
                error := self._probes.graph_error(load_latent_model(self._model_class, deployment), memory)
            ) is not None:
                report.checks.append(Check("audio from graphs", error, self._limit(DECODER)))
        return report

    def verify_without_gpu(self) -> Report:
        """After `compile`: the ONNX that the plans were parsed from."""

        def runner(name: str) -> OnnxRunner | None:
            return OnnxRunner(self._work / f"{name}.onnx", self._device) if name in (HEAD, DECODER) else None

        return self._report(
            partial(self._latent_model, _linear_factory(self._sites), runner, cache_dtype(self._sites["fp16"]))
        )

    def _cache_suits_fp16(self) -> bool:
        """The LLMs share their slots, so one type has to suit them all."""
        make = _linear_factory(self._sites)
        return all(
            self._probes.cache_peak(name) <= MAX_FP16_PEAK
            and self._probes.error(name, self._latent_model(make, dtype=torch.float16)) <= BUDGET * self._limit(name)
            for name in self._model_class.NETWORKS
            if name.startswith("llm")
        )

    def _choose(self, name: str, kind: str) -> None:
        """FP16 where there is headroom, and the other types where they are faster; then as many as are close enough."""
        trials, taken = dict[str, LinearTrial](), {site for own in self._sites.values() for site in own}

        def make(site: str, weight: Tensor, bias: Tensor | None) -> Linear:
            if site in taken:
                return _linear_factory(self._sites)(site, weight, bias)
            return trials.setdefault(site, LinearTrial(weight, bias, _ROUNDED[kind](site, weight, bias)))

        def is_close(sites: list[str]) -> bool:
            candidate = self._latent_model(_linear_factory(self._sites | {kind: self._sites[kind] + sites}))
            return self._probes.error(name, candidate) <= BUDGET * self._limit(name)

        self._probes.error(name, self._latent_model(make))
        roomy = [site for site, trial in trials.items() if trial.peak <= MAX_FP16_PEAK]
        able, count = roomy if kind == "fp16" else linear_trials.faster_sites(trials), len(trials)
        self._sites[kind] += (chosen := closest_share(trials, able, is_close))
        log.info(
            "  %s: of %d products in FP32, %d suit %s and %d are also close enough",
            name,
            count,
            len(able),
            kind,
            len(chosen),
        )

    def _report(self, latent_model: Callable[[], LatentModel]) -> Report:
        checks, rows = [], [["network", *(f"products in {kind.upper()}" for kind in _ROUNDED)]]
        for name in self._model_class.NETWORKS:
            error = self._probes.error(name, latent_model())
            checks.append(Check(f"{name} {_RESULTS.get(name, 'states')}", error, self._limit(name)))
            rows.append([name, *(str(sum(s.startswith(f"{name}.") for s in own)) for own in self._sites.values())])
        cache = "FP16" if CACHE_SITE in self._sites["fp16"] else "FP32"
        return Report(checks, rows, {}, [["cache", "type"], ["the LLMs' keys and values", cache]])

    def _latent_model(
        self,
        make: LinearFactory | None = None,
        runner: Callable[[str], Runner | None] = lambda network: None,
        dtype: torch.dtype = torch.float32,
    ) -> LatentModel:
        """`dtype` is that of the LLMs' cache."""
        kernels = kernels_for(self._device)
        return self._model_class(
            self._model,
            self._device,
            make_linear=make or linear_factory(),
            runner=runner,
            kernels=kernels,
            cache_dtype=dtype,
        )

    def _limit(self, name: str) -> float:
        return _LIMITS[self._recipe.precision][not name.startswith("llm")]


def _linear_factory(sites: dict[str, list[str]]) -> LinearFactory:
    return linear_factory(sites["fp16"], sites["int8"], sites["bf16"])
