"""A converted model with one set of engines, and the stages that run them."""

from __future__ import annotations

import importlib.util
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from speechrt.engine import Engine
from speechrt.errors import ModelError
from speechrt.formats.manifest import Manifest
from speechrt.formats.model_folder import ModelFolder, damaged_files
from speechrt.kv_cache.memory_plan import MemoryPlan, plan_for_cpu, plan_for_gpu
from speechrt.pipeline.stage import Stage
from speechrt.pipeline.worker import Pipeline, Sink

if TYPE_CHECKING:
    import torch

    from speechrt.backends.runner import Runner

#: Each family's folder, which has the same name in every package.
FAMILY_PACKAGES = {"cosyvoice3": "cosyvoice", "cosyvoice2": "cosyvoice", "voxcpm2": "voxcpm", "vibevoice": "vibevoice"}
LLM_FOLDER = "llm"


@dataclass(frozen=True)
class Deployment:
    model: ModelFolder
    engines: Path
    manifest: Manifest
    #: The flow cache's budget; None sizes it by the device's memory.
    cache_bytes: int | None = None
    #: The diffusion's Euler steps and guidance; None takes the checkpoint's.
    steps: int | None = None
    guidance: float | None = None
    #: Every fast path gives way to its plain twin.
    eager: bool = False
    #: Fields of `RasConfig`, in place of the checkpoint's.
    sampling: dict[str, float] = field(default_factory=dict)
    #: The folder of a converted draft.
    draft: Path | None = None
    #: Stages that load in several processes have to be given one plan. `pipeline` makes it if there is none.
    memory: MemoryPlan | None = None

    @classmethod
    def open(cls, engines: Path, cache_bytes: int | None = None) -> Deployment:
        """From a folder of engines, which lies inside its model's folder. They must have been verified for here."""
        model, manifest = ModelFolder.open(engines.parent), Manifest.find(engines)
        command = ["speechrt", "build", "--model", str(engines.parent)]
        if manifest is None:
            raise ModelError(f"{engines} holds no engines; run `{shlex.join(command)}`")
        deployment = cls(model, engines, manifest, cache_bytes)
        if fault := deployment.outdated() or deployment.unverified():
            command += ["--backend", manifest.backend, "--precision", manifest.precision]
            raise ModelError(f"{engines} {fault}; on the machine that will serve it, run `{shlex.join(command)}`")
        return deployment

    def outdated(self) -> str | None:
        """Why these engines would have to be compiled again, on any GPU."""
        manifest = self.manifest
        if manifest.weights_hash != self.model.weights_hash:
            return "holds no engines for these weights"
        if manifest.network_revision != network_revision(self.model.family, manifest.backend):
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
    def llm_engine(self) -> Path | None:
        """TensorRT-LLM's engine, where the LLM has one. It takes no draft."""
        is_used = f"{LLM_FOLDER}/config.json" in self.manifest.files and self.draft is None
        return self.engines / LLM_FOLDER if is_used else None

    @property
    def device(self) -> torch.device:
        from speechrt.backends.devices import device_for

        return device_for(self.manifest.backend, self.manifest.precision)

    @property
    def sample_rate(self) -> int:
        return int(self.model.config["sample_rate"])

    def runner(self, network: str, is_graphed: bool = False) -> Runner | None:
        """Loads the compiled network of this name. None means that this backend leaves it to PyTorch."""
        if f"{network}.onnx" in self.manifest.files:
            from speechrt.backends.onnx_runner import OnnxRunner

            return OnnxRunner(self.engines / f"{network}.onnx", self.device)
        if f"{network}.plan" in self.manifest.files:
            from speechrt.backends.tensorrt_runner import LIBRARIES, TensorRTRunner

            library = next(name for name in LIBRARIES if name in self.manifest.libraries)
            return TensorRTRunner(self.engines / f"{network}.plan", library, self.device, is_graphed)
        return None

    @property
    def stage_names(self) -> list[str]:
        return list(self._family().STAGES)

    def memory_plan(self, processes: int = 0) -> MemoryPlan:
        """Plans by what is free now, unless there is a plan. `processes` counts those that will load the stages."""
        import torch

        if self.memory is not None:
            return self.memory
        if self.device.type != "cuda":
            return plan_for_cpu(self.cache_bytes)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        return plan_for_gpu(self._family().memory_needs(self), free, processes, self.cache_bytes)

    def engine(self, warm: bool = False) -> Engine:
        """`warm` leaves out the first stage, whose text and audio libraries the benchmark does without."""
        names = self.stage_names
        start = partial(self.pipeline, names, warm=names[1:] if warm else [])
        return Engine(start, self.sample_rate, self.manifest.backend, self.manifest.precision)

    def pipeline(self, names: Sequence[str], sink: Sink, warm: Sequence[str]) -> Pipeline:
        """Loads these consecutive stages, warms up some of them, and starts their threads."""
        import torch

        from speechrt.backends.devices import dedicated_stream

        planned = replace(self, memory=self.memory_plan())
        stages: list[Stage[Any]] = []
        with ExitStack() as on_failure:
            for name in names:
                stages.append(self._family().STAGES[name](planned))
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

    def _family(self) -> ModuleType:
        return family_module("speechrt", self.model.family, "stages")


def network_revision(family: str, backend: str) -> int:
    return int(family_module("speechrt", family, "stages").NETWORK_REVISIONS[backend])


def family_module(package: str, family: str, name: str) -> ModuleType:
    if family not in FAMILY_PACKAGES:
        raise ModelError(f"the model family {family!r} is unknown to this release; upgrade speechrt")
    if not family_has(package, family, name):
        raise ModelError(f"a {family} model has no {name}; leave them out")
    return importlib.import_module(f"{package}.{FAMILY_PACKAGES[family]}.{name}")


def family_has(package: str, family: str, name: str) -> bool:
    """Some modules are optional, such as drafts and exports."""
    return importlib.util.find_spec(f"{package}.{FAMILY_PACKAGES[family]}.{name}") is not None
