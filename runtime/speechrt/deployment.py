"""A converted model with one set of engines, and the stages that run them."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from speechrt.engine import Engine, EngineCore
from speechrt.errors import ModelError
from speechrt.formats.manifest import Manifest
from speechrt.formats.model_folder import ModelFolder, damaged_files
from speechrt.kv_cache.memory_plan import MemoryPlan, plan_for_cpu, plan_for_gpu
from speechrt.models.context import DEFAULT_OPTIONS, RunOptions, StageContext
from speechrt.models.spec import ModelFamily, model_family
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.pipeline.stage import Stage
from speechrt.pipeline.worker import Pipeline, Sink


@dataclass(frozen=True)
class Deployment(StageContext):
    """A built model that can check its engines, plan its memory and start its stages."""

    #: Stages that load in several processes have to be given one plan. `pipeline` makes it if there is none.
    memory: MemoryPlan | None = None

    @classmethod
    def open(cls, engines: Path, options: RunOptions = DEFAULT_OPTIONS) -> Deployment:
        """From a folder of engines, which lies inside its model's folder. They must have been verified for here."""
        model, manifest = ModelFolder.open(engines.parent), Manifest.find(engines)
        command = ["speechrt", "build", "--model", str(engines.parent)]
        if manifest is None:
            raise ModelError(f"{engines} holds no engines; run `{shlex.join(command)}`")
        deployment = cls(model, engines, manifest, options)
        if fault := deployment.outdated() or deployment.unverified():
            command += ["--backend", manifest.backend, "--precision", manifest.precision]
            raise ModelError(f"{engines} {fault}; on the machine that will serve it, run `{shlex.join(command)}`")
        return deployment

    def outdated(self) -> str | None:
        """Why these engines would have to be compiled again, on any GPU."""
        manifest = self.manifest
        if manifest.weights_hash != self.model.weights_hash:
            return "holds no engines for these weights"
        if manifest.network_revision != self.family.network_revisions[manifest.backend]:
            return "was built by another release of speechrt"
        if damaged := damaged_files(self.engines, manifest.files):
            return f"has a missing or cut-short {damaged[0]}"
        difference = manifest.other_library()
        return difference and f"was built with {difference}"

    def unverified(self) -> str | None:
        """Why the checks on record say nothing of this machine."""
        from speechrt.backends.devices import gpu_name

        if not self.manifest.verified:
            return "is not yet verified on a device"
        if (here := gpu_name(self.device)) != self.manifest.gpu:
            return f"was verified on {self.manifest.gpu or 'the CPU'}, and would run on {here or 'the CPU'}"
        return None

    @property
    def family(self) -> ModelFamily:
        return model_family(self.model.family)

    def memory_plan(self, processes: int = 0) -> MemoryPlan:
        """Plans by what is free now, unless there is a plan. `processes` counts those that will load the stages."""
        import torch

        if self.memory is not None:
            return self.memory
        if self.device.type != "cuda":
            return plan_for_cpu(self.options.cache_bytes)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return plan_for_gpu(self.family.memory_needs(self), free, processes, self.options.cache_bytes)

    def engine(self, warm: bool = False) -> Engine:
        """Starts the stages in this process, behind the public API."""
        return Engine(self._whole_pipeline(warm), self.sample_rate, self.manifest.backend, self.manifest.precision)

    def start(self, warm: bool = False) -> EngineCore:
        """Starts the stages in this process, for callers inside speechrt that build a `Request` themselves."""
        return EngineCore(self._whole_pipeline(warm))

    def load_stage(self, name: str) -> Stage[Any]:
        if name == FrontendStage.name:
            return self.family.frontend(self.model)
        return self.family.stages[name](self, self.memory_plan())

    def pipeline(self, names: Sequence[str], sink: Sink, warm: Sequence[str]) -> Pipeline:
        """Loads these consecutive stages, warms up some of them, and starts their threads."""
        import torch

        from speechrt.backends.devices import dedicated_stream

        planned = replace(self, memory=self.memory_plan())
        stages: list[Stage[Any]] = []
        with ExitStack() as on_failure:
            for name in names:
                stages.append(planned.load_stage(name))
                on_failure.callback(stages[-1].close)
                if name in warm:
                    stages[-1].warm_up()
            on_failure.pop_all()
        torch.cuda.empty_cache()  # what loading and warm-up used on streams that will not serve
        groups: list[list[Stage[Any]]] = []
        for stage in stages:
            if (
                not groups
                or self.device.type == "cuda"
                or stage.has_dedicated_thread
                or groups[-1][-1].has_dedicated_thread
            ):
                groups.append([])
            groups[-1].append(stage)
        context, share_cores = partial(dedicated_stream, self.device), self.device.type == "cpu"
        return Pipeline(groups, sink, context, share_cores, after_close=torch.cuda.empty_cache)

    def _whole_pipeline(self, warm: bool) -> Callable[[Sink], Pipeline]:
        """The warm-up leaves out the front end, whose text and audio libraries the benchmark does without."""
        return partial(self.pipeline, self.family.stage_names, warm=list(self.family.stages) if warm else [])
