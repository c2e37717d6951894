"""A converted model with one set of engines, and the stages that run them."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from speechrt.engine import Engine
from speechrt.errors import ModelError
from speechrt.manifest import Manifest
from speechrt.model_folder import ModelFolder
from speechrt.stage import Stage

if TYPE_CHECKING:
    import torch

    from speechrt.backends.runner import Runner

#: Each family's folder, which has the same name in every package.
FAMILY_PACKAGES = {"cosyvoice3": "cosyvoice"}


@dataclass(frozen=True)
class Deployment:
    model: ModelFolder
    engines: Path
    manifest: Manifest
    #: The flow cache's budget; None sizes it by the device's memory.
    cache_bytes: int | None = None

    @classmethod
    def open(cls, engines: Path, cache_bytes: int | None = None) -> Deployment:
        """From a folder of engines, which lies inside its model's folder."""
        model, manifest = ModelFolder.open(engines.parent), Manifest.find(engines)
        rebuild = f"run `speechrt build --model {engines.parent}`"
        if manifest is None or manifest.weights_hash != model.weights_hash:
            raise ModelError(f"{engines} holds no engines for these weights; {rebuild}")
        if not manifest.verified:
            raise ModelError(f"{engines} is not yet verified on a device; on the GPU that will serve it, {rebuild}")
        return cls(model, engines, manifest, cache_bytes)

    @property
    def device(self) -> torch.device:
        from speechrt.backends.devices import device_for

        return device_for(self.manifest.backend)

    @property
    def sample_rate(self) -> int:
        return int(self.model.config["sample_rate"])

    def runner(self, network: str) -> Runner | None:
        """Loads the compiled network of this name. None means that this backend leaves it to PyTorch."""
        if f"{network}.onnx" in self.manifest.files:
            from speechrt.backends.onnx_runner import OnnxRunner

            return OnnxRunner(self.engines / f"{network}.onnx", self.device)
        if f"{network}.plan" in self.manifest.files:
            from speechrt.backends.tensorrt_runner import LIBRARIES, TensorRTRunner

            library = next(name for name in LIBRARIES if name in self.manifest.libraries)
            return TensorRTRunner(self.engines / f"{network}.plan", library, self.device)
        return None

    def stage(self, name: str) -> Stage[Any]:
        return self._family().STAGES[name](self)

    def engine(self) -> Engine:
        stages = [self.stage(name) for name in self._family().STAGES]
        return Engine(stages, self.sample_rate, self.manifest.backend, self.manifest.precision)

    def _family(self) -> ModuleType:
        return family_module("speechrt", self.model.family, "stages")


def family_module(package: str, family: str, name: str) -> ModuleType:
    if family not in FAMILY_PACKAGES:
        raise ModelError(f"the model family {family!r} is unknown to this release; upgrade speechrt")
    return importlib.import_module(f"{package}.{FAMILY_PACKAGES[family]}.{name}")
